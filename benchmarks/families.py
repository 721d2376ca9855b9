"""Tries every causal language model that transformers knows, as a small random model.

python -m benchmarks.families [model_type ...]

Each is refused, or saved and then compared with plain transformers in the learner and the embedded engine.
"""

import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from pepo_rl.errors import UserError
from pepo_rl.model import probe
from pepo_rl.model.files import ModelFiles
from pepo_rl.model.loading import load_model, skeleton
from pepo_rl.model.packing import pack
from pepo_rl.model.policy import load_policy
from pepo_rl.records import Family, Request, Sampling
from pepo_workers.engines.transformers.engine import TransformersEngine
from pepo_workers.specs import EngineSpec
from tests.tiny import plain_scores

LARGEST = 100_000_000  # parameters
PROMPT = np.arange(5, 16, dtype=np.int32)


def soften_attention(model: torch.nn.Module) -> None:
    """Gemma 4 and Granite's default config do not scale their attention scores. With random weights those are
    then so large that plain transformers in fp32 is itself 4e-3 from its result in fp64.
    """
    for module in model.modules():
        if (spread := getattr(module, "scaling", 0) * getattr(module, "head_dim", 0) ** 0.5) > 2:
            getattr(module, "q_norm", module.q_proj).weight.div_(spread)


def examine(name: str, folder: str) -> str:
    try:
        skeleton(config := transformers.AutoConfig.for_model(name))
    except (UserError, StrictDataclassError) as error:
        return f"no model: {error!r}"  # many default configs are incomplete
    tier = "shared" if probe.probe(config).shares_prompts else "alone"
    config, model, *_ = probe._running_twin(config)
    if model.num_parameters() > LARGEST:
        return f"{tier}, too large to compare: its narrowest twin"
    soften_attention(model)
    model.save_pretrained(folder)
    files, plain = ModelFiles(Path(folder)), load_model(folder, torch.float32, "eager")
    files.check_weights()
    for saved, tensor in files.saved.whole(plain.named_parameters()):
        assert torch.equal(tensor, files.saved.files[saved]), saved

    engine = TransformersEngine(
        EngineSpec("transformers", folder, "fp32", "cpu", (), 32, 1.0, 2, 1, 1, 1, False)
    )
    engine.submit(
        [Request(0, PROMPT, (1, 2, 3), Sampling(temperature=1.0, top_p=1.0, top_k=0, max_new_tokens=6))]
    )
    while not (finished := engine.step()):
        pass
    completions = finished[0][1]
    [[row]] = pack([Family(PROMPT, tuple(each.response_ids for each in completions))], 100, 1)
    uncached = partial(plain, use_cache=False)
    expected = torch.cat([plain_scores(uncached, PROMPT, each.response_ids)[0] for each in completions])
    sampled = torch.tensor(np.concatenate([each.logprobs for each in completions]))
    with torch.enable_grad():
        learned = load_policy(folder, dtype=torch.float32, checkpointed_layers=1)(row, 1.0)[0]
        learned.sum().backward()
    error = max(float((ours - expected).abs().max()) for ours in (sampled, learned))
    return f"{tier}, {'exact' if error < 1e-3 else 'WRONG'}: {error:.0e}"


@torch.no_grad()
def main(*names: str) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    outcomes: Counter[str] = Counter()
    for name in names or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with tempfile.TemporaryDirectory() as folder:
            try:
                outcome = examine(name, folder)
            except Exception as error:
                outcome = f"{'refused' if isinstance(error, UserError) else 'FAILED'}: {error!r}"
        print(f"{name}: {outcome:.250}", flush=True)
        outcomes[outcome.partition(":")[0]] += 1
    print(dict(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
