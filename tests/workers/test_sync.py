from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from pepo_rl.errors import RunError
from pepo_rl.model.dtypes import DTYPES
from pepo_workers.specs import Link
from pepo_workers.sync.buckets import plan_buckets
from pepo_workers.sync.channel import Channel, verify


class LazyGroup:
    """Stands in for NCCL, which only a GPU has: it too meets its peers at the first collective."""

    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        self.arguments, self.group = (store, rank, size, options._timeout), None

    def broadcast(self, tensor, root):
        self.group = self.group or dist.ProcessGroupGloo(*self.arguments)
        return self.group.broadcast(tensor, root)


@pytest.mark.parametrize("backend", ["gloo", "memory", "nccl"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("limit", [1, 100, 10_000])
def test_tensors_arrive_whole_and_a_changed_bit_is_named(tmp_path, monkeypatch, dtype, limit, backend):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(dist, "ProcessGroupNCCL", LazyGroup, raising=False)
    weights = {
        f"w{i}": torch.randn(i + 1, 3, generator=torch.manual_seed(i)).to(DTYPES[dtype]) for i in range(9)
    }
    buckets = plan_buckets(((name, tuple(w.shape)) for name, w in weights.items()), dtype, limit)
    assert all(
        len(bucket) == 1 or sum(weights[name].nbytes for name, _ in bucket) <= limit for bucket in buckets
    )
    link = Link(str(tmp_path / "store"), 2, backend, dtype, buckets)
    with ThreadPoolExecutor(2) as threads:
        sender, receiver = threads.map(lambda rank: Channel(link, rank, torch.device("cpu")), (0, 1))
        assert (
            backend != "nccl" or sender._transport._group.group
        )  # while the settings of `connect` still hold
        for _ in range(2):
            weights = {name: weight + 1 for name, weight in weights.items()}
            received = threads.submit(lambda: {name: tensor.clone() for name, tensor in receiver.receive()})
            kept = sender.send(([weights[name] for name, _ in bucket] for bucket in buckets), keep=True)
            torch.testing.assert_close(received.result(), weights, rtol=0, atol=0)
            sent, arrived = sender.checksums(), receiver.checksums()
    whole = torch.cat([weight.flatten() for weight in weights.values()])
    weights["w0"].zero_()  # as the next update would
    assert torch.equal(torch.cat(kept), whole)
    verify(link, sent, [[arrived]])
    arrived[4] ^= 1
    with pytest.raises(RunError, match="engine 1 a corrupt w4"):
        verify(link, sent, [[sent], [sent, arrived]])
