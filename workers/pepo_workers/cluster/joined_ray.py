"""A Ray cluster that someone else started. The driver runs on one of its nodes."""

import ipaddress
import os
import socket
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from pepo_rl.config.schema import Config
from pepo_rl.errors import UserError
from pepo_rl.system.resources import main_memory
from pepo_workers.cluster.compiler import check_compilers, missing_for_triton
from pepo_workers.cluster.environment import environment
from pepo_workers.cluster.ray_cluster import SEES_EVERY_GPU, RayCluster
from pepo_workers.cluster.ray_session import DRIVER_ENVIRONMENT, connected
from pepo_workers.cluster.workers import T
from pepo_workers.planning.hardware import Hardware, local_card
from pepo_workers.planning.placement import Placement
from pepo_workers.sync.rendezvous import serve_store


def survey(address: str) -> Hardware:
    with _joined(address):
        nodes = _working_nodes()
        gpus, cores = (int(sum(node["Resources"].get(kind, 0) for node in nodes)) for kind in ("GPU", "CPU"))
        memory = min(_on_each_node(main_memory), default=0)
        hardware = Hardware(gpus, max(cores, 1), max(len(nodes), 1), host_memory=memory)
        cards = filter(None, _on_each_node(local_card) if gpus else [])
        return replace(hardware, card=min(cards, key=lambda card: card.memory, default=hardware.card))


@contextmanager
def joined_ray(config: Config, placement: Placement) -> Iterator[RayCluster]:
    assert config.cluster.address
    with _joined(config.cluster.address):
        import ray

        if placement.device == "cuda":
            check_compilers(config.rollout.engine, _on_each_node(missing_for_triton))
        with serve_store(ray.util.get_node_ip_address()) as store:
            nodes = [node["NodeID"] for node in _working_nodes()]
            variables = {"HOME": str(Path.home())}  # the cluster's own may be a scratch folder
            cluster = RayCluster(config, placement, variables, lambda: store + uuid.uuid4().hex, nodes)
            with closing(cluster):
                yield cluster


def _on_each_node(function: Callable[[], T]) -> list[T]:
    """The driver's node may be unlike the workers'. The task asks for no GPU, so it need not wait for one."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    task = ray.remote(num_cpus=0, max_calls=1, runtime_env={"env_vars": SEES_EVERY_GPU})(function)
    places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in _working_nodes()]
    try:
        return ray.get([task.options(scheduling_strategy=place).remote() for place in places])
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None


def _working_nodes() -> list[dict[str, Any]]:
    """Those with GPUs, or failing that with CPUs. A head node often offers neither."""
    import ray

    alive = sorted(
        (node for node in ray.nodes() if node["Alive"]), key=lambda node: node["NodeManagerAddress"]
    )
    offering = ([node for node in alive if node["Resources"].get(kind)] for kind in ("GPU", "CPU"))
    return next(filter(None, offering), [])


@contextmanager
def _joined(address: str) -> Iterator[None]:
    known = os.environ.get("RAY_ADDRESS", address) if address == "auto" else address
    variables = dict(DRIVER_ENVIRONMENT)
    if known != "auto" and _reach(known).is_loopback:  # which Ray would rewrite to the routable address
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    with environment(variables), ExitStack() as stack:
        try:
            stack.enter_context(connected(address=known))
        except Exception as error:  # Ray raises several kinds, its authentication's own among them
            cause = str(error).strip().partition("\n")[0]
            raise UserError(
                f"cluster.address: joining {known} failed ({cause}). Run this on one of the cluster's nodes, "
                "with its RAY_AUTH_MODE and RAY_AUTH_TOKEN"
            ) from error
        yield


def _reach(address: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """Fails quickly if the address does not answer, where Ray would retry for minutes."""
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdecimal() or int(port) > 65535:
        raise UserError(f"cluster.address must be auto, or the host:port of a Ray head, not {address!r}")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), timeout=20) as connection:
            return ipaddress.ip_address(connection.getpeername()[0])
    except (OSError, UnicodeError) as error:
        raise UserError(f"cluster.address: nothing answers at {address} ({error})") from error
