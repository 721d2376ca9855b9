"""The policy, with the frozen models that score its tokens. As one module, ZeRO 3 shards them all."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from pepo_rl.model import lora
from pepo_rl.model.policy import Policy
from pepo_rl.records import PackedRow, Scorer

_NO_SUCH_TOKEN = -20.0  # as a logprob. The true −inf would make the loss NaN


class WithFrozen(nn.Module):
    def __init__(self, policy: Policy, frozen: dict[Scorer, Policy]) -> None:
        """Where `frozen` has no reference, that is the policy without its adapters."""
        super().__init__()
        self.policy, self.frozen = policy, nn.ModuleDict({str(name): own for name, own in frozen.items()})
        self.frozen.requires_grad_(False)
        self._words = {name: len(own.head.weight) for name, own in frozen.items()}

    def forward(
        self,
        row: PackedRow,
        temperature: float,
        selected: np.ndarray | None = None,
        whole: bool = False,
        scorer: Scorer = "policy",
    ) -> tuple[Tensor, ...]:
        if scorer == "policy":
            return self.policy(row, temperature, selected, whole)
        row = replace(row, mask=None)
        if scorer not in self.frozen:
            with lora.disabled(self.policy):
                return self.policy(row, temperature, selected)
        # A student whose head has more padding than its teacher's can sample an id that the teacher lacks.
        last = self._words[scorer] - 1
        known = replace(row, input_ids=np.minimum(row.input_ids, last), targets=np.minimum(row.targets, last))
        [logprobs] = self.frozen[scorer](known, temperature, selected)
        unknown = (row.targets if selected is None else row.targets[selected]) > last
        return (logprobs.masked_fill(torch.tensor(unknown, device=logprobs.device), _NO_SUCH_TOKEN),)
