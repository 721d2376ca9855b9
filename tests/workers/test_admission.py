import numpy as np
import pytest

from pepo_rl.records import Request, Sampling
from pepo_workers.engines.admission import Admission, Progress


def request(key, limit, samples=4, prompt=10):
    return Request(key, np.zeros(prompt, np.int32), tuple(range(samples)), Sampling(limit, 1.0))


def generate(admission, requests, length_of):
    """A token a pass. Returns the order of the starts, and each pass's tokens in the cache and responses."""
    for one in requests:
        admission.add(one)
    running, started, passes = {}, [], []
    while running or len(started) < sum(len(one.seeds) for one in requests):
        if admission.due() or not running:
            for one, sample in admission.admit([Progress(one, had) for one, had, _ in running.values()]):
                running[one.key, sample] = [one, 0, length_of(one)]
                started.append((one.key, sample))
        assert set(admission.unbegun) == {one.key for one in requests} - {key for key, _ in started}
        for response in running.values():
            response[1] += 1
        prompts = {one.key: len(one.prompt_ids) for one, _, _ in running.values()}
        passes.append((sum(prompts.values()) + sum(had for _, had, _ in running.values()), len(running)))
        for name, (one, had, length) in list(running.items()):
            if had == length:
                admission.ended(length, stopped=length < one.sampling.max_new_tokens)
                del running[name]
    return started, *np.array(passes).T


@pytest.mark.parametrize("seed", range(10))
def test_responses_that_reach_their_limits_start_in_order_and_never_outgrow_the_cache(seed):
    random = np.random.default_rng(seed)
    requests = [request(key, *random.integers(1, [200, 9, 80]).tolist()) for key in range(25)]
    capacity, most = random.integers(300, 3000), random.integers(1, 40)
    started, held, running = generate(
        Admission(capacity, 0, most), requests, lambda r: r.sampling.max_new_tokens
    )
    assert started == [(one.key, sample) for one in requests for sample in range(len(one.seeds))]
    assert held.max() <= capacity and running.max() <= most
    assert held.max() > 0.7 * capacity or running.max() == most


def test_it_learns_that_responses_are_short_and_fills_the_cache_without_overflowing_it():
    random, admission = np.random.default_rng(0), Admission(8000, 0, 512)

    def length_of(_):
        return int(np.clip(random.lognormal(4.5, 0.7), 1, 1000))

    for step in range(3):
        _, held, running = generate(admission, [request(64 * step + i, 1000) for i in range(64)], length_of)
        assert step or running[0] == 7  # all that would fit at their limit
    assert running[0] > 30 and held.max() > 4000 and held.max() <= 8000
    admission.forget_lengths()
    assert generate(admission, [request(1000 + i, 1000) for i in range(8)], length_of)[2][0] == 7


def test_a_response_larger_than_the_estimate_allows_still_runs_alone():
    assert generate(Admission(100, 64, 8), [request(0, 80)], lambda _: 80)[2].tolist() == 320 * [1]


def test_it_has_room_only_when_nothing_waits_and_one_more_would_fit():
    admission = Admission(900, 0, 512)
    for key in range(3):
        admission.add(request(key, 100))
    running = [Progress(one, 0) for one, _ in admission.admit([])]
    assert len(running) == 8 and list(admission.unbegun) == [2] and not admission.has_room
    admission.drop({2})
    assert admission.admit(running) == [] and not admission.has_room
    assert admission.admit(running[:7]) == [] and admission.has_room
