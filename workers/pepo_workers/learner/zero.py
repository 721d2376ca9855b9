"""DeepSpeed, and the only module that touches its private names."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed import utils
from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum
from deepspeed.utils import groups
from torch import Tensor, nn

from pepo_rl.config.schema import LearnerConfig
from pepo_rl.model.dtypes import DTYPES
from pepo_workers.specs import REDUCE_BUCKET, state_leaves_device
from pepo_workers.sync.rendezvous import join_learners


def join_ranks(store: str, rank: int, ranks: int, device: torch.device) -> None:
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or a CPU compiles it at start-up
    backend = "nccl" if device.type == "cuda" else "gloo"
    if not dist.is_initialized():  # inline, vLLM's group of one may be there already
        join_learners(store, rank, ranks, device)
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, dist_init_required=False)


class Zero:
    """Accumulates the gradient of summed losses, and divides by N only when it updates."""

    def __init__(self, module: nn.Module, config: LearnerConfig, dtype: str, device: torch.device) -> None:
        """`module` is in main memory."""
        self._config, settings = config, _settings(config, dtype, device)
        if config.zero_stage == 3:  # it shards each parameter as it reaches the device
            deepspeed.zero.Init(module=module, config_dict_or_path=settings, dtype=DTYPES[dtype])
        else:
            module.to(device)
        # One group, as DeepSpeed cannot read the optimizer state of several at stages 1 and 2.
        self._adamw = torch.optim.AdamW(
            [parameter for parameter in module.parameters() if parameter.requires_grad],
            betas=(config.betas[0], config.betas[1]),
            eps=config.eps,
            weight_decay=config.weight_decay,
            fused=True,
        )
        self._adamw.register_step_pre_hook(self._scale_gradients)
        self._scale = 1.0
        self.engine, *_ = deepspeed.initialize(
            model=module,
            optimizer=self._adamw,
            config=settings,
            dist_init_required=False,
        )

    def step(self, denominator: float, lr: float) -> float | None:
        """Returns the gradient's norm before clipping; None where it was not finite, and nothing changed."""
        self._scale = dist.get_world_size() / denominator  # DeepSpeed has averaged over ranks
        self.engine.optimizer.clip_grad = self._config.max_grad_norm / self._scale
        for group in self._adamw.param_groups:
            group["lr"] = lr
        self.engine.step()
        return (
            float(self.engine.get_global_grad_norm()) * self._scale
            if self.engine.was_step_applied()
            else None
        )

    def _scale_gradients(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for parameter in optimizer.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.grad.mul_(self._scale)

    @contextmanager
    def gathered(self, parameters: Sequence[nn.Parameter]) -> Iterator[bool]:
        """Makes the parameters whole on every rank. Yields whether they are freed again at the end."""
        sharded = self._config.zero_stage == 3
        with deepspeed.zero.GatheredParameters(list(parameters), enabled=sharded):
            yield sharded

    def offload_state(self) -> None:
        """Leaves only the working weights on the device."""
        if state_leaves_device(self._config):
            self.engine.offload_states(
                include=[OffloadStateTypeEnum.optim_states, OffloadStateTypeEnum.hp_params]
            )

    def reload_state(self) -> None:
        if state_leaves_device(self._config):
            self.engine.reload_states()

    def read(self, parameter: nn.Parameter, moment: str | None = None) -> Tensor:
        """A copy of the whole fp32 master weight, or of one of its moments. Every rank must call it."""
        if moment is None:
            return utils.safe_get_full_fp32_param(parameter)
        return utils.safe_get_full_optimizer_state(parameter, moment)

    def write(self, parameter: nn.Parameter, value: Tensor, moment: str | None = None) -> None:
        if self._config.zero_stage == 3:
            self._write_shard(parameter, value, moment)
        elif moment is None:
            utils.safe_set_full_fp32_param(parameter, value)
        else:
            utils.safe_set_full_optimizer_state(parameter, value, moment)

    def _write_shard(self, parameter: nn.Parameter, value: Tensor, moment: str | None) -> None:
        """DeepSpeed's setters of whole tensors overrun one that the ranks do not divide evenly."""
        size = -(-value.numel() // dist.get_world_size())
        shard = value.flatten()[dist.get_rank() * size :][:size]
        shard = nn.functional.pad(shard, (0, size - len(shard)))
        if moment is None:
            utils.safe_set_local_fp32_param(parameter, shard)
        else:
            utils.safe_set_local_optimizer_state(parameter, shard, moment)

    def close(self) -> None:
        """Lets this process start another run."""
        if dist.is_initialized():  # vLLM's shutdown may have ended the group already
            self.engine.destroy()
            dist.destroy_process_group()
        deepspeed.comm.comm.cdb = groups._WORLD_GROUP = None

    def set_update_count(self, count: int) -> None:
        for state in self._adamw.state.values():
            state["step"].fill_(count)


def _settings(config: LearnerConfig, dtype: str, device: torch.device) -> dict[str, Any]:
    zero: dict[str, Any] = {
        "stage": config.zero_stage,
        "overlap_comm": False,
        "reduce_bucket_size": REDUCE_BUCKET,
        "allgather_bucket_size": REDUCE_BUCKET,
    }
    if config.offload_optimizer:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": device.type == "cuda"}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "managed_gradient_accumulation": False,  # any number of backward passes, then a step
        "gradient_clipping": config.max_grad_norm,
        "bf16": {"enabled": dtype == "bf16", "check_grad_overflow": True},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW runs on a CPU too, and needs no compiler
        "zero_optimization": zero,
    }
