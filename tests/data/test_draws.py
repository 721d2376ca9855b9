from collections import Counter

import pytest

from pepo_rl.data.draws import Draws


@pytest.mark.parametrize("size", [7, 8, 13, 14, 15, 16, 23, 50])
@pytest.mark.parametrize("count", [1, 4, 7])
def test_each_epoch_holds_every_problem_once_and_no_step_repeats_one(size, count):
    draws, seen = Draws([size], [1], seed=3), Counter()
    for step in range(1, 3 * size + 1):
        batch = draws.indices(step, count)
        assert len(set(batch)) == count
        seen.update(batch)
        visits = [seen[index] for index in range(size)]
        assert max(visits) - min(visits) <= 1
    assert seen == dict.fromkeys(range(size), 3 * count)


@pytest.mark.parametrize("sizes", [(9, 11, 5), (14, 17, 15), (30, 19, 23)])
def test_sources_mix_by_weight_at_every_step(sizes):
    draws, seen = Draws(sizes, [4, 3, 0.5], seed=0), Counter()
    pools = [range(sum(sizes[:at]), sum(sizes[: at + 1])) for at in range(3)]
    for step in range(1, 200):
        batch = draws.indices(step, 10)
        assert len(set(batch)) == 10
        seen.update(batch)
        for pool, share in zip(pools, (4 / 7.5, 3 / 7.5, 0.5 / 7.5), strict=True):
            visits = [seen[index] for index in pool]
            assert abs(sum(visits) - 10 * step * share) <= 1
            assert max(visits) - min(visits) <= 1


def test_a_draw_depends_on_nothing_that_was_drawn_before():
    draws = Draws([20, 31], [1, 2], seed=5)
    calls = [(step, 6, refill) for step in (*range(1, 30), 10**12) for refill in (0, 2)]
    assert [draws.indices(*call) for call in calls] == [Draws([20, 31], [1, 2], 5).indices(*c) for c in calls]


def test_seeds_and_epochs_have_their_own_orders():
    batches = [Draws([100], [1], seed).indices(step, 10) for seed in (0, 1, -1) for step in (1, 11, 21)]
    assert len({frozenset(batch) for batch in batches}) == 9


def test_refills_bring_new_problems_while_there_are_any():
    draws = Draws([12], [1], seed=0)
    assert sorted(index for refill in range(3) for index in draws.indices(2, 4, refill)) == list(range(12))
    assert len(set(draws.indices(2, 4, 3))) == 4


@pytest.mark.parametrize("refill", [0, 1])
def test_a_set_smaller_than_a_step_repeats_evenly(refill):
    assert sorted(Counter(Draws([3], [1], seed=0).indices(5, 7, refill)).values()) == [2, 2, 3]
