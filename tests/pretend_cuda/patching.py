from functools import wraps


def around(owner, name):
    """Replaces a function by the decorated one, which is given the original first."""

    def replace(wrapper):
        original = getattr(owner, name)
        setattr(owner, name, wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))

    return replace


def follow_rays_threads(workers):
    """Ray calls a worker on threads that Python did not start."""

    @around(workers.WorkerHost, "run")
    def run(method, *args):
        import torch  # noqa: F401 (which installs the device)

        from tests.pretend_cuda import modes

        modes.enter()
        return method(*args)
