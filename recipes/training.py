"""The sections that say how to train, and on what machines."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from .benchmarks import Benchmarks
from .fields import (
    Auto,
    BelowOne,
    Count,
    CountOrZero,
    Few,
    Multiple,
    NonNegative,
    Positive,
    Section,
    Share,
    Size,
    Texts,
)
from .syntax import LENGTH_KEYS

Precision = Literal["fp32", "bf16", "fp16"]


class OptimizerConfig(Section):
    """How the weights are updated."""

    kind: Literal["muon", "adamw", "adamw8bit"] | Auto = "auto"
    """`muon` updates the blocks' matrices, and AdamW the rest. `auto` is `muon` for a new `gpt` or `seq2seq`."""
    lr: Positive | Auto = "auto"
    """Peak learning rate; under Muon, AdamW's scale with it. `auto` [goes by the model](training.md#optimizers)."""
    weight_decay: NonNegative | Auto = "auto"
    """On matrices (Muon: the blocks' only). `auto` is 0.1; for Muon, 0.01 or [more](training.md#repeated-text)."""
    embedding_decay: NonNegative | Auto = "auto"
    """Under Muon: the decay of the embedding and the head. `auto` is 0 or [more](training.md#repeated-text)."""
    betas: tuple[BelowOne, BelowOne] | Auto = "auto"
    """Adam's two decay rates. `auto` is 0.9 and 0.95, or 0.6 and 0.99 in the pretraining of a `gpt` under Muon."""
    eps: Positive = 1e-8
    """Adam's epsilon."""
    momentum: BelowOne | Auto = "auto"
    """Muon's momentum. `auto` is 0.95, or 0.9 in a run of under 1,000 steps."""
    paged: bool = False
    """For `adamw8bit`: let CUDA move its state to host memory when the GPU is full. On CPU it is there already."""

    @property
    def resolved_betas(self) -> tuple[float, float]:
        assert self.betas != "auto"
        return self.betas

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.paged and self.kind != "adamw8bit":
            raise ValueError("`paged` is for `kind: adamw8bit`")
        return self


class ScheduleConfig(Section):
    """The learning-rate schedule."""

    kind: Literal["wsd", "cosine", "noam"] = "wsd"
    """After a linear warm-up: constant and then linearly down, half a cosine, or the inverse square root."""
    warmup: CountOrZero | Auto = "auto"
    """Steps of warm-up. `auto` is 5% of the run, up to 2,000; a tenth of that under Muon; 400 for `noam`."""
    decay: Share | Auto = "auto"
    """For `wsd`: the closing share of the run over which the rate falls. `auto` is 0.65 under Muon, else 0.4."""
    floor: Share = 0.0
    """The rate falls towards this share of the peak."""


class LengthWarmupConfig(Section):
    """Sequence-length warm-up: with this section, early steps cut the same tokens into shorter rows."""

    start: Count = 128
    """Length of the first step's rows."""
    increment: Count = 64
    """The length grows by this many tokens at a time."""
    steps: Count | None = None
    """Steps with rows shorter than the context. By default those of the schedule's warm-up."""


class GuardConfig(Section):
    """The guard against loss spikes. It becomes active after 20 steps."""

    enabled: bool | Auto = "auto"
    """Skip a step whose loss is an outlier. `auto` is on, except for `translation` from several sources."""
    deviations: Positive = 6.0
    """An outlier lies this many standard deviations above the recent mean, and at least 0.2."""
    patience: Count = 20
    """After this many outliers in a row, roll back; with no rollback left, accept the new level."""
    rollbacks: CountOrZero = 0
    """How often in the run the last healthy checkpoint's weights and optimizer may be restored."""


class TrainConfig(Section):
    """The length of the run and its updates. Give at most one of `steps`, `tokens`, `epochs` and `minutes`."""

    steps: Count | None = None
    """Number of global batches."""
    tokens: Count | None = None
    """Number of tokens, rounded up to whole steps."""
    epochs: Multiple | None = None
    """Multiples of the training tokens (each source's times its `repeat`). The default is 1; for `translation`, 20."""
    minutes: Annotated[Positive, Field(le=10**6)] | None = None
    """Time to train for. The run [measures its speed](budget.md#runs-that-end-on-time), and pins its steps."""
    batch_size: Size = 32
    """Sequences in the global batch. It need not divide by the number of devices."""
    batch_tokens: Annotated[Count, Field(le=2**26)] = 2048
    """For `translation`: the most tokens on either side of a global batch, padding included."""
    label_smoothing: BelowOne = 0.1
    """For `translation`: the share of each target that is spread over the vocabulary."""
    beta: Positive = 0.1
    """For `dpo`: the scale of the rewards. A larger one keeps the model nearer to the one that it starts from."""
    sft_weight: NonNegative = 0.0
    """For `dpo`: add this multiple of the chosen replies' cross-entropy to the loss."""
    clip: Positive | None = 1.0
    """Largest norm of the gradient; `null` for no clipping."""
    max_skipped: Count = 25
    """The run has diverged after this many steps in a row with a non-finite loss or gradient."""
    patience: Count | Auto | None = "auto"
    """[Stop early](training.md#the-best-checkpoint) after so many worse evaluations. `auto` is 3; `null` never."""
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    guard: GuardConfig = GuardConfig()
    length_warmup: LengthWarmupConfig | None = None

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        given = [f"`{key}`" for key in LENGTH_KEYS if getattr(self, key) is not None]
        if len(given) > 1:
            raise ValueError(f"give only one of {' and '.join(given)}")
        return self


class SamplingConfig(Section):
    """How text is generated."""

    max_new_tokens: Count = 64
    """Stop after this many tokens, or at the end token."""
    temperature: NonNegative = 0.8
    """0 always takes the likeliest token."""
    top_k: CountOrZero = 50
    """Sample among this many of the likeliest tokens; 0 for all."""
    top_p: Share = 1.0
    """Choose among the likeliest tokens that together reach this probability."""
    repetition_penalty: Positive = 1.0
    """Above 1, tokens already in the text become less likely."""
    seed: Annotated[CountOrZero, Field(lt=2**63)] = 0
    """The same seed gives the same text."""


class EvalConfig(Section):
    """Validation and samples during training. Both also follow the last step."""

    every: Count | Auto = "auto"
    """Steps between evaluations. `auto` is 200, or [suits the run](training.md#the-best-checkpoint)."""
    beam: Annotated[Count, Field(le=256)] = 4
    """For `translation`: hypotheses kept for each sentence. 1 is greedy."""
    max_tokens: Count = 250_000
    """Most tokens in one evaluation, shared equally among the sources."""
    prompts: Texts = [""]  # noqa: RUF012
    """Prompts to generate a sample from at each evaluation. An empty one starts a new document."""
    sampling: SamplingConfig = SamplingConfig()
    benchmarks: Benchmarks = []  # noqa: RUF012
    """Benchmarks to score: a fixed part of each at every evaluation, and all of it after the last step."""
    benchmark_questions: Count | Auto = "auto"
    """The size of that part. `auto` fits it to the training between two evaluations, from 16 to 1,000 questions."""


class CheckpointConfig(Section):
    """When to save, and what to keep. A stop, a new best validation loss and the last step are saved too."""

    every: Count = 500
    """Steps between checkpoints."""
    every_minutes: Positive = 15.0
    """Save at least this often."""
    keep: Count | Auto = "auto"
    """How many of the latest to keep, besides the best and the milestones. `auto` is 3; of finished adapters, none."""
    keep_every: Count | None = None
    """Milestones: save at each multiple of this step, and never delete those checkpoints."""
    average: Count = 3
    """For `translation`: average the last this many evaluated checkpoints, and export that if it beats the best."""
    background: bool = True
    """Write while training goes on. It takes host memory for one copy of a rank's state."""
    export: Literal["best", "last"] = "best"
    """The weights to export: the [best](training.md#the-best-checkpoint), unless the last are as good; or the last."""

    @property
    def latest_kept(self) -> int:
        """`keep` during training, with `auto` resolved."""
        return 3 if self.keep == "auto" else self.keep


class TrackingConfig(Section):
    """What is recorded."""

    log_every: Count = 10
    """Steps between lines of the metrics log."""
    experiment: str = "lmkiln"
    """The MLflow experiment."""
    profile_step: Count | None = None
    """Write a profiler trace of this step and the next two into the run's `logs`."""


class RefreshConfig(Section):
    """When a [refresh](refresh.md) trains, how, and what it promotes and keeps. Later stages follow the same rules."""

    min_new: CountOrZero | BelowOne | Auto = "auto"
    """The least new text that is worth training: tokens or, below 1, a share of the champion's. `auto` is 7%."""
    screen: bool = True
    """Set aside new files that are noise, have mismatched answers, or made the model forget."""
    replay: BelowOne = 0.67
    """For `lm`: the share of the mixture that is old text."""
    lr_share: Positive | Auto = "auto"
    """For `lm`: the peak learning rate, as a share of the recipe's. `auto` grows with the refresh's length."""
    promote: Literal["significant", "lower"] = "significant"
    """Promote when the validation loss is lower by more than its 95% interval, or when it is lower at all."""
    tolerance: NonNegative = 0.01
    """Decline a model whose loss on the old validation text is higher by more than this share."""
    keep: Count = 3
    """How many of the latest champions keep their checkpoints and their data. All keep their exports."""


class SlurmConfig(Section):
    """With this section, training runs as a Slurm job, on `compute.nodes` nodes."""

    partition: str | None = None
    """As for `sbatch --partition`."""
    gpus: str | None = None
    """GPUs on each node: a number, or `type:number`."""
    cpus: Count | None = None
    """CPUs on each node."""
    memory: str | None = None
    """Memory on each node, such as `200G`."""
    time: str | None = None
    """The job's limit, such as `24:00:00`. Before it, the job saves and is requeued."""
    warning_seconds: Count = 120
    """How many seconds before the time limit the job saves."""
    options: Texts = []  # noqa: RUF012
    """Further arguments of sbatch, each as `--name=value`."""

    @field_validator("gpus", "memory", "time", mode="before")
    @classmethod
    def _as_text(cls, value: object) -> object:
        return str(value) if isinstance(value, int) else value

    @field_validator("options")
    @classmethod
    def _only_options(cls, options: list[str]) -> list[str]:
        if strays := [option for option in options if not option.startswith("-")]:
            raise ValueError(f"{strays[0]!r} is not an option; write each as --name=value")
        return options


class ComputeConfig(Section):
    """The machines. None of this changes the batches."""

    device: Literal["cpu", "cuda"] | Auto = "auto"
    """`auto` takes CUDA where there is a GPU."""
    devices: Few | Auto = "auto"
    """GPUs on each node; on CPU, ranks. `auto` is every GPU, or one CPU rank."""
    nodes: Few = 1
    """Machines. Without Slurm, each one after the first runs `lmkiln join`."""
    rendezvous: str | None = None
    """With several nodes: `host:port` of the first. By default its host name and a free port."""
    strategy: Literal["ddp", "fsdp"] | Auto = "auto"
    """`auto` shards when weights, gradients and optimizer would take over 40% of a device, or a step would not fit."""
    shards: Size | Auto = "auto"
    """Under `fsdp`: how many ranks share one copy of the model. `auto` is the fewest whole nodes' ranks that fit it."""
    micro_batch_size: Size | Auto = "auto"
    """Most sequences that a rank takes at once. `auto` is found by trial on a GPU, and on CPU holds 2,048 tokens.

    For `translation` it is the whole batch.
    """
    precision: Precision | Auto = "auto"
    """`auto` is bf16 on CUDA, fp16 on a GPU without it, and fp32 on CPU."""
    tf32: bool = True
    """Let CUDA round the inputs of fp32 matrix products."""
    compile: bool | Auto = "auto"
    """Compile each block and the loss. `auto` does on CUDA, for `gpt` and `cognet` in `lm` runs from 200 steps."""
    attention: Literal["sdpa", "flash"] | Auto = "auto"
    """For `gpt`. `flash` needs the extra `flash`. `auto` takes it, if it is there, only for `mask_documents`."""
    memory_share: Annotated[Positive, Field(le=1)] = 0.95
    """The largest share of its GPU's memory that a rank may allocate."""
    activation_checkpointing: bool = False
    """Compute each block's activations again in the backward pass, to save memory."""
    deterministic: bool = False
    """Use only deterministic CUDA kernels, so that a resume is bit-exact there too."""
    threads: Few | Auto = "auto"
    """CPU threads of each rank. `auto` shares out the cores."""
    stall_minutes: Positive = 15.0
    """End and retry an attempt that shows no progress for this long."""
    max_retries: CountOrZero = 5
    """Give up after this many retries in a row that saved no new step."""
    workers: Few | Auto = "auto"
    """Processes of the data stage. `auto` is one a core, or none for a few megabytes of work."""
    dask: str | None = None
    """Run the data stage on Dask: a scheduler's address, or `local`. Workers need the same paths, or a bucket."""
    slurm: SlurmConfig | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.strategy == "ddp" and self.shards not in ("auto", 1):
            raise ValueError("`shards` is for `strategy: fsdp`")
        return self
