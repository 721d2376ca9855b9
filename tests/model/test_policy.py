import copy
from functools import cache
from unittest.mock import create_autospec

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig

from pepo_rl.errors import UserError
from pepo_rl.model import attention, token_stats
from pepo_rl.model.architecture import context_length, shape_of
from pepo_rl.model.files import ModelFiles
from pepo_rl.model.flops import training_flops
from pepo_rl.model.head import Projection
from pepo_rl.model.packing import filler_row, pack
from pepo_rl.model.policy import Policy, load_policy
from pepo_rl.model.probe import Support, probe
from pepo_rl.records import Family
from pepo_workers.determinism import avoid_unsuitable_kernels
from tests import families
from tests.model.test_attention import flash_rules
from tests.reference import load
from tests.tiny import VOCABULARY, plain_scores, save_tiny, tiny_model

SLIDING = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def draw_families(shapes=((9, (12, 1, 5)), (1, (7,)), (14, (2, 20)))):
    rng = np.random.default_rng(0)

    def ids(length):
        return rng.integers(VOCABULARY, size=length, dtype=np.int32)

    return [Family(ids(prompt), tuple(map(ids, responses))) for prompt, responses in shapes]


FAMILIES = draw_families()
[[ROW]] = pack(FAMILIES, 1000, 1)


def perturb(model):
    """Biases and LoRA's second matrix start at 0, and norms at 1, which would hide mistakes in them."""
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    return model


def unpacked(model, row=ROW, families=FAMILIES):
    scores = [
        plain_scores(model, families[f].prompt_ids, families[f].responses[r], 0.6, 0.6)
        for f, r in row.members
    ]
    return [torch.cat(column) for column in zip(*scores, strict=True)]


def assert_matches(policy, reference, selected=None, tolerance=1e-4):
    expected = [x if selected is None else x[selected] for x in unpacked(reference)]
    actual = policy(ROW, 0.6, selected, whole=True)[:2]
    weights = torch.randn(2, len(expected[0]), generator=torch.Generator().manual_seed(0))
    for scores in (actual, expected):
        (torch.stack(list(scores)).cpu() * weights).sum().backward()
    for got, wanted in zip(actual, expected, strict=True):
        assert got.dtype == torch.float32
        assert (got.cpu() - wanted).norm() < tolerance * wanted.norm() / 10
    ours = dict(policy.model.named_parameters())
    whole = sum(p.grad.norm() ** 2 for p in reference.parameters() if p.grad is not None) ** 0.5
    for name, wanted in reference.named_parameters():
        if wanted.grad is not None:
            got = ours[name]
            assert got.grad.layout == torch.strided
            size = wanted.grad.norm() if wanted.grad.norm() > 1e-6 * whole else whole  # a key's bias has none
            assert (got.grad.cpu() - wanted.grad).norm() < tolerance * size, name
        else:
            assert name not in ours or ours[name].grad is None


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("qwen3", {}),
        ("qwen3", {"tied": False, "rope_parameters": YARN} | SLIDING),
        ("qwen2", {"pad_token_id": int(ROW.input_ids[3])}),
        ("qwen2", SLIDING),
        ("llama", {"rope_parameters": LLAMA3, "attention_dropout": 0.5}),
        ("llama", {"tied": False, "mlp_bias": True, "hidden_act": "gelu", "num_key_value_heads": 4}),
        ("mistral", {"sliding_window": 6}),
    ],
)
@pytest.mark.parametrize("checkpointing", [0, 1, 2])
def test_values_and_gradients_match_unpacked_transformers(tmp_path, architecture, settings, checkpointing):
    reference = perturb(tiny_model(architecture, **copy.deepcopy(settings)))
    reference.save_pretrained(tmp_path)
    policy = load_policy(str(tmp_path), dtype=torch.float32, checkpointed_layers=checkpointing)
    assert_matches(policy.train(), reference)


def test_only_selected_tokens_are_scored():
    reference = perturb(tiny_model())
    assert_matches(Policy(copy.deepcopy(reference), True), reference, np.arange(len(ROW.targets)) % 3 == 0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.filterwarnings("error:.*self-check")
def test_bf16_is_close_to_fp32(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    avoid_unsuitable_kernels()
    reference = tiny_model(**SLIDING)
    for parameter in reference.parameters():
        parameter.data = parameter.data.bfloat16().float()
    assert_matches(
        Policy(copy.deepcopy(reference), True).to(device, torch.bfloat16), reference, tolerance=0.1
    )


@pytest.mark.filterwarnings("error:.*self-check")
def test_the_gpu_s_attention_path_starts_up_under_checkpointing(monkeypatch):
    reference = tiny_model(**SLIDING).bfloat16()
    kernel = create_autospec(flash_rules, side_effect=flash_rules)
    monkeypatch.setattr(attention, "varlen_attn", kernel)
    monkeypatch.setattr(attention, "kernel_works", cache(attention.kernel_works.__wrapped__))
    monkeypatch.setattr(token_stats, "kernel_works", lambda _: False)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    assert_matches(Policy(copy.deepcopy(reference), True, 2), reference.float(), tolerance=0.1)
    assert kernel.call_count == 2 + 2 * 2  # the self-check's two windows, then each layer twice


def test_casting_the_policy_does_not_round_rotary_frequencies():
    reference = tiny_model()
    policy = Policy(copy.deepcopy(reference), True).bfloat16().float()
    policy.model.load_state_dict(reference.state_dict())
    assert_matches(policy, reference)


@pytest.mark.parametrize("checkpointing", [0, 1, 2])
def test_lora_matches_peft_on_a_plain_model(tmp_path, checkpointing):
    from peft import LoraConfig, inject_adapter_in_model

    path = save_tiny(tmp_path)
    policy = load_policy(
        path, dtype=torch.float32, lora_rank=4, lora_alpha=8, checkpointed_layers=checkpointing
    )
    trainable = [name for name, parameter in policy.named_parameters() if parameter.requires_grad]
    assert len(trainable) == 2 * 7 * 2 and all("lora_" in name for name in trainable)
    reference = inject_adapter_in_model(
        LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"), tiny_model()
    )
    reference.load_state_dict(perturb(policy.model).state_dict())
    assert_matches(policy, reference)


def test_adapters_depend_on_the_seed_alone_and_leave_the_random_state(tmp_path):
    path = save_tiny(tmp_path)

    def adapter(seed, outside):
        before = torch.manual_seed(outside).get_state()
        policy = load_policy(path, dtype=torch.float32, lora_rank=2, seed=seed)
        assert torch.equal(torch.get_rng_state(), before)
        return policy.model.model.layers[1].mlp.up_proj.lora_A["default"].weight

    assert torch.equal(adapter(3, outside=0), adapter(3, outside=1))
    assert not torch.equal(adapter(3, outside=0), adapter(4, outside=0))


@pytest.mark.parametrize("name", families.FAMILIES)
@pytest.mark.parametrize("checkpointing", [0, 2])
def test_each_family_matches_unpacked_transformers(tmp_path, name, checkpointing):
    path = families.save_family(tmp_path, name)
    policy = load_policy(path, dtype=torch.float32, checkpointed_layers=checkpointing)
    assert policy.shares_prompts == (name in families.SHARED)
    assert_matches(policy.train(), load(path))


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_text", "granitemoehybrid+mamba", "gemma2"])
def test_changing_one_response_leaves_its_neighbours_unchanged(tmp_path, name):
    policy, (first, *others) = (
        load_policy(families.save_family(tmp_path, name), dtype=torch.float32),
        FAMILIES,
    )
    changed = Family(first.prompt_ids, (first.responses[0][::-1], *first.responses[1:]))
    [[row]] = pack([changed, *others], 1000, 1)
    before, after = policy(ROW, 1.0)[0], policy(row, 1.0)[0]
    assert not torch.allclose(before[:12], after[:12])
    assert torch.equal(before[12:], after[12:])


@pytest.mark.parametrize("settings", [{}, {"checkpointed_layers": 2}, {"lora_rank": 2}])
@pytest.mark.parametrize("tied", [False, True])
def test_an_idle_rank_runs_every_module_in_order_and_adds_nothing(tmp_path, settings, tied):
    policy = load_policy(save_tiny(tmp_path, tied=tied), dtype=torch.float32, **settings)
    trainable = {name: parameter for name, parameter in policy.named_parameters() if parameter.requires_grad}
    events = []
    for name, module in policy.named_modules():
        module.register_forward_pre_hook(lambda *_, name=name: events.append(name))
    for name, parameter in trainable.items():
        parameter.register_post_accumulate_grad_hook(lambda _, name=name: events.append(name))

    def run(row, selected=None):
        events.clear()
        policy.zero_grad()
        [logprobs] = policy(row, 0.6, selected)
        logprobs.sum().backward()
        return len(logprobs), events.copy()

    _, real = run(ROW)
    assert set(trainable) <= set(real)
    for idle in ((filler_row(),), (filler_row(), np.zeros(0, bool)), (ROW, np.zeros(len(ROW.targets), bool))):
        assert run(*idle) == (0, real)
        assert not any(parameter.grad.any() for parameter in trainable.values())


def test_checkpointing_saves_fewer_activations():
    def saved_bytes(checkpointing):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
            Policy(tiny_model(num_hidden_layers=4), True, checkpointing)(ROW, 1.0)
        return sum(sizes)

    none, half, every = map(saved_bytes, (0, 2, 4))
    assert every < none / 5 and half == pytest.approx((none + every) / 2, rel=0.02)


def test_a_selection_that_is_not_a_mask_over_the_row_is_an_error():
    policy = Policy(tiny_model(), True)
    for selected in (np.ones(len(ROW.targets), int), np.ones(3, bool)):
        with pytest.raises(ValueError, match="bool mask"):
            policy(ROW, 1.0, selected)


@pytest.mark.parametrize(
    ("architecture", "settings", "cause"),
    [
        ("t5", {}, "no decoder-only language model"),
        ("vit", {}, "no decoder-only language model"),
        ("bert", {"is_decoder": True}, "its head is more than one linear layer"),
        ("modernbert-decoder", {}, "its head is more than one linear layer"),
        ("llama", {"is_causal": False}, "its tokens depend on later ones"),
        ("doge", {}, "its tokens depend on later ones"),  # at some lengths only
        ("llama", {"logit_scale": 1.1}, "known scale"),  # which Llama ignores
        ("qwen3", {"quantization_config": {"quant_method": "fp8"}}, "quantized"),
    ],
)
def test_what_no_tier_serves_exactly_is_refused(architecture, settings, cause):
    with pytest.raises(UserError, match=cause):
        probe(AutoConfig.for_model(architecture, num_hidden_layers=2, **settings))


@pytest.mark.parametrize(
    ("architecture", "settings", "support"),
    [
        ("qwen3_5_text", {}, Support(False, "sdpa")),  # recurrent state
        ("lfm2", {"layer_types": ["conv", "full_attention"] * 2}, Support(False, "sdpa")),
        ("gemma2", {}, Support(False, "eager")),  # a cap of 50, which small scores would not show
        ("gpt_oss", {"num_local_experts": 4}, Support(False, "eager")),  # attention sinks
        ("llama4_text", {}, Support(False, "sdpa")),  # chunks of 8,192 tokens
        ("qwen2_moe", {"use_sliding_window": True, "sliding_window": 4096}, Support(False, "sdpa")),
        ("openai-gpt", {}, Support(False, "eager", caches=False)),  # its own attention, and no cache
        ("mistral", {}, Support(True)),  # a window that attention is told of
    ],
)
def test_the_probe_finds_at_full_size_what_packing_would_get_wrong(architecture, settings, support):
    assert probe(AutoConfig.for_model(architecture, num_hidden_layers=4, **settings)) == support


def test_the_probe_finds_state_that_hardly_shows():
    quiet = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_ssm": 256, "ssm_out_multiplier": 1e-7}
    assert not probe(tiny_model("falcon_h1", **quiet).config).shares_prompts


def test_longrope_is_trained_only_as_far_as_its_frequencies_are_constant():
    factors = {"short_factor": [1.0] * 48, "long_factor": [4.0] * 48}
    rope = {"rope_type": "longrope", "rope_theta": 1e4} | factors
    config = AutoConfig.for_model("phi3", max_position_embeddings=131072, rope_parameters=rope)
    assert context_length(config) == 4096 and probe(config).shares_prompts


@pytest.mark.parametrize("tied", [False, True])
def test_the_probe_passes_a_deep_model(tied):
    assert probe(AutoConfig.for_model("qwen3", num_hidden_layers=64, tie_word_embeddings=tied)).shares_prompts


def test_a_scale_that_the_config_computes_is_applied():
    config = AutoConfig.for_model("minicpm3", num_hidden_layers=2, hidden_size=2560, dim_model_base=256)
    assert Projection.of(config).scale == 0.1 and probe(config).shares_prompts


def test_a_checkpoint_whose_weights_are_split_on_loading_is_refused(tmp_path):
    tiny_model("hrm_text").save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"gqkv_proj\.weight is several weights in one"):
        ModelFiles(tmp_path).check_weights()


def test_a_checkpoint_with_a_missing_weight_is_refused(tmp_path):
    path = save_tiny(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match="up_proj"):
        load_policy(path, dtype=torch.float32)


def test_the_wrapped_model_saves_as_a_plain_one(tmp_path):
    policy = load_policy(save_tiny(tmp_path / "start"), dtype=torch.float32)
    perturb(policy.model).save_pretrained(tmp_path / "end")
    assert_matches(policy, load(tmp_path / "end"))


@pytest.mark.parametrize("frozen", [False, True])
def test_flops_equal_the_matrix_products_that_run_plus_visible_pairs(frozen, monkeypatch):
    monkeypatch.setattr("pepo_rl.model.products.ONEDNN", False)  # whose products torch does not count
    model = tiny_model(**SLIDING).requires_grad_(not frozen)
    model.enable_input_require_grads()
    selected = np.arange(len(ROW.targets)) % 2 == 0
    with FlopCounterMode(display=False) as counter:
        Policy(model, True)(ROW, 1.0, selected)[0].sum().backward()
    products = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    seen = [k + 1 for f in FAMILIES for k in range(len(f.prompt_ids))]
    seen += [len(f.prompt_ids) + k for f in FAMILIES for ids in f.responses for k in range(1, len(ids))]
    pairs = 3 * 2 * 2 * (4 * 64) * sum(keys + min(keys, 6) for keys in seen)
    assert training_flops(shape_of(model.config), ROW, int(selected.sum()), lora=frozen) == products + pairs
    assert training_flops(shape_of(model.config), filler_row(), 0) == 0
