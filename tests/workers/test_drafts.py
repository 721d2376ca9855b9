import numpy as np
import pytest
import torch

from pepo_workers.engines.vllm.drafts import MATCH, ROWS, Drafter, continuations, draft_schedule, verify


def plain_draft(texts, count):
    own, matches = texts[0], [(0, 0, 0)]
    for source, text in enumerate(texts):
        for end in range(1, len(text)):
            sizes = [n for n in range(1, 1 + min(MATCH, end, len(own))) if text[end - n : end] == own[-n:]]
            matches += [(size, -source, end) for size in sizes]
    size, source, end = max(matches)
    return texts[-source][end : end + count], size


@pytest.mark.parametrize("seed", range(5))
def test_a_draft_follows_the_longest_match_and_then_the_nearest(seed):
    random = np.random.default_rng(seed)
    texts, lengths = random.integers(5, size=(40, 3, 30)), random.integers(MATCH, 31, size=(40, 3))
    drafts, matched = continuations(torch.tensor(texts), torch.tensor(lengths), 3)
    for row in range(40):
        draft, size = plain_draft(
            [text[:n].tolist() for text, n in zip(texts[row], lengths[row], strict=True)], 3
        )
        assert matched[row] == size and (not size or drafts[row, : len(draft)].tolist() == draft)


def test_finished_siblings_are_drawn_on_until_their_place_is_needed_and_other_groups_never():
    drafter = Drafter(max_sequences=1, max_length=12, draft_tokens=2, device=torch.device("cpu"))

    def run(group, name, text):
        """A token a pass after a prompt of two, in the second row of a buffer that holds rubbish too."""
        for length in range(2, len(text) + 1):
            tokens = torch.full((2, 12), 99, dtype=torch.int32)
            tokens[1, :length] = torch.tensor(text[:length])
            count = 2 * (length == len(text))
            drafts, matched = drafter.propose(
                [(group, name)], tokens, torch.tensor([1]), torch.tensor([length]), count
            )
        return drafts[0].tolist() if matched[0] else None

    assert run("a", "first", [1, 2, 3, 4, 5, 6, 7]) is None
    assert run("a", "second", [1, 2, 9, 4]) == [5, 6]
    assert run("b", "other", [1, 2, 9, 4]) is None
    assert run("b", "own", [8, 7, 6, 8]) == [7, 6]
    for name in range(10):
        run("c", str(name), [20, 21, 22])
    assert run("a", "third", [1, 2, 9, 4]) is None


def test_tokens_are_kept_up_to_the_first_wrong_draft():
    #        all right   | wrong, then right | no draft | right, wrong
    fed = torch.tensor([0, 1, 2, 0, 7, 5, 6, 0, 8, 7])
    sampled = torch.tensor([1, 2, 3, 4, 5, 6, 0, 8, 9, 1])
    rows, kept = verify(sampled, fed, torch.tensor([0, 3, 6, 7, 10]), 3)
    assert [sampled[row][keep].tolist() for row, keep in zip(rows, kept, strict=True)] == [
        [1, 2, 3],
        [4],
        [0],
        [8, 9],
    ]


@pytest.mark.vllm
@pytest.mark.parametrize("device", ROWS)
@pytest.mark.parametrize("most", [1, 3, 16])
def test_vllm_reads_the_schedule_as_the_most_drafts_that_the_rows_allow(device, most):
    from vllm.v1.spec_decode.dynamic.utils import build_dynamic_sd_schedule_lookup

    drafts = build_dynamic_sd_schedule_lookup(draft_schedule(most, device), 1000, most)
    assert drafts[1:] == [max(0, min(most, ROWS[device] // batch - 1)) for batch in range(1, 1001)]
