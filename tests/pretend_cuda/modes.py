"""The two modes of torch that make a marked tensor behave as one on a GPU."""

import threading
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.pretend_cuda import kernels
from tests.pretend_cuda.memory import CAPACITY, on_device, pinned

CUDA = torch.device("cuda", 0)
_ATTRIBUTES = {"device": CUDA, "is_cuda": True, "is_cpu": False}
_COPIES = {"copy_", "_foreach_copy_", "set_"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class Call(NamedTuple):
    """What the Python call under way says of where new tensors belong."""

    asks_for_device: bool | None = None  # None if it names no device
    has_device_input: bool = False


class _Thread(threading.local):
    call = Call()


thread = _Thread()


class AsPythonSeesIt(TorchFunctionMode):
    """Above autograd. It answers `.device`, and turns a request for `cuda` into one for a marked storage."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            attribute = getattr(function.__self__, "__name__", "")
            if attribute in _ATTRIBUTES and on_device.holds(args[0]):
                return _ATTRIBUTES[attribute]
            return function(*args)
        if name in _METHODS and isinstance(args[0], Tensor):
            return _METHODS[name](function, *args, **kwargs)
        if name == "rms_norm" and on_device.holds(args[0]):
            return kernels.fused_rms_norm(*args, **kwargs)
        if name == "_varlen_attn":
            return kernels.varlen_attention(*args)
        if name != "_parse_to" and (kwargs.get("device") is not None or kwargs.get("pin_memory")):
            return _create(function, args, kwargs)
        return _run(function, args, kwargs, None)


class AsKernelsSeeIt(TorchDispatchMode):
    """Below autograd, so backward passes too. It refuses mixed devices, and marks each result."""

    nccl = False  # the default process group is NCCL's

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled, and the wrapper that this would add is slow

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            inputs = list(tensors_in([args, kwargs]))
            runs_on_device = any(map(on_device.holds, inputs))
            _check_devices(operator, args, inputs, runs_on_device)
            result = (kernels.on_cuda(operator) if runs_on_device else operator)(*args, **kwargs)
            adopts = operator is torch.ops.aten.lift_fresh.default  # what `torch.tensor` has filled
            if (belongs_on_device := thread.call.asks_for_device) is None:
                belongs_on_device = runs_on_device if inputs and not adopts else thread.call.has_device_input
            for tensor in tensors_in(result) if belongs_on_device else ():
                if adopts or on_device.holds(tensor) or not any(tensor is given for given in inputs):
                    on_device.add(tensor)
        if belongs_on_device and on_device.bytes.live > CAPACITY:
            raise torch.OutOfMemoryError(f"CUDA out of memory in {operator}")
        return result


def enter():
    """A mode holds for one thread."""
    if not torch._C._len_torch_dispatch_stack():
        AsPythonSeesIt().__enter__()
        AsKernelsSeeIt().__enter__()


def tensors_in(value):
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def _check_devices(operator, args, inputs, runs_on_device):
    name = operator.overloadpacket.__name__
    if operator.namespace == "c10d":
        if AsKernelsSeeIt.nccl and name != "barrier" and not all(map(on_device.holds, inputs)):
            raise RuntimeError(f"{operator}: No backend type associated with device type cpu")
        return
    if name in _COPIES:
        return
    if name in _INDEXING and on_device.holds(args[0]):  # the indices may be on the host
        inputs = list(tensors_in(args[2:]))
    # So may a tensor of one number.
    on_host = [tensor for tensor in inputs if tensor.ndim and not (tensor.is_meta or on_device.holds(tensor))]
    if runs_on_device and on_host:
        raise RuntimeError(
            f"{operator}: Expected all tensors to be on the same device, but found cuda:0 and cpu"
        )


@contextmanager
def _during(call):
    outer, thread.call = thread.call, call
    try:
        yield
    finally:
        thread.call = outer


def _run(function, args, kwargs, asks_for_device):
    with _during(Call(asks_for_device, any(map(on_device.holds, tensors_in([args, kwargs]))))):
        result = function(*args, **kwargs)
    return on_device.add(result) if asks_for_device and isinstance(result, Tensor) else result


def _is_cuda(device):
    return isinstance(device, int) or str(device).startswith("cuda")


def _create(function, args, kwargs):
    """A factory, such as `torch.zeros(3, device="cuda")`."""
    if str(kwargs.get("device")) == "meta":
        return function(*args, **kwargs)
    pins, to_device = kwargs.pop("pin_memory", False), _is_cuda(kwargs.get("device"))
    if to_device and kwargs.get("generator") is not None:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    kwargs["device"] = "cpu"
    if function is torch.as_tensor:  # which shares memory where it can
        return _move(function(*args, **kwargs), to_device)
    result = _run(function, args, kwargs, to_device)
    return pinned.add(result) if pins else result


class _Crossing(torch.autograd.Function):
    """A copy to the other device, whose gradient comes back."""

    @staticmethod
    def forward(ctx, tensor):
        return _run(Tensor.clone, (tensor,), {}, not on_device.holds(tensor))

    @staticmethod
    def backward(ctx, gradient):
        # The rest of the backward pass is on the other device, and so are the zeros that autograd makes.
        thread.call = Call(has_device_input=not on_device.holds(gradient))
        with torch._C.DisableTorchFunction():
            return _Crossing.forward(ctx, gradient)


def _move(tensor, to_device, dtype=None, copy=False):
    options = {"dtype": dtype or tensor.dtype, "copy": copy}
    if to_device == on_device.holds(tensor):
        return _run(Tensor.to, (tensor,), options, to_device)
    if tensor.requires_grad and torch.is_grad_enabled():
        return _move(_Crossing.apply(tensor), to_device, dtype)
    return _run(Tensor.to, (tensor,), options | {"copy": True}, to_device)


def _to(method, tensor, *args, copy=False, **kwargs):
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    if str(device) == "meta":
        return method(tensor, *args, copy=copy, **kwargs)
    if args and isinstance(args[0], Tensor):
        return _move(tensor, on_device.holds(args[0]), dtype, copy)
    to_device = on_device.holds(tensor) if device is None else _is_cuda(device)
    moved = _move(tensor, to_device, dtype, copy)
    return pinned.add(moved) if non_blocking and on_device.holds(tensor) and not to_device else moved


def _host_only(method, tensor, *args, **kwargs):
    if on_device.holds(tensor) and not kwargs.get("force"):
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first")
    return method(tensor, *args, **kwargs)


def _pin_memory(_, tensor):
    if on_device.holds(tensor):
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    return tensor if pinned.holds(tensor) else pinned.add(tensor.clone())


_METHODS = {
    "to": _to,
    "cuda": lambda _, tensor, *args, **kwargs: _move(tensor, True),
    "cpu": lambda _, tensor, *args, **kwargs: _move(tensor, False),
    "numpy": _host_only,
    "__array__": _host_only,
    "pin_memory": _pin_memory,
    "is_pinned": lambda _, tensor: pinned.holds(tensor),
}
