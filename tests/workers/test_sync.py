import inspect
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from pepo_rl.errors import RunError
from pepo_rl.model.dtypes import DTYPES
from pepo_workers.specs import Link
from pepo_workers.sync import ipc
from pepo_workers.sync.broadcast import LinkBroken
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


def ends(link, threads):
    links = [link.pair(1) if link.backend == "ipc" else link, link]
    return threads.map(lambda rank: Channel(links[rank], rank, torch.device("cpu")), (0, 1))


@pytest.mark.parametrize("backend", ["gloo", "ipc", "memory", "nccl"])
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
    link = Link(str(tmp_path / "store"), 2, backend, dtype, buckets, keeps=backend in ("gloo", "nccl"))
    with ThreadPoolExecutor(2) as threads:
        sender, receiver = ends(link, threads)
        assert sender.fault is receiver.fault is None
        # Read while the settings of `connect` still hold.
        assert backend != "nccl" or sender._transport._group.group
        for _ in range(2):
            weights = {name: weight + 1 for name, weight in weights.items()}
            received = threads.submit(lambda: dict(receiver.receive()))
            kept = sender.send([weights[name] for name, _ in bucket] for bucket in buckets)
            torch.testing.assert_close(received.result(), weights, rtol=0, atol=0)
            sent, arrived = sender.checksums(), receiver.checksums()
    whole = torch.cat([weight.flatten() for weight in weights.values()])
    weights["w0"].zero_()  # as the next update would
    assert torch.equal(torch.cat(kept), whole) if link.keeps else kept == []
    verify(link, sent, [[arrived]])
    arrived[4] ^= 1
    with pytest.raises(RunError, match="engine 1 a corrupt w4"):
        verify(link, sent, [[sent], [sent, arrived]])


def refuse(tensor):
    raise RuntimeError("CUDA error: operation not supported\nMore")


@pytest.mark.parametrize(
    ("share", "fault"),
    [
        (refuse, "RuntimeError: CUDA error: operation not supported"),
        (lambda tensor: (refuse, (0,)), "RuntimeError: CUDA error: operation not supported"),
        (lambda tensor: reduce_tensor(tensor.clone()), "a test pattern did not arrive"),
    ],
    ids=["sender", "receiver", "copy"],
)
def test_both_ends_learn_why_a_buffer_cannot_be_shared(tmp_path, monkeypatch, share, fault):
    monkeypatch.setattr(ipc, "reduce_tensor", share)
    with ThreadPoolExecutor(2) as threads:
        link = Link(str(tmp_path / "store"), 2, "ipc", "bf16", ((("w", (3,)),),))
        assert [end.fault for end in ends(link, threads)] == [fault, fault]


def test_a_sender_does_not_wait_for_a_receiver_that_is_gone(tmp_path):
    with ThreadPoolExecutor(2) as threads:
        sender, receiver = ends(Link(str(tmp_path / "store"), 2, "ipc", "fp32", ((("w", (3,)),),)), threads)
    receiver._transport._peer.close()
    with pytest.raises(LinkBroken):
        sender.send([[torch.ones(3)]])


def test_torch_still_takes_the_device_of_a_mapped_buffer_by_this_name():
    assert "storage_device" in inspect.signature(rebuild_cuda_tensor).parameters
