"""The learner pool on one and two real ranks, against one plain fp32 batch."""

import itertools
import threading
from contextlib import contextmanager
from dataclasses import asdict, replace
from hashlib import sha256

import numpy as np
import pytest
import torch

from pepo_rl.config.schema import Config, LearnerConfig, LossConfig, ModelConfig
from pepo_rl.errors import RunError
from pepo_rl.records import CreditedGroup, Family, Rollout
from pepo_rl.system.timer import StepTimer
from pepo_rl.training.batching import micro_batches
from pepo_rl.training.scoring import learner_logprobs
from pepo_rl.training.updates import Updates
from pepo_workers.cluster.learner_pool import LearnerPool
from pepo_workers.cluster.workers import results
from pepo_workers.specs import LearnerSpec
from tests.devices import ALSO_ON_A_GPU, DEVICE, GPUS, LONG_IF_PRETEND
from tests.processes import ProcessWorker
from tests.reference import load, plain_loss, relative_error, saved_tensors
from tests.tiny import plain_scores, save_tiny

pytestmark = [pytest.mark.slow, *ALSO_ON_A_GPU]
RANKS = 1 if GPUS == 1 else 2  # for what is worth testing on one rank where two cannot be had
EXACT = DEVICE == "cuda"  # its atomic sums differ from run to run, unless torch is told otherwise
_names = itertools.count()


def _device(learner):
    return learner.policy.head.weight.device.type


@pytest.fixture(scope="module")
def learners(workshop, tmp_path_factory):
    folder = tmp_path_factory.mktemp("learners")
    workers = [ProcessWorker("learner", rank, folder) for rank in range(2)]

    @contextmanager
    def start(
        ranks, dtype="fp32", path=workshop / "model", deterministic=False, kl=0.0, loss=None, **settings
    ):
        if ranks > RANKS:
            pytest.skip(f"needs {ranks} GPUs")
        defaults = {"warmup_updates": 0, "max_grad_norm": 1e9, "lr": 1e-3, "eps": 1e-4}
        config = Config(model=ModelConfig(dtype=dtype), learner=LearnerConfig(**defaults | settings))
        config.loss = loss or config.loss
        config.run.deterministic, config.loss.kl = deterministic, kl
        # ZeRO 3 numbers modules per process, so a spare process starts a pool of its own to keep count.
        members = workers[:RANKS]
        name, path = next(_names), str(path)
        specs = [
            LearnerSpec(
                config, path, DEVICE, i % ranks, ranks, str(folder / f"store-{name}-{i // ranks}"), bool(loss)
            )
            for i in range(len(members))
        ]
        results([worker.call("start", spec) for worker, spec in zip(members, specs, strict=True)])
        try:
            assert members[0].call(_device).result() == DEVICE
            yield LearnerPool(members[:ranks])
        finally:
            results([worker.call("close") for worker in members])

    yield start
    for worker in workers:
        worker.end()


@pytest.fixture(scope="module")
def model(workshop):
    return load(workshop / "model")


def make_groups(model, signal=(0, 1, 2, 3), samples=3):
    """Unequal lengths, ratios on both sides of the clip, and an advantage only in the `signal` groups."""
    random, groups = np.random.default_rng(0), []
    for index in range(4):
        prompt, rollouts = random.integers(0, 256, random.integers(3, 30), dtype=np.int32), []
        for sample in range(samples):
            ids = random.integers(0, 256, random.integers(1, 40), dtype=np.int32)
            exact = plain_scores(model, prompt, ids, 0.6)[0].detach().numpy()
            old = (exact + random.choice([-0.6, 0, 0, 0.6], len(ids))).astype(np.float32)
            rollouts.append(Rollout(ids, old, old, "stop", 0, prompt, "", "", index, sample, "", "ok", 0, 0))
        credit = tuple(np.float32(random.normal(size=len(r.logprobs)) * (index in signal)) for r in rollouts)
        groups.append(CreditedGroup(None, index, 1, tuple(rollouts), np.zeros(samples), credit))
    return groups


def plain_gradient(model, groups):
    rows = [
        vars(r) | {"token_advantages": c}
        for g in groups
        for r, c in zip(g.rollouts, g.token_advantages, strict=True)
    ]
    model.zero_grad()
    plain_loss(model, rows, asdict(Config().loss), 0.6, 40).backward()
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters()}


def update(pool, groups, max_tokens=64):
    rounds = micro_batches(
        groups, Config().loss, max_tokens=max_tokens, ranks=pool.ranks, anchors=None, version=0
    )
    pool.accumulate(rounds)
    return pool.apply(sum(len(r.response_ids) for group in groups for r in group.rollouts))[0]


def state(pool, tmp_path, kind):
    folder = tmp_path / f"state-{next(_names)}"
    folder.mkdir()
    pool.save(folder)
    assert pool.saved() == {
        path.name: sha256(path.read_bytes()).hexdigest() for path in folder.glob("*.safetensors")
    }
    return saved_tensors(folder, kind) if kind else folder


def assert_gradient(pool, model, groups, tmp_path, max_tokens=64, tolerance=1e-4):
    """After one update AdamW's first moment is a tenth of the gradient that it was given."""
    norm, expected = update(pool, groups, max_tokens), plain_gradient(model, groups)
    assert (
        relative_error({k: 10 * v for k, v in state(pool, tmp_path, "exp_avg").items()}, expected) < tolerance
    )
    assert norm == pytest.approx(float(torch.nn.utils.get_total_norm(expected.values())), rel=tolerance)


@pytest.mark.parametrize("max_tokens", [pytest.param(1, marks=LONG_IF_PRETEND), 90, 10_000])
@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("ranks", [2, 1])
def test_the_gradient_ignores_packing_ranks_and_stage(learners, model, tmp_path, ranks, stage, max_tokens):
    with learners(ranks, zero_stage=stage, activation_checkpointing=max_tokens == 90) as pool:
        assert_gradient(pool, model, make_groups(model), tmp_path, max_tokens)


@pytest.mark.parametrize(("stage", "max_tokens"), [(1, 1), (3, 90), (2, 10_000)])
@pytest.mark.parametrize("objective", ["sapo", "dppo", "archer", "custom"])
@LONG_IF_PRETEND
def test_each_objective_on_two_ranks(learners, model, workshop, tmp_path, objective, stage, max_tokens):
    """Two groups have no advantage, and the others lack it on some tokens."""
    loss = LossConfig(objective, denominator="responses" if objective == "sapo" else "tokens")
    if objective == "custom":
        loss.function, loss.args = f"{workshop}/losses.py:everything", {"scale": 0.05}
    groups = make_groups(model, signal=(0, 2))
    for group in groups:
        for rollout, credit in zip(group.rollouts, group.token_advantages, strict=True):
            credit[::4], rollout.logprobs[1::5] = 0, -0.5
    rows = [
        vars(r) | {"token_advantages": c}
        for g in groups
        for r, c in zip(g.rollouts, g.token_advantages, strict=True)
    ]
    model.zero_grad()
    plain_loss(model, rows, asdict(loss), 0.6, 40, initial=model).backward()
    with learners(RANKS, loss=loss, zero_stage=stage) as pool:
        pool.accumulate(
            micro_batches(groups, loss, max_tokens=max_tokens, ranks=RANKS, anchors=None, version=0)
        )
        pool.apply(len(rows) if objective == "sapo" else sum(len(row["logprobs"]) for row in rows))
        gradient = {name: 10 * value for name, value in state(pool, tmp_path, "exp_avg").items()}
    assert relative_error(gradient, {name: p.grad for name, p in model.named_parameters()}) < 1e-4


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("place", [0, 3])
@LONG_IF_PRETEND
def test_signal_in_only_the_first_or_last_micro_batch(learners, model, tmp_path, place, stage, offload):
    groups, loss = make_groups(model, signal=[place]), Config().loss
    with learners(RANKS, zero_stage=stage, offload_optimizer=offload) as pool:
        for group in groups:  # packed as if every token counted, so that the silent ones still run
            pool.accumulate(
                micro_batches(
                    [group], replace(loss, kl=1), max_tokens=999, ranks=RANKS, anchors=None, version=0
                )
            )
        pool.apply(sum(len(r.response_ids) for group in groups for r in group.rollouts))
        gradient = {name: 10 * value for name, value in state(pool, tmp_path, "exp_avg").items()}
    assert relative_error(gradient, plain_gradient(model, groups)) < 1e-4


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_rank_with_no_real_sample(learners, model, tmp_path, stage):
    with learners(2, zero_stage=stage) as pool:
        assert_gradient(pool, model, make_groups(model, signal=[2], samples=1), tmp_path)


@pytest.mark.parametrize(("stage", "offload"), [(1, False), (2, False), (3, False), (2, True)])
def test_bf16_master_weights_track_fp32_at_a_tiny_rate(learners, workshop, tmp_path, stage, offload):
    model = load(workshop / "model").bfloat16().float()
    groups, start = make_groups(model), {name: p.detach().clone() for name, p in model.named_parameters()}
    adamw = torch.optim.AdamW(model.parameters(), lr=1e-6, eps=1e-4, weight_decay=0)
    with learners(RANKS, "bf16", zero_stage=stage, lr=1e-6, offload_optimizer=offload) as pool:
        for _ in range(3):
            update(pool, groups, max_tokens=999)
            plain_gradient(model, groups)
            adamw.step()
        moved = {name: value - start[name] for name, value in state(pool, tmp_path, "weights").items()}
    # Without master weights nearly every change would round to nothing, an error of 1.
    assert (
        relative_error(moved, {name: p.detach() - start[name] for name, p in model.named_parameters()}) < 0.2
    )


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_gradient_that_is_not_finite_never_reaches_the_weights(learners, model, tmp_path, stage, dtype):
    groups = make_groups(model, signal=[0], samples=1)
    groups[0].token_advantages[0][:] = np.nan
    with learners(RANKS, dtype, zero_stage=stage) as pool:
        before = state(pool, tmp_path, "weights")
        with pytest.raises(RunError, match="not finite"):
            update(pool, groups)
        assert relative_error(state(pool, tmp_path, "weights"), before) == 0


def test_a_loss_that_is_not_finite_is_not_applied(learners, model):
    groups, config = make_groups(model), Config(learner=LearnerConfig(updates_per_step=1))
    groups[1].rollouts[0].logprobs[0], config.rollout.prompts_per_step = np.nan, 4
    with learners(1) as pool, pytest.raises(RunError, match="step 1, update 1: the loss is nan"):
        Updates(config, pool, StepTimer(), lambda row, tokens: 0, step=1).feed(groups)


@pytest.mark.parametrize(
    ("before", "after", "dtype"),
    [((2, 3), (1, 1), "fp32"), ((1, 2), (2, 3), "fp32"), ((2, 1), (2, 1), "bf16"), ((2, 3), (2, 3), "bf16")],
)
@LONG_IF_PRETEND
def test_a_checkpoint_resumes_on_other_ranks_and_stages(learners, model, tmp_path, before, after, dtype):
    groups = make_groups(model)
    with learners(min(before[0], RANKS), dtype, zero_stage=before[1], deterministic=EXACT) as pool:
        update(pool, groups)
        checkpoint = state(pool, tmp_path, None)
        update(pool, groups)
        expected = state(pool, tmp_path, "weights")
    with learners(min(after[0], RANKS), dtype, zero_stage=after[1], deterministic=EXACT) as pool:
        pool.restore(checkpoint)
        update(pool, groups)
        resumed = state(pool, tmp_path, "weights")
    start = saved_tensors(checkpoint, "weights")
    assert relative_error(*({k: v - start[k] for k, v in end.items()} for end in (resumed, expected))) < 1e-3


@LONG_IF_PRETEND
def test_zero_3_restores_tensors_that_the_ranks_do_not_divide(learners, tmp_path):
    path = save_tiny(tmp_path / "odd", hidden_size=65, num_attention_heads=1, num_key_value_heads=1)
    with learners(2, path=path, zero_stage=3) as pool:
        update(pool, make_groups(load(path)))
        checkpoint = state(pool, tmp_path, None)
    with learners(2, path=path, zero_stage=3) as pool:
        pool.restore(checkpoint)
        restored = state(pool, tmp_path, None)
    for kind in ("weights", "exp_avg", "exp_avg_sq"):
        assert relative_error(saved_tensors(restored, kind), saved_tensors(checkpoint, kind)) == 0


def _elements_held(learner):
    return sum(getattr(p, "ds_tensor", p).numel() for p in learner.zero.engine.module.parameters())


@LONG_IF_PRETEND
def test_the_kl_reference_is_sharded_under_zero_3_and_no_copy_under_lora(learners, model, tmp_path):
    groups, ends, size = make_groups(model), [], sum(p.numel() for p in model.parameters())
    for settings, copies in (({"zero_stage": 2}, 2), ({"zero_stage": 3}, 1), ({"lora_rank": 1}, 1)):
        with learners(2, kl=5.0, **settings) as pool:
            assert results(pool.call(_elements_held)) == pytest.approx([copies * size] * 2, rel=0.05)
            ends.append([update(pool, groups) for _ in range(3)])
    assert ends[1] == pytest.approx(ends[0], rel=1e-3)


def _hold_writes(learner):
    from pepo_workers.learner import state

    write, learner.go_on = state._write, threading.Event()

    def held(*args):
        learner.go_on.wait()
        state._write = write
        return write(*args)

    state._write = held


def _let_writes_go(learner):
    learner.go_on.set()


@pytest.mark.parametrize("stage", [2, 3])
@LONG_IF_PRETEND
def test_ranks_share_a_checkpoint_and_training_goes_on_while_they_write(learners, model, tmp_path, stage):
    groups, folder = make_groups(model), tmp_path / "late"
    folder.mkdir()
    with learners(2, zero_stage=stage) as pool:
        update(pool, groups)
        expected = state(pool, tmp_path, None)
        results(pool.call(_hold_writes))
        pool.save(folder)
        update(pool, groups)
        assert results(pool.call("saved")) == [None, None]
        results(pool.call(_let_writes_go))
        assert len(pool.saved()) == 3 and list(map(len, results(pool.call("saved")))) == [2, 1]
    for kind in ("weights", "exp_avg", "exp_avg_sq"):
        assert relative_error(saved_tensors(folder, kind), saved_tensors(expected, kind)) == 0


@LONG_IF_PRETEND
def test_scoring_between_updates_under_zero_3(learners, model, tmp_path):
    groups = make_groups(model)
    families = [Family(g.rollouts[0].prompt_ids, tuple(r.response_ids for r in g.rollouts)) for g in groups]
    with learners(RANKS, zero_stage=3) as pool:
        for chosen in (families, [Family(families[0].prompt_ids, families[0].responses[:1])]):
            scores = learner_logprobs(pool, chosen, 0.6, max_tokens=64)
            assert len(scores) == sum(len(family.responses) for family in chosen)
            for (f, r), logprobs in scores.items():
                plain = plain_scores(model, chosen[f].prompt_ids, chosen[f].responses[r], 0.6)[0]
                np.testing.assert_allclose(logprobs, plain.detach(), atol=1e-4)
        assert_gradient(pool, model, groups, tmp_path)


def _offload_and_reload(learner):
    learner.zero.offload_state()
    assert all(weight.isfinite().all() for _, weight in learner.weights())
    learner.zero.reload_state()


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_training_goes_on_after_the_state_has_left_the_device(learners, model, tmp_path, stage):
    groups, ends = make_groups(model), []
    for sleeps in (False, True):
        with learners(1, "bf16", zero_stage=stage, deterministic=EXACT) as pool:
            for _ in range(2):
                if sleeps:
                    results(pool.call(_offload_and_reload))
                update(pool, groups, max_tokens=999)
            if sleeps:  # a checkpoint is saved straight after waking
                results(pool.call(_offload_and_reload))
            ends.append(state(pool, tmp_path, "weights"))
    assert relative_error(*ends) < 1e-6
