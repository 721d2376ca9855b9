"""The model as the learner trains it: a packed row in, logprobs out."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoConfig

from pepo_rl.model.backbone import Backbone, indices
from pepo_rl.model.head import Head
from pepo_rl.model.loading import load_model
from pepo_rl.model.lora import add_adapters
from pepo_rl.model.masks import of_tokens
from pepo_rl.model.norm import replace_norms
from pepo_rl.model.packing import filler_row
from pepo_rl.model.probe import probe
from pepo_rl.model.products import replace_linears
from pepo_rl.records import PackedRow


class Policy(nn.Module):
    """`model` is transformers', and holds every parameter. `shares_prompts` is what the probe found."""

    def __init__(self, model: Any, shares_prompts: bool, checkpointed_layers: int = 0) -> None:
        super().__init__()
        replace_norms(model)
        replace_linears(model)
        self.model, self.shares_prompts = model.eval(), shares_prompts
        self.backbone = Backbone(model, shares_prompts, checkpointed_layers)
        self.head = Head.of(model)

    def train(self, mode: bool = True) -> Self:
        """Dropout stays off: the learner must score a token as the engine did."""
        return self

    def forward(
        self,
        row: PackedRow,
        temperature: float,
        selected: np.ndarray | None = None,
        whole: bool = False,
    ) -> tuple[Tensor, ...]:
        """The head's logprobs at the selected response tokens, and with `whole` its other two results.

        With no such token the results are empty, but still lead back through every parameter.
        """
        if not temperature > 0:
            raise ValueError(f"the temperature must be above 0, not {temperature}")
        predictors, targets, mask = row.predictors, row.targets, row.mask
        if selected is not None:
            if selected.dtype != bool or selected.shape != targets.shape:
                raise ValueError(f"`selected` must be a bool mask over {len(targets)} response tokens")
            predictors, targets = predictors[selected], targets[selected]
            mask = mask and of_tokens(mask, selected)
        count = len(targets)
        if count == 0:  # ZeRO communicates per parameter, so an idle rank scores one token and drops it
            row = filler_row()
            predictors, targets, mask = row.positions[-1:], row.input_ids[-1:], None
        device = self.head.weight.device
        hidden = self.backbone(row, predictors, device)
        results = self.head(hidden, indices(targets, device), temperature, mask, whole)
        return tuple(values[:count] for values in (results if whole else results[:1]))


def load_policy(
    path: str,
    *,
    dtype: torch.dtype,
    checkpointed_layers: int = 0,
    lora_rank: int = 0,
    lora_alpha: float | None = None,
    seed: int = 0,
) -> Policy:
    """Loads on the CPU. `lora_alpha` defaults to the rank, a scale of 1; `seed` draws the adapters."""
    support = probe(AutoConfig.from_pretrained(path))
    model = load_model(path, dtype, support.attention)
    if lora_rank:
        add_adapters(model, lora_rank, lora_alpha, seed)
    return Policy(model, support.shares_prompts, checkpointed_layers)
