"""Puts the pretend device behind `torch.cuda` and `torch.distributed`."""

import threading
import time
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.multiprocessing.reductions
import torch.utils.checkpoint

from tests.pretend_cuda import modes, peers
from tests.pretend_cuda.memory import CAPACITY, on_device
from tests.pretend_cuda.patching import around

CARD = SimpleNamespace(
    name="Pretend H100", major=9, minor=0, total_memory=CAPACITY, multi_processor_count=132, uuid="pretend"
)


class Stream(nullcontext):
    """All work is done by the time its call returns, so nothing has to wait."""

    def __init__(self, *_, **__):
        super().__init__()

    def synchronize(self, *_):
        pass

    wait_stream = wait_event = synchronize


class Event(Stream):
    def record(self, *_):
        self._time = time.perf_counter()

    def elapsed_time(self, end):
        return 1000 * (end._time - self._time)

    def query(self):
        return True

    wait = Stream.synchronize


def install(_):
    _answer_for_the_runtime()
    _connect_peers()
    _follow_other_threads()
    modes.enter()


def _answer_for_the_runtime():
    answers = {
        "is_available": lambda: bool(peers.visible_gpus()),
        "device_count": lambda: len(peers.visible_gpus()),
        "current_device": lambda: 0,
        "get_device_properties": lambda: CARD,
        "get_device_name": lambda: CARD.name,
        "get_device_capability": lambda: (CARD.major, CARD.minor),
        "get_arch_list": lambda: ["sm_80", "sm_90"],
        "is_bf16_supported": lambda: True,
        "is_current_stream_capturing": lambda: False,
        "mem_get_info": lambda: (CAPACITY - on_device.bytes.live, CAPACITY),
        "memory_stats": dict,
        "reset_peak_memory_stats": on_device.reset_peak,
        **dict.fromkeys(("memory_allocated", "memory_reserved"), lambda: on_device.bytes.live),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), lambda: on_device.bytes.peak),
        **dict.fromkeys(("set_device", "synchronize", "empty_cache"), lambda: None),
        **dict.fromkeys(("current_stream", "default_stream", "stream", "device_of"), Stream),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, partial(lambda answer, *_, **__: answer(), answer))
    torch.cuda.Stream, torch.cuda.Event = Stream, Event
    torch.Tensor.record_stream = _record_stream
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *_: None


def _record_stream(tensor, stream):
    if not on_device.holds(tensor):
        raise NotImplementedError("Could not run 'aten::record_stream' with arguments from the 'CPU' backend")


def _connect_peers():
    dist.ProcessGroupNCCL = peers.ProcessGroupNCCL
    torch.cuda.nccl.version = lambda: (2, 29, 7)  # torch logs it when a collective fails

    @around(dist, "init_process_group")
    def join(init, backend, **options):
        if backend == "nccl":
            peers.refuse_shared_gpus(options["store"], options["rank"], options["world_size"])
        modes.AsKernelsSeeIt.nccl = backend == "nccl"
        dist.get_backend = lambda group=None: backend  # told of gloo, DeepSpeed would stage through the host
        return init("gloo", **options)

    @around(torch.multiprocessing.reductions, "reduce_tensor")
    def share(reduce_tensor, tensor):
        return (peers.export_handle if on_device.holds(tensor) else reduce_tensor)(tensor)


def _follow_other_threads():
    @around(threading.Thread, "_bootstrap_inner")
    def start(run, thread):
        modes.enter()
        run(thread)

    @around(torch.autograd, "_engine_run_backward")
    def backward(run, *args, **kwargs):
        """`backward` is itself a call within the mode, so hooks and custom functions would see the CPU."""
        with modes.AsPythonSeesIt():
            return run(*args, **kwargs)

    # A checkpoint compares its recomputed tensors' devices, of which it sees one inside the mode.
    torch.utils.checkpoint._allowed_determinism_checks_to_fns["default"] = lambda tensor: {
        "shape": tensor.shape,
        "dtype": tensor.dtype,
        "device": on_device.holds(tensor),
    }
