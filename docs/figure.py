"""Draws the README's picture: `python docs/figure.py`, with matplotlib installed."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch

from pepo_rl import proximal_weights

random, tokens = np.random.default_rng(3), np.arange(600)
entropies = 0.15 + 1.5 * np.exp(-tokens / 110) + random.exponential(0.07, len(tokens))
entropies[[45, 190, 330, 440, 545]] += 0.75
weights = proximal_weights(torch.from_numpy(entropies))

figure, (top, bottom) = plt.subplots(2, sharex=True, figsize=(8, 3.6), layout="constrained")
top.plot(entropies, color="#555555", linewidth=1)
top.set(ylabel="entropy, nats", title="Entropy is high wherever a response starts…")
bottom.plot(weights, color="#0072B2", linewidth=1, label="PEPO")
bottom.axhline(1, color="#D55E00", linestyle="--", linewidth=1, label="GRPO")
bottom.set(ylabel="weight", xlabel="token (made-up entropies)", ylim=(0.6, 2.9))
bottom.set_title("…so PEPO credits the tokens that stand out from their neighbours")
bottom.legend(frameon=False, ncols=2, loc="upper right")
for axes in (top, bottom):
    axes.spines[["top", "right"]].set_visible(False)
figure.savefig(Path(__file__).with_name("pepo.png"), dpi=110)
