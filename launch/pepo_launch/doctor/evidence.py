"""Holds the doctor's run to plain transformers and AdamW on a CPU, which share no code with the workers."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from pepo_launch.doctor.tiny import END, EOS
from pepo_rl.config.schema import Config
from pepo_rl.model.dtypes import DTYPES
from pepo_rl.runs.folder import RunFolder, step_name

# Nats per token, but for the gradient's, which is relative.
_LIMITS = {
    "fp32": {"logprobs": 0.002, "entropies": 0.002, "gradient": 0.01},
    "bf16": {"logprobs": 0.06, "entropies": 0.02, "gradient": 0.15},
}

_Row = dict[str, Any]


class Failed(Exception):
    pass


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Failed(otherwise)


class Evidence:
    """Each public method returns what it found, or raises Failed. Step 3 ran under `resumed`."""

    def __init__(self, first: Config, resumed: Config) -> None:
        self._run, self._configs = RunFolder.of(first), {1: first, 2: first, 3: resumed}
        self._config, self._limits = first, _LIMITS[first.model.dtype]

    def generation(self) -> str:
        rows, settings = self._rows(1), self._config.rollout
        expected = settings.prompts_per_step * settings.group_size
        require(len(rows) == expected, f"{len(rows)} responses came back, not {expected}")
        for row in rows:
            *body, last = row["response_ids"]
            stopped = last in (EOS, END)
            whole = (
                len(body) < settings.max_new_tokens if stopped else len(body) + 1 == settings.max_new_tokens
            )
            require(
                whole and not {EOS, END} & set(body) and stopped == (row["finish_reason"] == "stop"),
                f"a response of {len(body) + 1} tokens did not end at its first stop token or at the limit",
            )
        require(
            len({tuple(row["response_ids"]) for row in rows}) > expected / 2, "the samples repeat each other"
        )
        return f"{len(rows)} responses, {sum(len(row['response_ids']) for row in rows)} tokens"

    def logprobs(self) -> str:
        return self._within("logprobs", self._sampling_error(1, "logprobs"), "off plain transformers' by")

    def entropies(self) -> str:
        return self._within("entropies", self._sampling_error(1, "entropies"), "off plain transformers' by")

    def grades(self) -> str:
        rows, tokenizer = self._rows(1), AutoTokenizer.from_pretrained(self._config.model.path)
        for row in rows:
            text = tokenizer.decode(row["response_ids"], skip_special_tokens=True)
            require(row["score"] == sum(text.encode()) % 2, "a response has a score that is not its own")
        return f"{len(rows)} custom scores are right"

    def update(self) -> str:
        return self._update(1)

    def sync(self) -> str:
        found = self._within(
            "logprobs", self._sampling_error(2, "logprobs"), "step 2 is off the new weights by"
        )
        if self._config.run.max_staleness:
            return f"{found}, or the old ones where run.max_staleness allows"
        stale = self._sampling_error(2, "logprobs", version=0)
        require(stale > 2 * self._limits["logprobs"], f"step 2 also fits the old weights, within {stale:.1e}")
        return f"{found}, and the old ones by {stale:.1e}"

    def resume(self) -> str:
        steps = [line["step"] for line in self._run.metrics()]
        require(steps == [1, 2, 3], f"the metrics hold the steps {steps}")
        require(self._run.info().starts[-1].after_step == 2, "it did not start from the last checkpoint")
        error = self._sampling_error(3, "logprobs", version=2)
        return f"{self._within('logprobs', error, 'step 3 is off the saved weights by')}; {self._update(3)}"

    def learners(self) -> str:
        rows, metrics = self._rows(3), self._run.metrics()
        entropy, gain = (
            np.concatenate([row[key] for row in rows]).mean() for key in ("entropies", "token_advantages")
        )
        theirs = -(metrics[2]["loss"] + gain) / self._configs[3].loss.entropy_bonus
        mismatch = max(line["logprob_mismatch"] for line in metrics)
        logprobs = self._within("logprobs", mismatch, "logprobs are off the engines' by")
        return f"{logprobs}; {self._within('entropies', abs(theirs - entropy), 'mean entropy by')}"

    def _within(self, kind: str, error: float, wording: str) -> str:
        found = f"{wording} {error:.1e} (limit {self._limits[kind]:g})"
        require(error <= self._limits[kind], found)
        return found

    def _rows(self, step: int) -> list[_Row]:
        require(self._run.rollouts_file(step).exists(), "not reached")
        return pq.read_table(self._run.rollouts_file(step)).to_pylist()

    def _saved(self, step: int, kind: str) -> dict[str, Tensor]:
        """Before step 1 the weights are the model's own, and the moments 0."""
        if step == 0:
            initial = load_file(Path(self._config.model.path, "model.safetensors"))
            return {name: value.float() * (kind == "weights") for name, value in initial.items()}
        files = list((self._run.checkpoints / step_name(step)).glob(f"{kind}-*.safetensors"))
        require(files, f"step {step} saved no {kind}")
        return {name: value for file in files for name, value in load_file(file).items()}

    def _model(self, version: int) -> Any:
        model = AutoModelForCausalLM.from_pretrained(self._config.model.path, dtype=torch.float32)
        weights = self._saved(version, "weights")
        for name, parameter in model.named_parameters():
            parameter.data.copy_(weights[name].to(DTYPES[self._config.model.dtype]))
        return model

    @torch.no_grad()
    def _sampling_error(self, step: int, kind: str, version: int | None = None) -> float:
        """The worst group's mean, so that one bad engine is not averaged away."""
        rows = self._rows(step)
        oldest = max(step - 1 - self._config.run.max_staleness, 0)
        models = [self._model(v) for v in (range(oldest, step) if version is None else [version])]
        errors: dict[int, list[float]] = defaultdict(list)
        for row in rows:
            plain = np.array([_scores(model, row, self._configs[step])[kind].numpy() for model in models])
            errors[row["group"]] += np.abs(plain - row[kind]).min(0).tolist()
        return float(np.max([np.mean(group) for group in errors.values()]))

    def _update(self, step: int) -> str:
        """The gradient is read from the change in AdamW's first moment, which keeps its scale."""
        config, rows, model = self._configs[step], self._rows(step), self._model(step - 1)
        tokens = sum(len(row["response_ids"]) for row in rows)
        for row in rows:
            plain, advantages = _scores(model, row, config), torch.tensor(row["token_advantages"])
            ratio = (plain["logprobs"] - torch.tensor(row["logprobs"])).exp()
            gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.28) * advantages)
            (-(gain + config.loss.entropy_bonus * plain["entropies"]).sum() / tokens).backward()
        gradient = {name: parameter.grad for name, parameter in model.named_parameters()}

        (beta1, beta2), settings = config.learner.betas, config.learner
        before, moment, square = (
            self._saved(*which) for which in ((step - 1, "exp_avg"), (step, "exp_avg"), (step, "exp_avg_sq"))
        )
        theirs = {name: (moment[name] - beta1 * before[name]) / (1 - beta1) for name in gradient}
        found = self._within("gradient", _distance(theirs, gradient), "its gradient is off plain torch's by")

        count = sum(line["updates"] for line in self._run.metrics()[:step])
        old, new = self._saved(step - 1, "weights"), self._saved(step, "weights")
        adamw = {
            name: moment[name]
            / (1 - beta1**count)
            / ((square[name] / (1 - beta2**count)).sqrt() + settings.eps)
            for name in gradient
        }
        error = _distance({name: (old[name] - new[name]) / settings.lr for name in gradient}, adamw)
        require(error < 0.01, f"the weights' move is off AdamW's by {error:.1e}")
        return found


def _scores(model: Any, row: _Row, config: Config) -> dict[str, Tensor]:
    ids, start = torch.tensor(row["prompt_ids"] + row["response_ids"]), len(row["prompt_ids"])
    logits = model(ids[None]).logits[0, start - 1 : -1]
    return {
        "logprobs": (logits / config.rollout.temperature).log_softmax(1).gather(1, ids[start:, None])[:, 0],
        "entropies": torch.distributions.Categorical(
            logits=logits / config.rollout.entropy_temperature
        ).entropy(),
    }


def _distance(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> float:
    """Relative, over all tensors together."""
    ours, theirs = (
        torch.cat([tensors[name].flatten() for name in expected]) for tensors in (found, expected)
    )
    return float((ours - theirs).norm() / theirs.norm())
