"""What passes between processes: NCCL, carried by gloo, and CUDA IPC, carried by shared memory."""

import os
import socket
import types
import weakref

import torch
import torch.distributed as dist

from tests.pretend_cuda.memory import on_device, on_the_host


def visible_gpus():
    every = ",".join(map(str, range(int(os.environ["PRETEND_GPUS"]))))
    return [gpu for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", every).split(",") if gpu]


def refuse_shared_gpus(store, rank, size):
    store.set(f"gpu-of-{rank}", f"{socket.gethostname()}:{visible_gpus()[0]}")
    if len({store.get(f"gpu-of-{peer}") for peer in range(size)}) < size:
        raise dist.DistBackendError("NCCL error: invalid usage\nLast error:\nDuplicate GPU detected")


class ProcessGroupNCCL:
    Options = types.SimpleNamespace

    def __init__(self, store, rank, size, options):
        refuse_shared_gpus(store, rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, options._timeout)

    def broadcast(self, tensor, root):
        if not (on_device.holds(tensor) and tensor.is_contiguous()):
            raise ValueError("Tensors must be CUDA and dense")
        with on_the_host():
            return self._gloo.broadcast(tensor, root)


def export_handle(tensor):
    """As `reduce_tensor`: how another process maps this tensor's memory, which moves to a memfd for that."""
    descriptor = os.memfd_create("pretend-ipc")
    os.ftruncate(descriptor, tensor.nbytes)
    handle = f"/proc/{os.getpid()}/fd/{descriptor}", tensor.numel(), tensor.dtype, visible_gpus()[0]
    with on_the_host():
        shared = open_handle(*handle, storage_device=0)
        tensor.set_(shared.copy_(tensor))
        weakref.finalize(shared.untyped_storage(), os.close, descriptor)
    # The sender's number for the GPU means nothing to the receiver, so it is one that fails there.
    return open_handle, (*handle, len(visible_gpus()) + 7)


def open_handle(path, size, dtype, gpu, storage_device):
    if visible_gpus()[storage_device : storage_device + 1] != [gpu]:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return on_device.add(torch.from_file(path, shared=True, size=size, dtype=dtype))
