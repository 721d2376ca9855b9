"""The code that runs inside vLLM's workers, and the only module that touches vLLM's private names.

vLLM returns no entropy, and with top-p none of its logprob modes is the tempered whole-vocabulary one. So
requests ask for `logprobs=1`, which makes two columns travel with each token, and a wrapper round the sampler
fills them: the tempered logprob under the token's id, and the entropy under the impossible id −1 − version.
Riding with the token keeps both right under preemption and asynchronous scheduling, with no device sync.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.utils.nccl import unpinned_nccl_env
from vllm.v1.outputs import LogprobsTensors

from pepo_rl.errors import RunError
from pepo_rl.model.token_stats import token_stats, warm_up
from pepo_rl.records import Floats
from pepo_workers.specs import Link
from pepo_workers.sync.buckets import Weight
from pepo_workers.sync.channel import Channel


def read_columns(logprobs: Any, length: int) -> tuple[Floats, Floats, int]:
    """A response's logprobs, entropies and oldest policy version, from its `FlatLogprobs`."""
    marks = np.array(logprobs.token_ids[1::2])
    if len(logprobs.token_ids) != 2 * length or (marks >= 0).any():
        raise RunError("vLLM's sampler ran without the entropy hook; this version of vLLM is not supported")
    values = np.array(logprobs.logprobs, dtype=np.float32)
    return values[0::2].copy(), values[1::2].copy(), int(-1 - marks.max())


class _Sampler:
    def __init__(self, inner: Any, entropy_temperature: float) -> None:
        self.inner, self.entropy_temperature, self.version = inner, entropy_temperature, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def annotate(self, output: Any, logits: Tensor, temperatures: Tensor) -> Any:
        tokens = output.sampled_token_ids.view(-1, 1)
        entropies, log_normalisers = token_stats(logits, temperatures, self.entropy_temperature)
        # Rows still in prefill are sampled too, and dropped later; their ids need not be valid.
        chosen = logits.gather(1, tokens.long().clamp(0, logits.shape[1] - 1))[:, 0].float()
        logprobs = chosen / torch.where(temperatures > 0, temperatures, 1.0) - log_normalisers
        output.logprobs_tensors = LogprobsTensors(
            torch.cat([tokens, torch.full_like(tokens, -1 - self.version)], 1),
            torch.stack([logprobs, entropies], 1),
            torch.ones_like(tokens[:, 0]),
        )
        return output


class _SamplerV1(_Sampler):
    """For the first model runner, which a CPU gets."""

    def __call__(self, logits: Tensor, sampling_metadata: Any) -> Any:
        temperatures = sampling_metadata.temperature
        if temperatures is None:  # every row is greedy
            temperatures = logits.new_zeros(len(logits), dtype=torch.float32)
        # It overwrites its logits, and its own logprobs would be work thrown away.
        output = self.inner(
            logits.to(torch.float32, copy=True), replace(sampling_metadata, max_num_logprobs=None)
        )
        return self.annotate(output, logits, temperatures)

    def gather_logprobs(self, logprobs: Tensor, count: int, token_ids: Tensor) -> LogprobsTensors:
        """For `prompt_logprobs=0`. vLLM's own also ranks each token, with a kernel that it compiles first."""
        ids = token_ids[:, None]
        return LogprobsTensors(ids.int(), logprobs.gather(1, ids), torch.ones_like(token_ids))


class _SamplerV2(_Sampler):
    """For the second model runner, which a GPU gets. It works on a copy of the logits."""

    def __init__(self, inner: Any, entropy_temperature: float) -> None:
        super().__init__(inner, entropy_temperature)
        assert callable(inner.get_logprobs_dims)
        inner.get_logprobs_dims = lambda *args, **kwargs: None  # its own logprobs would be work thrown away

    def __call__(self, logits: Tensor, input_batch: Any) -> Any:
        temperatures = self.inner.sampling_states.temperature.gpu[input_batch.expanded_idx_mapping]
        return self.annotate(self.inner(logits, input_batch), logits, temperatures)


class WorkerExtension:
    """vLLM mixes this into its worker class, which has the attributes below; `collective_rpc` calls it."""

    model_runner: Any
    vllm_config: Any
    device: torch.device
    rank: int

    def pepo_install(self, entropy_temperature: float) -> str:
        if self.vllm_config.speculative_config is not None:
            raise RunError("speculative decoding bypasses the sampler, so it would give no entropies")
        warm_up(self.device)
        second = self.vllm_config.use_v2_model_runner
        wrapper = _SamplerV2 if second else _SamplerV1
        self.model_runner.sampler = wrapper(self.model_runner.sampler, entropy_temperature)
        return "V2" if second else "V1"

    def pepo_connect(self, link: Link, first_rank: int) -> None:
        # Batch invariance pins NCCL's channels and protocol here but not in the learner, and NCCL would hang.
        with unpinned_nccl_env():
            self._pepo_channel = Channel(link, first_rank + self.rank, self.device)

    def pepo_receive(self, version: int) -> list[int]:
        self.pepo_load(self._pepo_channel.receive(), version)
        return self._pepo_channel.checksums()

    def pepo_load(self, weights: Iterable[Weight], version: int) -> None:
        model = self.model_runner.get_model()
        load_weights, loaded = model.load_weights, set()

        def recording(given: Iterable[Weight]) -> set[str]:
            loaded.update(load_weights(given))
            return loaded

        # A bare load_weights fails on a CPU's prepacked layers, and reload_weights only warns of gaps.
        model.load_weights = recording
        try:
            tied = self.vllm_config.model_config.hf_config.tie_word_embeddings
            self.reload_weights(weights_iterator=_with_head(weights) if tied else weights)  # type: ignore[attr-defined]
        finally:
            del model.load_weights
        if stale := sorted({name for name, _ in model.named_parameters()} - loaded):
            raise RunError(f"the sync left {len(stale)} of vLLM's weights as they were, such as {stale[0]}")
        self.model_runner.sampler.version = version


def _with_head(weights: Iterable[Weight]) -> Iterator[Weight]:
    """vLLM can hold a tied head as a separate copy, which goes stale unless it is loaded by name."""
    for name, tensor in weights:
        yield name, tensor
        if name.endswith("embed_tokens.weight"):
            yield "lm_head.weight", tensor
