"""Which storages are on the device or pinned, and how many bytes they hold."""

import weakref
from contextlib import contextmanager
from functools import partial

import torch
from torch.utils._python_dispatch import _disable_current_modes

CAPACITY = 8 * 2**30


class Count:
    def __init__(self):
        self.live = self.peak = 0

    def change(self, sizes, size):
        """`sizes` holds what the storage is counted at so far."""
        self.live += size - sizes.pop()
        self.peak = max(self.peak, self.live)
        sizes.append(size)


class Pool:
    """Its mark is an attribute of a storage, so views share it, and it ends with the last of them."""

    def __init__(self, name):
        self._name, self.bytes = name, Count()

    def holds(self, tensor):
        with torch._C.DisableTorchFunction():
            return tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), self._name)

    def add(self, tensor):
        with torch._C.DisableTorchFunction():
            if tensor.layout != torch.strided or tensor.is_meta:
                return tensor
            storage = tensor.untyped_storage()
        if not hasattr(storage, self._name):
            setattr(storage, self._name, count_as := partial(self.bytes.change, [0]))
            weakref.finalize(storage, count_as, 0).atexit = False
        getattr(storage, self._name)(storage.nbytes())  # each time, as `out=` may have resized it
        return tensor

    def reset_peak(self):
        self.bytes.peak = self.bytes.live

    def count_afresh(self):
        """Leaves out the storages that exist already."""
        self.bytes = Count()


on_device, pinned = Pool("on_device"), Pool("pinned")


@contextmanager
def on_the_host():
    """Plain torch, which neither checks nor counts: for the inside of a kernel."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield
