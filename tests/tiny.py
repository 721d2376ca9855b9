"""Tiny random models of real architectures, and plain transformers as the reference for them."""

import torch

from pepo_launch.doctor.tiny import BOS, END, EOS, TEMPLATE, VOCABULARY, tiny_model, tiny_tokenizer

__all__ = [
    "BOS",
    "END",
    "EOS",
    "TEMPLATE",
    "VOCABULARY",
    "plain_scores",
    "save_tiny",
    "tiny_model",
    "tiny_tokenizer",
]


def save_tiny(folder, architecture="qwen3", **settings):
    tiny_model(architecture, **settings).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def plain_scores(model, prompt_ids, response_ids, temperature=1.0, entropy_temperature=1.0):
    """Logprobs and entropies of one response from one unpacked forward pass, differentiable."""
    ids = torch.tensor([*map(int, prompt_ids), *map(int, response_ids)])
    logits = model(ids[None]).logits[0, len(prompt_ids) - 1 : -1].double()
    logprobs = (logits / temperature).log_softmax(-1).gather(1, ids[len(prompt_ids) :, None])[:, 0]
    return logprobs, torch.distributions.Categorical(logits=logits / entropy_temperature).entropy()
