"""Mistakes that only a GPU would show. Each must end a run on the pretend device, or it proves nothing."""

import deepspeed
import pytest
import torch
import torch.distributed as dist

from pepo_rl.model import attention, backbone, head
from pepo_workers.engines.transformers.engine import TransformersEngine
from tests.devices import ONLY_PRETEND

pytestmark = ONLY_PRETEND


@pytest.fixture(autouse=True)
def no_process_group_is_left():
    """A learner that fails as it starts is never closed, and its group would hang the next run here."""
    yield
    if dist.is_initialized():
        dist.destroy_process_group()
    deepspeed.comm.comm.cdb = deepspeed.utils.groups._WORLD_GROUP = None


def advantages_left_on_the_host(patch):
    patch("pepo_workers.learner.learner.Learner._tensor", lambda _, values: torch.tensor(values))


def ids_left_on_the_host(patch):
    patch(backbone, "indices", lambda ids, _: torch.tensor(ids, dtype=torch.int64))


def segment_edges_left_on_the_host(patch):
    class Layout(attention.Layout):
        def __init__(self, *args):
            super().__init__(*args)
            self.key_edges = self.key_edges.cpu()

    patch(backbone, "Layout", Layout)


def kernel_given_a_host_pointer(patch):
    passes_for = head._passes_for

    def faulty(hidden):
        stats, gradient = passes_for(hidden)
        return stats, lambda logits, targets, *rest: gradient(logits, targets.cpu(), *rest)

    patch(head, "_passes_for", faulty)


def numpy_of_a_device_tensor(patch):
    patch("pepo_workers.learner.state.Tensor.cpu", lambda tensor: tensor)


def host_tensor_in_a_collective(patch):
    patch("pepo_workers.learner.learner.matrix_peak", lambda *_: dist.all_reduce(torch.ones(3)))


def weights_not_woken(patch):
    def wake(engine):
        engine._slots = engine._allocate()

    patch(TransformersEngine, "wake", wake)


def cache_larger_than_the_card(patch):
    patch("tests.pretend_cuda.modes.CAPACITY", 2**20)


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (advantages_left_on_the_host, "on the same device"),
        (ids_left_on_the_host, "on the same device"),
        (segment_edges_left_on_the_host, "on the 'CPU' backend"),
        (kernel_given_a_host_pointer, "cannot be accessed from Triton"),
        (numpy_of_a_device_tensor, "to numpy"),
        (host_tensor_in_a_collective, "No backend type associated with device type cpu"),
        (weights_not_woken, "on the same device"),
        (cache_larger_than_the_card, "out of memory"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_fault_ends_the_run(train, monkeypatch, capsys, plant, message):
    plant(monkeypatch.setattr)
    train("model.dtype=bf16", "learner.zero_stage=2", "run.steps=2", "cluster.max_restarts=0", status=1)
    assert message in capsys.readouterr().err
