"""What takes the place of vLLM's sampler, its verifier of drafts and its drafter, in either model runner.

vLLM returns no entropy, and with top-p none of its logprob modes is the tempered whole-vocabulary one. So
requests ask for `logprobs=1`, which makes a row of ids and a row of floats travel with each token, and the
sampler here fills those with its `Report`. Riding with the token keeps it right under preemption and
asynchronous scheduling, with no device sync.

vLLM's own verifiers would bypass that, and would change what a seed gives.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.outputs import LogprobsTensors, SamplerOutput
from vllm.v1.worker.gpu.input_batch import get_num_sampled_and_rejected
from vllm.v1.worker.gpu.sample.output import SamplingMaskTensors
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import gather_draft_sampled

from pepo_rl.model.token_stats import token_stats
from pepo_rl.records import LARGEST_SET, Floats, Sampling
from pepo_workers.engines.sampling import sample
from pepo_workers.engines.trace import Report, report
from pepo_workers.engines.vllm.drafts import Drafter, verify
from pepo_workers.specs import EngineSpec

_LEAST_MATCH = 2  # a draft that rests on less is seldom right, and the first model runner can leave it out


class _Sampler:
    def __init__(self, runner: Any, spec: EngineSpec) -> None:
        self.runner, self.inner, self.spec, self.version = runner, runner.sampler, spec, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)


def _as_logprobs(floats: Tensor, integers: Tensor) -> LogprobsTensors:
    return LogprobsTensors(integers, floats, integers.new_ones(len(integers)))


class SamplerV1(_Sampler):
    """For the first model runner, which a CPU gets. vLLM's sampler would sort every row for top-p."""

    def __call__(self, logits: Tensor, sampling_metadata: Any) -> SamplerOutput:
        tokens, reported = self._sample(logits, [1] * len(logits))
        return SamplerOutput(tokens[:, None], _as_logprobs(*reported))

    def gather_logprobs(self, logprobs: Tensor, count: int, token_ids: Tensor) -> LogprobsTensors:
        """For `prompt_logprobs=0`. vLLM's own also ranks each token, with a kernel that it compiles first."""
        ids = token_ids[:, None]
        return LogprobsTensors(ids.int(), logprobs.gather(1, ids), torch.ones_like(token_ids))

    def use_drafts(self, drafter: Drafter) -> None:
        self._drafter = drafter
        self.runner.rejection_sampler, self.runner.drafter.propose = self._verify, self._propose

    def _sample(self, logits: Tensor, rows: Sequence[int]) -> tuple[Tensor, Report]:
        """A response's nth token takes its seed's nth number, as in the transformers engine."""
        samplings, uniforms = [], []
        for name, count in zip(self.runner.input_batch.req_ids, rows, strict=True):
            request = self.runner.requests[name]
            params, generated = request.sampling_params, len(request.output_token_ids)
            sampling = Sampling(params.max_tokens, params.temperature, params.top_p, max(params.top_k, 0))
            numbers = _uniforms(params.seed or 0, params.max_tokens)
            samplings += count * [sampling]
            uniforms += [numbers[min(generated + row, len(numbers) - 1)] for row in range(count)]
        tokens, reported = sample(logits, samplings, uniforms, self.spec, self.version)
        return tokens.int(), reported

    def _verify(
        self, drafts: Any, draft_probs: None, logits: Tensor, sampling_metadata: Any
    ) -> SamplerOutput:
        counts = [count + 1 for count in drafts.num_draft_tokens]
        tokens, reported = self._sample(logits, counts)
        fed = torch.full_like(tokens, -1)
        fed[drafts.target_logits_indices.long() + 1] = drafts.draft_token_ids.int()
        edges = torch.tensor([0, *accumulate(counts)], device=logits.device)
        rows, kept = verify(tokens, fed, edges, max(counts))
        columns = _as_logprobs(*(values[rows.flatten()] for values in reported))
        return SamplerOutput(tokens[rows].masked_fill(~kept, -1), columns)

    def _propose(
        self, count: int, sampled: list[list[int]], lengths: np.ndarray, tokens: np.ndarray, **_: Any
    ) -> list[list[int]]:
        size = len(sampled)
        drafts, matched = self._drafter.propose(
            _names(self.runner.input_batch.req_ids),
            torch.from_numpy(tokens),
            torch.arange(size),
            torch.from_numpy(lengths[:size]),
            count,
        )
        rows = zip(drafts.tolist(), matched.tolist(), sampled, strict=True)
        return [draft if new and match >= _LEAST_MATCH else [] for draft, match, new in rows]


class SamplerV2(_Sampler):
    """For the second model runner, which a GPU gets. Its noise depends on the seed and the position alone."""

    def __init__(self, runner: Any, spec: EngineSpec) -> None:
        super().__init__(runner, spec)
        assert callable(self.inner.get_logprobs_dims)
        self.inner.get_logprobs_dims = lambda *args, **kwargs: None  # its own would be work thrown away
        self._sets: tuple[Tensor, Tensor] | None = None
        if spec.masks:
            self._draw, self.inner.sample = self.inner.sample, self._draw_noting_sets

    def __call__(self, logits: Tensor, input_batch: Any) -> Any:
        output = self.inner(logits, input_batch)  # it works on a copy of the logits
        temperatures = self.inner.sampling_states.temperature.gpu[input_batch.expanded_idx_mapping]
        stats = token_stats(logits, temperatures, self.spec.entropy_temperature)
        # Rows still in prefill are sampled too, and dropped later; their ids need not be valid.
        tokens = output.sampled_token_ids.view(-1).long().clamp(0, logits.shape[1] - 1)
        temperatures = torch.where(temperatures > 0, temperatures, 1.0)
        reported = report(logits, temperatures, stats, tokens, self._sets, self.version)
        output.logprobs_tensors = _as_logprobs(*reported)
        return output

    def _draw_noting_sets(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """vLLM's own `return_sampling_mask` needs top-k, and its own verifier of drafts."""
        tokens, processed = self._draw(*args, **kwargs)
        edges = torch.arange(len(tokens) + 1, dtype=torch.int32, device=tokens.device)
        finite = SamplingMaskTensors.from_logits(processed, edges, torch.ones_like(edges[1:]), LARGEST_SET)
        self._sets = finite.counts, finite.token_ids
        return tokens, processed

    def use_drafts(self, drafter: Drafter) -> None:
        self._drafter = drafter
        self.runner.rejection_sampler, self.runner.speculator.propose = self._verify, self._propose

    def _verify(self, logits: Tensor, batch: Any, *_: Any) -> Any:
        output, prefill_lengths = self(logits, batch), self.runner.req_states.prefill_len.gpu
        tokens = output.sampled_token_ids.view(-1)
        fed, _positions = gather_draft_sampled(
            batch.input_ids,
            batch.positions,
            batch.logits_indices,
            batch.expanded_idx_mapping,
            batch.expanded_local_pos,
            prefill_lengths,
        )
        rows, kept = verify(tokens, fed, batch.cu_num_logits, self.runner.num_speculative_steps + 1)
        output.sampled_token_ids = tokens[rows]
        output.num_sampled, output.num_rejected = get_num_sampled_and_rejected(
            kept.sum(1, dtype=torch.int32),
            batch.seq_lens,
            batch.cu_num_logits,
            batch.idx_mapping,
            prefill_lengths,
        )
        edges = batch.cu_num_logits_np.tolist()
        output.logprobs_tensors = output.logprobs_tensors._replace(cu_num_generated_tokens=edges)
        return output

    def _propose(self, batch: Any, *_: Any, num_speculative_tokens: int, **__: Any) -> Tensor:
        states, rows = self.runner.req_states, batch.idx_mapping
        drafts, _matched = self._drafter.propose(
            _names(batch.req_ids),
            states.all_token_ids.gpu,
            rows,
            states.total_len.gpu[rows],
            num_speculative_tokens,
        )
        spare = self.runner.num_speculative_steps - num_speculative_tokens
        return torch.nn.functional.pad(drafts.long(), (0, spare))


def _names(request_ids: Sequence[str]) -> list[tuple[str, str]]:
    """The engine's ids begin with the group's key and a slash."""
    return [(name.partition("/")[0], name) for name in request_ids]


@lru_cache(maxsize=1024)
def _uniforms(seed: int, count: int) -> Floats:
    return np.random.default_rng(seed).random(count)
