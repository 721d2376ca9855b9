import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.kernels import peak_allocated
from pepo_rl.model import head
from tests.model.logit_checks import check_head

TOKENS, WIDTH, WORDS = 64, 16, 1024
BLOCK = TOKENS * 128 * 4  # bytes in an eighth of the logits


def limit(monkeypatch, block, budget):
    monkeypatch.setattr(head, "BLOCK_BYTES", block)
    monkeypatch.setattr(head, "BUDGET_BYTES", budget)


def draw(tokens=TOKENS, words=WORDS):
    torch.manual_seed(0)
    module = head.Head(torch.nn.Parameter(torch.randn(words, WIDTH)))
    return module, torch.randn(tokens, WIDTH, requires_grad=True), torch.randint(words, (tokens,))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("block", "budget"), [(2**28, 2**30), (1, 0), (2**18, 2**20)])
def test_matches_fp64_however_it_is_cut(monkeypatch, dtype, block, budget):
    limit(monkeypatch, block, budget)
    check_head(dtype, 300, 9000)


@pytest.mark.parametrize(
    ("blocks_in_budget", "frozen", "products"),
    [(10, False, 3), (10, True, 2), (6, False, 3.5), (1, False, 4)],
)
def test_no_product_is_computed_needlessly(monkeypatch, blocks_in_budget, frozen, products):
    limit(monkeypatch, BLOCK, blocks_in_budget * BLOCK)
    module, hidden, targets = draw()
    with FlopCounterMode(display=False) as counter:
        module.requires_grad_(not frozen)(hidden, targets, 1.0)[0].sum().backward()
    assert counter.get_total_flops() == products * 2 * TOKENS * WIDTH * WORDS


def test_bf16_inputs_give_logprobs_that_only_their_own_rounding_has_touched():
    module, hidden, targets = draw()
    module, hidden = module.bfloat16(), (3 * hidden).bfloat16()
    exact = (
        (hidden.double() @ module.weight.double().T / 0.6).log_softmax(1).gather(1, targets[:, None])[:, 0]
    )
    torch.testing.assert_close(module(hidden, targets, 0.6)[0].double(), exact, atol=1e-4, rtol=0)


def test_memory_stays_in_the_budget(monkeypatch):
    limit(monkeypatch, 2**22, 2**24)
    module, hidden, targets = draw(2048, 8192)  # logits of four times the budget
    peak = peak_allocated(lambda: module(hidden, targets, 1.0)[0].sum().backward(), hidden.device)
    scratch = 2**20 * (1 + torch.get_num_threads())
    assert 2**23 < peak - module.weight.nbytes < 2**24 + scratch


def test_a_second_backward_pass_gives_the_same_gradient():
    module, hidden, targets = draw()
    loss = module(hidden, targets, 0.6)[0].sum()
    first, second = (torch.autograd.grad(loss, hidden, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second)


def test_a_target_outside_the_vocabulary_gives_nan():
    module, hidden, _ = draw(3)
    assert module(hidden, torch.tensor([-1, 5, WORDS]), 1.0)[0].isnan().tolist() == [True, False, True]
