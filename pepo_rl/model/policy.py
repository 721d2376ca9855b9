"""The model as the learner trains it: a packed row in, logprobs out."""

from __future__ import annotations

import copy

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from pepo_rl.errors import UserError
from pepo_rl.model.architecture import check_architecture, head_size
from pepo_rl.model.decoder import Decoder, indices
from pepo_rl.model.head import Head
from pepo_rl.model.lora import add_adapters
from pepo_rl.model.norm import replace_norms
from pepo_rl.model.packing import filler_row, pack
from pepo_rl.records import Family, PackedRow


class Policy(nn.Module):
    """`model` holds every parameter. Its own forward pass still works, but training does not use it."""

    def __init__(self, model: PreTrainedModel, activation_checkpointing: bool = False) -> None:
        super().__init__()
        replace_norms(model)
        self.model = model
        self.decoder = Decoder(model, activation_checkpointing)  # has no dropout, in any mode
        self.head = Head(model.lm_head.weight)

    def forward(
        self,
        row: PackedRow,
        temperature: float,
        selected: np.ndarray | None = None,
        with_entropy: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """fp32 logprobs, and entropies if asked, of logits / temperature at the selected response tokens.

        With no such token the results are empty, but still lead back through every parameter.
        """
        if not temperature > 0:
            raise ValueError(f"the temperature must be above 0, not {temperature}")
        predictors, targets = row.predictors, row.targets
        if selected is not None:
            if selected.dtype != bool or selected.shape != targets.shape:
                raise ValueError(f"`selected` must be a bool mask over {len(targets)} response tokens")
            predictors, targets = predictors[selected], targets[selected]
        count = len(targets)
        if count == 0:  # ZeRO communicates per parameter, so an idle rank scores one token and drops it
            row = filler_row()
            predictors, targets = row.positions[-1:], row.input_ids[-1:]
        device = self.head.weight.device
        hidden = self.decoder(row, predictors, device)
        logprobs, entropies = self.head(hidden, indices(targets, device), temperature)
        return logprobs[:count], entropies[:count] if with_entropy else None


def load_policy(
    path: str,
    *,
    dtype: torch.dtype,
    activation_checkpointing: bool = False,
    lora_rank: int = 0,
    lora_alpha: float | None = None,
    seed: int = 0,
) -> Policy:
    """Loads on the CPU. `lora_alpha` defaults to the rank, a scale of 1; `seed` draws the adapters."""
    config = AutoConfig.from_pretrained(path)
    check_architecture(config)
    probe(config)
    model, report = AutoModelForCausalLM.from_pretrained(path, dtype=dtype, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):  # transformers fills them at random, and only warns
        raise UserError(f"model.path lacks {len(missing)} of the model's weights, such as {missing[0]}")
    if lora_rank:
        add_adapters(model, lora_rank, lora_alpha, seed)
    return Policy(model, activation_checkpointing)


@torch.no_grad()
def probe(config: PreTrainedConfig) -> None:
    """Refuses a config under which the packed pass differs from transformers' own.

    It runs a narrow random twin in fp32, so it is quick and strict whatever the model's size and dtype.
    """
    twin = copy.deepcopy(config)
    twin.head_dim, twin.num_attention_heads, twin.num_key_value_heads = head_size(config), 2, 1
    twin.hidden_size, twin.intermediate_size, twin.vocab_size, twin.pad_token_id = 16, 16, 32, None
    if getattr(twin, "sliding_window", None):
        twin.sliding_window = 4
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = AutoModelForCausalLM.from_config(twin, dtype=torch.float32).eval()
        for name, parameter in model.named_parameters():  # biases too, which start at 0
            parameter.normal_(std=1.0 if name.startswith(("lm_head", "model.embed", "model.norm")) else 0.3)
    ids = np.arange(32, dtype=np.int32)
    families = [Family(ids[:5], (ids[5:12], ids[12:15])), Family(ids[15:18], (ids[18:24],))]
    [[row]] = pack(families, max_tokens=32, ranks=1)

    expected = []
    for family, response in row.members:
        prompt = families[family].prompt_ids
        sequence = indices(np.append(prompt, families[family].responses[response]), model.device)
        logits = model(sequence[None], use_cache=False).logits[0, len(prompt) - 1 : -1]
        expected.append(logits.log_softmax(1).gather(1, sequence[len(prompt) :, None])[:, 0])
    error = float((Policy(model)(row, 1.0)[0] - torch.cat(expected)).abs().max())
    if not error < 1e-3:
        raise UserError(
            f"model.path holds a variant of {config.model_type!r} that cannot be trained: on packed rows "
            f"its logprobs differ from transformers' own by {error:.3g}"
        )
