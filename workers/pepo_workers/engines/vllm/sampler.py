"""What takes the place of vLLM's sampler, its verifier of drafts and its drafter, in either model runner.

vLLM returns no entropy, and with top-p none of its logprob modes is the tempered whole-vocabulary one. So
requests ask for `logprobs=1`, which makes two columns travel with each token, and the sampler here fills
them: the tempered logprob under the token's id, and the entropy under the impossible id −1 − version.
Riding with the token keeps both right under preemption and asynchronous scheduling, with no device sync.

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
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import gather_draft_sampled

from pepo_rl.errors import RunError
from pepo_rl.model.token_stats import token_stats
from pepo_rl.records import Floats, Sampling
from pepo_workers.engines.sampling import sample
from pepo_workers.engines.vllm.drafts import Drafter, verify

_LEAST_MATCH = 2  # a draft that rests on less is seldom right, and the first model runner can leave it out


def read_columns(logprobs: Any, length: int) -> tuple[Floats, Floats, int]:
    """A response's logprobs, entropies and oldest policy version, from its `FlatLogprobs`."""
    marks = np.array(logprobs.token_ids[1::2])
    if len(logprobs.token_ids) != 2 * length or (marks >= 0).any():
        raise RunError("vLLM's sampler ran without the entropy hook; this version of vLLM is not supported")
    values = np.array(logprobs.logprobs, dtype=np.float32)
    return values[0::2].copy(), values[1::2].copy(), int(-1 - marks.max())


class _Sampler:
    def __init__(self, runner: Any, entropy_temperature: float) -> None:
        self.runner, self.inner = runner, runner.sampler
        self.entropy_temperature, self.version = entropy_temperature, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def _columns(self, tokens: Tensor, logprobs: Tensor, entropies: Tensor) -> LogprobsTensors:
        marks = torch.full_like(tokens, -1 - self.version)
        return LogprobsTensors(
            torch.stack([tokens, marks], 1), torch.stack([logprobs, entropies], 1), torch.ones_like(tokens)
        )


class SamplerV1(_Sampler):
    """For the first model runner, which a CPU gets. vLLM's sampler would sort every row for top-p."""

    def __call__(self, logits: Tensor, sampling_metadata: Any) -> SamplerOutput:
        tokens, logprobs, entropies = self._sample(logits, [1] * len(logits))
        return SamplerOutput(tokens[:, None], self._columns(tokens, logprobs, entropies))

    def gather_logprobs(self, logprobs: Tensor, count: int, token_ids: Tensor) -> LogprobsTensors:
        """For `prompt_logprobs=0`. vLLM's own also ranks each token, with a kernel that it compiles first."""
        ids = token_ids[:, None]
        return LogprobsTensors(ids.int(), logprobs.gather(1, ids), torch.ones_like(token_ids))

    def use_drafts(self, drafter: Drafter) -> None:
        self._drafter = drafter
        self.runner.rejection_sampler, self.runner.drafter.propose = self._verify, self._propose

    def _sample(self, logits: Tensor, rows: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        """A response's nth token takes its seed's nth number, as in the transformers engine."""
        samplings, uniforms = [], []
        for name, count in zip(self.runner.input_batch.req_ids, rows, strict=True):
            request = self.runner.requests[name]
            params, generated = request.sampling_params, len(request.output_token_ids)
            sampling = Sampling(params.max_tokens, params.temperature, params.top_p, max(params.top_k, 0))
            numbers = _uniforms(params.seed or 0, params.max_tokens)
            samplings += count * [sampling]
            uniforms += [numbers[min(generated + row, len(numbers) - 1)] for row in range(count)]
        tokens, logprobs, entropies = sample(logits, samplings, uniforms, self.entropy_temperature)
        return tokens.int(), logprobs, entropies

    def _verify(
        self, drafts: Any, draft_probs: None, logits: Tensor, sampling_metadata: Any
    ) -> SamplerOutput:
        counts = [count + 1 for count in drafts.num_draft_tokens]
        tokens, logprobs, entropies = self._sample(logits, counts)
        fed = torch.full_like(tokens, -1)
        fed[drafts.target_logits_indices.long() + 1] = drafts.draft_token_ids.int()
        edges = torch.tensor([0, *accumulate(counts)], device=logits.device)
        rows, kept = verify(tokens, fed, edges, max(counts))
        columns = self._columns(*(values[rows.flatten()] for values in (tokens, logprobs, entropies)))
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

    def __init__(self, runner: Any, entropy_temperature: float) -> None:
        super().__init__(runner, entropy_temperature)
        assert callable(self.inner.get_logprobs_dims)
        self.inner.get_logprobs_dims = lambda *args, **kwargs: None  # its own would be work thrown away

    def __call__(self, logits: Tensor, input_batch: Any) -> Any:
        output = self.inner(logits, input_batch)  # it works on a copy of the logits
        tokens = output.sampled_token_ids.view(-1)
        temperatures = self.inner.sampling_states.temperature.gpu[input_batch.expanded_idx_mapping]
        entropies, log_normalisers = token_stats(logits, temperatures, self.entropy_temperature)
        # Rows still in prefill are sampled too, and dropped later; their ids need not be valid.
        chosen = logits.gather(1, tokens.long().clamp(0, logits.shape[1] - 1)[:, None])[:, 0].float()
        logprobs = chosen / torch.where(temperatures > 0, temperatures, 1.0) - log_normalisers
        output.logprobs_tensors = self._columns(tokens, logprobs, entropies)
        return output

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
