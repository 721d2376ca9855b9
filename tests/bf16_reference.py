"""Holds a bf16 run to plain fp32 torch. Rounding would add up over steps, so each begins at a checkpoint."""

import torch

from tests.folders import run_json
from tests.reference import load, plain_loss, relative_error, sampling_error, saved_rows, saved_tensors

BF16_ERROR = 0.25  # nats, for the worst token. On a CPU rounding gives 0.07, and one missed update 4.5
GRADIENT_ERROR = 0.05  # rounding gives about 0.015
_A, _B = ".lora_A.default.weight", ".lora_B.default.weight"


def assert_bf16_matches_plain_torch(folder):
    """The run has one update a step, and has kept every step's checkpoint."""
    settings, metrics = folder.settings(), folder.metrics()
    learner, rollout = settings["learner"], settings["rollout"]
    initial = _model(settings["model"]["path"], {})
    assert run_json(folder)["placement"]["device"] == "cuda" and len(metrics) > 1
    for step in range(2, len(metrics) + 1):
        before, after = (folder.checkpoints / f"step-{number:06d}" for number in (step - 1, step))
        trained, rows = saved_tensors(before, "weights"), saved_rows(folder, step)
        model = _model(settings["model"]["path"], trained)
        now, unsynced = (
            sampling_error(each, rows, rollout["temperature"]).max() for each in (model, initial)
        )
        assert now < BF16_ERROR < unsynced / 2, (
            f"step {step} sampled {now:.2g} nats off, and {unsynced:.2g} from step 0"
        )

        plain_loss(
            model, rows, settings["loss"], rollout["temperature"], rollout["max_new_tokens"], initial=initial
        ).backward()
        expected = _gradients(model, trained)
        norm = float(torch.nn.utils.get_total_norm(expected.values()))
        # AdamW's first moment shows the clipped gradient that it was given.
        beta, clipping = learner["betas"][0], min(1, learner["max_grad_norm"] / norm)
        old, new = saved_tensors(before, "exp_avg"), saved_tensors(after, "exp_avg")
        given = {name: (new[name] - beta * old[name]) / (1 - beta) / clipping for name in new}
        error = relative_error(given, expected)
        assert error < GRADIENT_ERROR, f"the gradient of step {step} is off by {error:.2g}"
        assert abs(metrics[step - 1]["grad_norm"] / norm - 1) < GRADIENT_ERROR


@torch.no_grad()
def _model(path, trained):
    """In fp32, with the values that bf16 holds."""
    model = load(path)
    for name, parameter in model.named_parameters():
        parameter.copy_(trained.get(name, parameter).bfloat16())
        if (layer := name.removesuffix(".weight")) + _A in trained:
            parameter += trained[layer + _B] @ trained[layer + _A]
    return model


def _gradients(model, trained):
    gradients = {}
    for name, parameter in model.named_parameters():
        layer = name.removesuffix(".weight")
        if name in trained:
            gradients[name] = parameter.grad
        elif layer + _A in trained:
            gradients[layer + _A] = trained[layer + _B].T @ parameter.grad
            gradients[layer + _B] = parameter.grad @ trained[layer + _A].T
    return gradients
