"""Every setting, with its meaning. Defaults are the paper's; `configs/` holds what a recipe changes."""

from dataclasses import dataclass, field
from typing import Any

from pepo_rl.data.settings import DataConfig
from pepo_rl.rewards.settings import RewardConfig

EDITION = 2  # runs/migrations.py says what each one changed
NOT_KEYS = ("edition", "references")  # of Config's fields


@dataclass
class ModelConfig:
    path: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A hub id or a folder."""
    dtype: str = "auto"
    """auto, bf16 or fp32; auto is bf16 on a GPU and fp32 on a CPU."""
    thinking: bool | None = None
    """The chat template's reasoning switch; null leaves the template's default."""


@dataclass
class AdvantageConfig:
    name: str = "group"
    """group, dr_grpo, rloo or tracker. Choose it with `advantage=`."""
    first_pass: int = 8
    """Tracker: rollouts of the initial policy per prompt that start the counts."""
    forgetting: float | None = None
    """Tracker: a constant ρ; null adapts it to the policy's drift, at one more forward pass."""
    cache_dir: str | None = None
    """Tracker: where first passes are kept; null is pepo/ in the user's cache folder."""


@dataclass
class CreditConfig:
    name: str = "proximal"
    """uniform, proximal, entropy_bonus, top_fraction, clip_cov or custom. Choose it with `credit=`."""
    window: int = 101
    """W, the odd number of tokens that a token's entropy is compared with."""
    tau: float = 1.0
    """τ, which divides the entropies."""
    all_rollouts: bool = False
    """Proximal: weight failures too."""
    success_threshold: float | None = None
    """A success scores above this. With null it scores 1 of 0 or 1, or else above its group's mean."""
    bonus_scale: float = 0.4
    """Entropy bonus: its factor on H."""
    fraction: float = 0.2
    """Top fraction: the share of the step's tokens to keep."""
    score: str = "entropy"
    """Top fraction: rank tokens by entropy or proximal."""
    rescale: bool = False
    """Top fraction: multiply by tokens / kept tokens."""
    function: str | None = None
    """Custom: file.py:name or module:name of rule(rollout, advantage), which returns a value per token."""
    args: dict[str, Any] = field(default_factory=dict)
    """Custom: keyword arguments for the function."""


@dataclass
class LossConfig:
    objective: str = "ppo"
    """ppo, gspo, cispo, sapo, dppo, archer or custom."""
    function: str | None = None
    """Custom: file.py:name or module:name of a function that returns the loss of each token."""
    args: dict[str, Any] = field(default_factory=dict)
    """Custom: keyword arguments for the function."""
    clip_low: float | None = None
    """The ratio's lower bound is 1 minus this; null is 0.2, or 3e-4 for gspo."""
    clip_high: float | None = None
    """The ratio's upper bound is 1 plus this; null is 0.28, or 4e-4 for gspo."""
    dual_clip: float | None = None
    """A cap on the ratio of tokens with a negative advantage."""
    denominator: str = "tokens"
    """tokens, responses (a mean of means; sapo's default) or max_length (responses × max_new_tokens)."""
    anchor: str = "engine"
    """Whose logprobs the ratio starts from: engine or learner."""
    importance_cap: float | None = None
    """With the learner's anchor, weight tokens by min(exp(anchor − engine's), this); usually 2."""
    kl: float = 0.0
    """Weight of the k3 estimate of KL to the initial policy."""
    entropy_bonus: float = 0.0
    """Weight of a bonus for the policy's entropy at the sampling temperature."""
    drop_truncated: bool = False
    """Leave truncated responses out of the loss and its denominator."""
    length_buffer: int = 0
    """DAPO's penalty, which falls from 0 to −1 over this many last tokens; 0 is off."""

    @property
    def reaches_every_token(self) -> bool:
        """Whether a token may have a gradient where Â = 0."""
        return bool(self.kl or self.entropy_bonus) or self.objective in ("archer", "custom")


@dataclass
class RolloutConfig:
    engine: str = "auto"
    """auto, vllm or transformers; auto is vLLM where it is installed."""
    workers: int | None = None
    """Engines; null follows the GPUs found."""
    tensor_parallel: int = 1
    """Devices per vLLM engine, within one node."""
    prompts_per_step: int = 64
    """Prompts in a step."""
    group_size: int = 8
    """Responses per prompt."""
    max_new_tokens: int = 4096
    """The longest response. With several turns it bounds the whole episode, the tools' answers too."""
    stop: list[str] = field(default_factory=list)
    """A response ends with the token that completes one of these, keeps it, and counts as finished."""
    tools: list[str] = field(default_factory=list)
    """Functions that the model may call: file.py:name, module:name, file.py:Env.method, or python."""
    environment: str | None = None
    """file.py:Name or module:Name of a class that answers each turn of the model."""
    max_turns: int = 8
    """With tools or an environment: turns of the model in an episode."""
    tool_timeout: float = 30.0
    """Seconds for one call of a tool or of the environment."""
    temperature: float = 0.6
    """The sampling temperature."""
    top_p: float = 0.6
    """Nucleus sampling; 1 is off."""
    top_k: int = 0
    """Sample from this many tokens; 0 is off."""
    entropy_temperature: float = 1.0
    """The temperature of the distribution whose entropy is reported."""
    refill_rounds: int = 0
    """DAPO's dynamic sampling: rounds that replace groups of equal scores; 0 is off."""
    max_sequences: int = 512
    """Responses that one engine generates at a time. Memory only."""
    gpu_memory: float | None = None
    """An engine's share of its GPU; null is 0.85, or less where a learner's weights need the room."""
    cpu_cache_gib: float = 2.0
    """An engine's KV cache on a CPU."""
    draft_tokens: int = 0
    """vLLM: at most this many guessed tokens a pass, as the batch drains; 0 is off. It changes no result."""
    vllm_args: dict[str, Any] = field(default_factory=dict)
    """Further arguments for vLLM, as in `rollout.vllm_args.kv_cache_dtype=fp8`."""


@dataclass
class LearnerConfig:
    workers: int | None = None
    """Learners; null follows the GPUs found."""
    zero_stage: int = 2
    """DeepSpeed's ZeRO stage: 1, 2 or 3."""
    lr: float = 1e-6
    """AdamW's rate after warm-up."""
    warmup_updates: int = 20
    """Applied updates over which the rate rises linearly."""
    schedule: str = "constant"
    """constant, linear or cosine: after warm-up the rate stays, or falls towards 0 at run.steps."""
    updates_per_step: int = 8
    """Optimizer updates that share a step's groups."""
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    """AdamW's betas."""
    eps: float = 1e-8
    """AdamW's epsilon."""
    weight_decay: float = 0.0
    """AdamW's weight decay."""
    max_grad_norm: float = 1.0
    """The gradient is clipped to this norm."""
    lora_rank: int = 0
    """Train LoRA adapters of this rank; 0 trains every weight."""
    lora_alpha: float | None = None
    """LoRA's scale is this over the rank; null is the rank."""
    max_tokens_per_micro_batch: int = 16384
    """Memory only; it never changes the result."""
    activation_checkpointing: bool = False
    """Recompute layers in the backward pass, to save memory."""
    offload_optimizer: bool = False
    """Keep master weights and AdamW's state in main memory."""
    checkpointed_layers: int | None = None
    """How many layers `activation_checkpointing` recomputes; null is as few as a GPU has room for."""

    def recomputed_layers(self, layers: int) -> int:
        asked = layers if self.checkpointed_layers is None else self.checkpointed_layers
        return min(asked, layers) * self.activation_checkpointing


@dataclass
class EvalConfig:
    every: int = 50
    """Steps between evaluations; 0 leaves only those before and after training."""
    samples: int | None = None
    """Responses per problem; null is 16 for AIME and AMC, and 1 for other sets and for greedy decoding."""
    temperature: float | None = None
    """0 is greedy; null is the training sampler's, or 0.2 for LiveCodeBench."""
    top_p: float | None = None
    """null is the training sampler's, or 0.95 for LiveCodeBench."""


@dataclass
class RunConfig:
    dir: str | None = None
    """The run folder; null names one under runs/ after the settings."""
    name: str | None = None
    """A label for tables, figures and W&B."""
    steps: int = 500
    """Steps to train for."""
    stream: bool = True
    """Train on finished groups while the engines generate the rest."""
    max_staleness: int = 0
    """Policy versions that the engines may run ahead by."""
    deterministic: bool = False
    """Repeat bit for bit on the same hardware and worker counts, at the cost of streaming."""
    allow_changes: bool = False
    """Resume even though settings or inputs that alter the result have changed."""
    check_memory: bool = True
    """Make room where estimated memory is over 90% of a device, and refuse a run that still does not fit."""
    max_logprob_mismatch: float | None = None
    """Stop when engine and learner differ by more, in nats per token; null is 0.005, or 0.1 in bf16."""
    save_rollouts_every: int = 1
    """Steps between saved rollouts; 0 saves none."""
    trace: bool = False
    """Write trace.json, which Perfetto opens."""


@dataclass
class CheckpointConfig:
    every: int = 0
    """Steps between checkpoints; 0 goes by minutes alone."""
    minutes: float = 30.0
    """Minutes between checkpoints; 0 goes by steps alone."""
    keep: int = 2
    """How many of the newest to keep."""
    best: bool = False
    """Also keep the one with the best evaluation."""
    final: bool = True
    """Save one after the last step, so that the run can be given more steps."""
    drop_optimizer: bool = False
    """Remove the optimizer's state once the run has finished. Its checkpoints then only export."""


@dataclass
class ClusterConfig:
    mode: str = "ray"
    """ray, or inline for one process with no Ray."""
    address: str | None = None
    """A Ray cluster to join, as host:port or auto; null starts a private one on this machine."""
    max_restarts: int = 3
    """How often a job may replace engines, and how often it may restart the learners."""
    timeout_minutes: float = 60.0
    """A worker that takes longer over one call counts as dead."""
    share_devices: bool | None = None
    """The pools take turns on the same devices; null does so on-policy, where that fits and is faster."""


@dataclass
class LogConfig:
    tensorboard: bool = False
    """Write TensorBoard events in the run folder."""
    wandb: str | None = None
    """The Weights & Biases project to log to."""


@dataclass
class Config:
    recipe: str = "quickstart"
    """A named set of settings. It is general where model.path, data.train or data.eval is set."""
    method: str = "pepo"
    """A named pair of advantage and credit."""
    seed: int = 0
    """The one seed."""
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    advantage: AdvantageConfig = field(default_factory=AdvantageConfig)
    credit: CreditConfig = field(default_factory=CreditConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    learner: LearnerConfig = field(default_factory=LearnerConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    run: RunConfig = field(default_factory=RunConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    log: LogConfig = field(default_factory=LogConfig)
    edition: int = EDITION
    """The behaviour that the run was begun with, and keeps."""
    references: dict[str, Any] = field(default_factory=dict)
    """By key, the values that refer to an environment variable or a secret, as they were written."""
