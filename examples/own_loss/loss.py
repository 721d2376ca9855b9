import torch


def uncertain_clip(logprobs, old_logprobs, advantages, entropies, strength):
    """One response's tokens in, each token's loss out. The dict is logged as custom/widened."""
    ratio = (logprobs - old_logprobs).exp()
    extra = strength * entropies.clamp(max=2)
    clipped = torch.minimum(ratio.clamp(min=0.8), 1.28 + extra)
    return -torch.minimum(ratio * advantages, clipped * advantages), {"widened": extra.mean()}
