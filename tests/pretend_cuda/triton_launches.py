"""Triton's kernels run in its interpreter. These patches load no torch, as Triton may be imported first."""

from tests.pretend_cuda.patching import around

INTERPRETED_ROWS = 3  # as many as each kernel's check at start-up has. A row takes about 10 ms


def check_pointers(interpreter):
    @around(interpreter.GridExecutor, "__call__")
    def launch(interpret, executor, *args, **kwargs):
        from tests.pretend_cuda.memory import on_the_host

        _refuse_host_tensors(args, kwargs)
        with on_the_host():
            return interpret(executor, *args, **kwargs)

    around(interpreter, "_convert_float")(round_to_nearest)


def round_to_nearest(truncate, data, source, target, rounding):
    """The interpreter truncates to bf16, where a GPU rounds."""
    import torch

    if str(target) != "bf16":
        return truncate(data, source, target, rounding)
    return torch.tensor(data).bfloat16().view(torch.uint16).numpy()


def spare_the_interpreter(kernels):
    """Plain torch takes the launches that have many rows, uncounted, as the kernels need no scratch."""
    from pepo_rl.model import head, token_stats
    from tests.pretend_cuda.memory import on_device, on_the_host
    from tests.pretend_cuda.modes import tensors_in

    for name, plain in (
        ("token_stats", token_stats.plain_token_stats),
        ("logit_gradient_", head.plain_logit_gradient_),
    ):

        @around(kernels, name)
        def launch(kernel, logits, *args, plain=plain):
            if len(logits) <= INTERPRETED_ROWS:
                return kernel(logits, *args)
            _refuse_host_tensors(logits, args)
            with on_the_host():
                result = plain(logits, *args)
            return tuple(map(on_device.add, tensors_in(result))) or None


def _refuse_host_tensors(*values):
    from tests.pretend_cuda.memory import on_device
    from tests.pretend_cuda.modes import tensors_in

    if not all(map(on_device.holds, tensors_in(values))):
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
