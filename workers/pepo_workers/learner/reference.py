"""The policy with the one that it began as, for the KL term. As one module, ZeRO 3 shards both."""

from typing import Any

from torch import nn

from pepo_rl.model import lora
from pepo_rl.model.policy import Policy


class WithReference(nn.Module):
    def __init__(self, policy: Policy, reference: Policy | None) -> None:
        """With no `reference`, it is the policy without its adapters."""
        super().__init__()
        self.policy, self.reference = policy, reference and reference.requires_grad_(False)

    def forward(self, *args: Any, reference: bool = False) -> Any:
        if not reference:
            return self.policy(*args)
        if self.reference is not None:
            return self.reference(*args)
        with lora.disabled(self.policy):
            return self.policy(*args)
