"""What is found before the first step: a group that never connects, a slow link, a missing compiler."""

import os
import shutil
import sysconfig
import threading
import time
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from pepo_launch.settings.compose import load_config
from pepo_rl.config.schema import Config, LearnerConfig
from pepo_rl.errors import RunError, UserError
from pepo_workers import allocator
from pepo_workers.cluster import compiler, interconnect, pools, weight_sync
from pepo_workers.cluster.environment import redirect_output
from pepo_workers.cluster.workers import Role, Worker, WorkerLost
from pepo_workers.planning.placement import Placement
from pepo_workers.specs import Link
from pepo_workers.sync import rendezvous

ON_GPUS = Placement("cuda", 1, 1, False, 1, 1, 2)
QWEN3_1_7B = ((("weight", (1_720_000_000,)),),)


def in_a_fork(role, work):
    """Its process id. It logs as a worker on Ray does."""
    if pid := os.fork():
        return pid
    try:
        redirect_output(role.log_file)
        os.write(1, f"{role}: process {os.getpid()} on here\n".encode())
        work()
        os._exit(0)
    finally:
        os._exit(9)


@pytest.mark.parametrize("hangs", [True, False])
def test_learners_give_up_on_a_collective_that_hangs_but_wait_for_a_late_rank(tmp_path, monkeypatch, hangs):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(rendezvous, "CONNECT_SECONDS", 1 if hangs else 4)
    roles = [Role("learner", rank, tmp_path) for rank in range(2)]
    roles[0].log_file.write_text("learner 0: process 1 on here\npepo gave up: in an earlier attempt\n")

    def join(rank):
        torch.set_num_threads(1)
        if hangs:
            torch.distributed.all_reduce = lambda _: threading.Event().wait(60)
        else:
            time.sleep(5 * rank)
        rendezvous.join_learners(str(tmp_path / "store"), rank, 2, torch.device("cpu"))

    pids = [in_a_fork(role, lambda role=role: join(role.index)) for role in roles]
    assert [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids] == 2 * [int(hangs)]
    for role in roles:
        assert isinstance(role.killed(), WorkerLost) != hangs  # only a lost worker is tried again
        assert (f"{role} failed: the learners did not connect by gloo" in str(role.killed())) == hangs


def test_a_link_that_never_connects_is_given_up_on(monkeypatch, tmp_path):
    class Silent(Worker):
        role, kill = Role("engine", 0, tmp_path), None

        def send(self, method, *_):
            reply = Future()
            if method != "connect":
                reply.set_result(())
            return reply

    monkeypatch.setattr(weight_sync, "CONNECT_SECONDS", 0.01)
    pool = SimpleNamespace(workers=[Silent()], lock=threading.RLock(), run=lambda _: None)
    cluster, spec = (
        SimpleNamespace(in_process=False, store=str),
        SimpleNamespace(tensor_parallel=1, dtype="bf16"),
    )
    with pytest.raises(RunError, match="did not connect by nccl"):
        weight_sync.WeightSync(cluster, ON_GPUS, spec, pool, pool, False)


@pytest.fixture
def warnings(monkeypatch):
    said = []
    for module in (interconnect, compiler):
        monkeypatch.setattr(module.log, "warning", lambda text, *values: said.append(text % values))
    return said


def test_a_slow_sync_is_named(warnings):
    link = Link("", 2, "nccl", "bf16", ((("weight", (4 * 10**9,)),),))
    interconnect.report_sync(link, 1.0)
    interconnect.report_sync(replace(link, buckets=link.buckets * 10), 8.0)
    interconnect.report_sync(link, 8.0)
    [warning] = warnings
    assert "took 8 s for 8.0 GB" in warning


def test_a_slow_reduction_is_named_where_it_costs_time(warnings):
    interconnect.report_reduction(100e9, QWEN3_1_7B * 100, LearnerConfig())
    interconnect.report_reduction(1e9, QWEN3_1_7B, LearnerConfig(lora_rank=8))
    interconnect.report_reduction(1e9, ((("weight", (1000,)),),), LearnerConfig())
    interconnect.report_reduction(1e9, QWEN3_1_7B, LearnerConfig(zero_stage=2))
    [warning] = warnings
    assert "6.9 GB take about 6.9 s, after every micro-batch" in warning


@pytest.mark.parametrize("shared", [True, False])
def test_the_reduction_is_timed_colocated_and_not(warnings, monkeypatch, tmp_path, shared):
    class Timed(Worker):
        kill = None

        def __init__(self, role):
            self.role = role

        def send(self, method, *_):
            reply = Future()
            if (self.role.kind, method) == ("engine", "start"):
                reply.set_exception(RunError("far enough"))
            else:
                answers = {"reduction_bandwidth": 1e9 * (1 + self.role.index), "layout": QWEN3_1_7B}
                reply.set_result(answers.get(method))
            return reply

    monkeypatch.setattr(
        pools, "_open_cluster", lambda *_: nullcontext(SimpleNamespace(worker=Timed, store=str))
    )
    placement, spec = replace(ON_GPUS, learners=2, shared=shared), SimpleNamespace(path="")
    with pytest.raises(RunError, match="far enough"), pools.open_pools(Config(), placement, spec, tmp_path):
        pass
    [warning] = warnings
    assert "about 6.9 s" in warning


@pytest.mark.parametrize("mode", ["ray", "inline"])
@pytest.mark.parametrize(
    ("variables", "cause"),
    [({"PATH": ""}, "has no C compiler; install gcc"), ({"CC": "gcc-0"}, "CC=gcc-0 names no program")],
)
def test_with_no_compiler_vllm_on_a_gpu_is_refused_before_any_worker(monkeypatch, mode, variables, cause):
    config = load_config(["rollout.engine=vllm", f"cluster.mode={mode}"])
    monkeypatch.delenv("CC", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=cause):
        pools._open_cluster(config, ON_GPUS)
    pools._open_cluster(config, replace(ON_GPUS, device="cpu"))  # which needs none


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_missing_headers_are_named_and_only_slow_the_other_engine(monkeypatch, tmp_path, warnings):
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    compiler.check_compilers("transformers", [None, compiler.missing_for_triton()])
    [warning] = warnings
    assert "Python.h: No such file" in warning and "-dev" in warning
    (tmp_path / "Python.h").touch()
    assert compiler.missing_for_triton() is None


@pytest.mark.parametrize("variable", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
@pytest.mark.parametrize(
    ("own", "usual", "shared"),
    [
        ("", "expandable_segments:True", "expandable_segments:False"),
        ("expandable_segments:False", "expandable_segments:False", "expandable_segments:False"),
        (
            "roundup_power2_divisions:[256:1,>:2]",
            "roundup_power2_divisions:[256:1,>:2],expandable_segments:True",
            "roundup_power2_divisions:[256:1,>:2],expandable_segments:False",
        ),
        (
            "expandable_segments:True,max_split_size_mb:512",
            "expandable_segments:True,max_split_size_mb:512",
            "max_split_size_mb:512,expandable_segments:False",
        ),
    ],
)
def test_segments_expand_unless_shared_or_the_user_says_not(
    monkeypatch, request, variable, own, usual, shared
):
    settings = torch._C._accelerator_getAllocatorSettings
    request.addfinalizer(partial(torch._C._accelerator_setAllocatorSettings, settings()))
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    monkeypatch.setenv(variable, own)
    allocator.use_expandable_segments()
    assert settings() == usual
    with allocator.fixed_segments():
        assert settings() == shared
    assert settings() == usual
