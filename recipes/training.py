"""The sections that say how to train, and on what machines."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from .fields import Auto, BelowOne, Count, CountOrZero, NonNegative, Positive, Section, Share, Texts

Precision = Literal["fp32", "bf16", "fp16"]


class Optimizer(Section):
    """How the weights are updated."""

    kind: Literal["muon", "adamw", "adamw8bit"] | Auto = "auto"
    """`muon` leaves all but the blocks' matrices to AdamW. `auto` takes it for a new `gpt` or `seq2seq`."""
    lr: Positive | Auto = "auto"
    """Peak rate. Under Muon, AdamW's rates scale with it. `auto` [goes by the model](training.md#optimizers)."""
    weight_decay: NonNegative | Auto = "auto"
    """On matrices; under Muon, on the blocks' only. `auto` is 0.1, or 0.01 for Muon outside `translation`."""
    embedding_decay: NonNegative | Auto = "auto"
    """Under Muon: AdamW's weight decay on the embedding and the head. `auto` is 0, or 0.5 for `translation`."""
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.95)
    """Adam's two decay rates."""
    eps: Positive = 1e-8
    """Adam's epsilon."""
    momentum: BelowOne | Auto = "auto"
    """Muon's. `auto` is 0.95, or 0.9 in a run of under 1,000 steps."""
    paged: bool = False
    """For `adamw8bit`: let CUDA move its state to host memory when the GPU is full. On CPU it is there already."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.paged and self.kind != "adamw8bit":
            raise ValueError("`paged` is for `kind: adamw8bit`")
        return self


class Schedule(Section):
    """How the learning rate moves."""

    kind: Literal["wsd", "cosine", "noam"] = "wsd"
    """After a linear warm-up: constant and then linearly down, half a cosine, or the inverse square root."""
    warmup: CountOrZero | Auto = "auto"
    """Steps of warm-up. `auto` is 5% of the run, up to 2,000; a tenth of that under Muon; 400 for `noam`."""
    decay: Share | Auto = "auto"
    """For `wsd`: the closing share of the run over which the rate falls. `auto` is 0.65 under Muon, else 0.4."""
    floor: Share = 0.0
    """The rate falls towards this share of the peak."""


class LengthWarmup(Section):
    """With this section, early steps cut the same windows into shorter rows."""

    start: Count = 128
    """Length of the first step's rows."""
    increment: Count = 64
    """The length grows by so many tokens at a time."""
    steps: Count | None = None
    """Steps with rows shorter than the context. By default those of the schedule's warm-up."""


class Guard(Section):
    """Against loss spikes. It starts to judge after 20 steps."""

    enabled: bool | Auto = "auto"
    """Skip a step whose loss is an outlier. `auto` does, unless the steps take turns among sources of pairs."""
    deviations: Positive = 6.0
    """An outlier lies so many standard deviations above the recent mean, and at least 0.2."""
    patience: Count = 20
    """After so many outliers in a row, roll back; with no rollback left, accept the new level."""
    rollbacks: CountOrZero = 0
    """How often in the run the last healthy checkpoint's weights and optimizer may be restored."""


class Train(Section):
    """The length of the run and its updates. Give at most one of `steps`, `tokens` and `epochs`."""

    steps: Count | None = None
    """Number of global batches."""
    tokens: Count | None = None
    """Number of tokens, rounded up to whole steps."""
    epochs: Positive | None = None
    """Multiples of the training tokens (each source's times its `repeat`). The default is 1; for `translation`, 20."""
    batch_size: Count = 32
    """Sequences in the global batch. It need not divide by the number of devices."""
    batch_tokens: Count = 2048
    """For `translation`: the most tokens on either side of a global batch, padding included."""
    label_smoothing: BelowOne = 0.1
    """For `translation`: the share of each target that is spread over the vocabulary."""
    clip: Positive | None = 1.0
    """Largest norm of the gradient; `null` for no clipping."""
    max_skipped: Count = 25
    """The run has diverged after so many steps in a row with a non-finite loss or gradient."""
    optimizer: Optimizer = Optimizer()
    schedule: Schedule = Schedule()
    guard: Guard = Guard()
    length_warmup: LengthWarmup | None = None

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        given = [f"`{key}`" for key in ("steps", "tokens", "epochs") if getattr(self, key) is not None]
        if len(given) > 1:
            raise ValueError(f"give only one of {' and '.join(given)}")
        return self


class Sampling(Section):
    """How text is generated."""

    max_new_tokens: Count = 64
    """Stop after so many tokens, or at the end token."""
    temperature: NonNegative = 0.8
    """0 always takes the likeliest token."""
    top_k: CountOrZero = 50
    """Choose among so many tokens; 0 for all."""
    top_p: Share = 1.0
    """Choose among the likeliest tokens that together reach this probability."""
    repetition_penalty: Positive = 1.0
    """Above 1, tokens already in the text become less likely."""
    seed: Annotated[CountOrZero, Field(lt=2**63)] = 0
    """The same seed gives the same text."""


class Eval(Section):
    """Validation and samples during training. Both also follow the last step."""

    every: Count | Auto = "auto"
    """Steps between evaluations. `auto` is 200; for `translation`, a tenth of the run."""
    beam: Annotated[Count, Field(le=256)] = 4
    """For `translation`: hypotheses kept for each sentence. 1 is greedy."""
    max_tokens: Count = 250_000
    """Most tokens in one evaluation, shared equally among the sources."""
    prompts: Texts = [""]  # noqa: RUF012
    """Continued at each evaluation. An empty one starts a new document."""
    sampling: Sampling = Sampling()


class Checkpoint(Section):
    """When to save, and what to keep. A stop, a new best validation loss and the last step are saved too."""

    every: Count = 500
    """Steps between checkpoints."""
    every_minutes: Positive = 15.0
    """Save at least this often."""
    keep: Count = 3
    """So many of the latest stay, besides the best and the milestones."""
    keep_every: Count | None = None
    """Save each multiple of this step, and keep it for good."""
    average: Count = 3
    """For `translation`: the mean of so many last evaluated checkpoints is exported if it beats the best one."""
    background: bool = True
    """Write while training goes on. It takes host memory for one copy of a rank's state."""


class Tracking(Section):
    """What is recorded."""

    log_every: Count = 10
    """Steps between lines of the journal."""
    experiment: str = "lmkiln"
    """The MLflow experiment."""
    profile_step: Count | None = None
    """Write a profiler trace of this step and the next two into the run's `logs`."""


class Refresh(Section):
    """How `lmkiln refresh` trains on, and when it promotes."""

    replay: BelowOne = 0.3
    """Share of the mix that is old text."""
    lr_share: Positive = 0.3
    """Peak learning rate, as a share of the recipe's."""
    tolerance: NonNegative = 0.01
    """Decline a model whose loss on the old validation text is higher by more than this share."""


class Slurm(Section):
    """With this section, training runs as a Slurm job, on `compute.nodes` nodes."""

    partition: str | None = None
    """As for `sbatch --partition`."""
    gpus: str | None = None
    """On each node: a number, or `type:number`."""
    cpus: Count | None = None
    """On each node."""
    memory: str | None = None
    """On each node, such as `200G`."""
    time: str | None = None
    """The job's limit, such as `24:00:00`. Before it, the job saves and is requeued."""
    warning_seconds: Count = 120
    """How long before the limit that happens."""
    options: Texts = []  # noqa: RUF012
    """Further arguments of sbatch, each as `--name=value`."""

    @field_validator("gpus", "memory", "time", mode="before")
    @classmethod
    def _as_text(cls, given: object) -> object:
        return str(given) if isinstance(given, int) else given

    @field_validator("options")
    @classmethod
    def _only_options(cls, options: list[str]) -> list[str]:
        if strays := [option for option in options if not option.startswith("-")]:
            raise ValueError(f"{strays[0]!r} is not an option; write each as --name=value")
        return options


class Compute(Section):
    """The machines. None of this changes the batches."""

    device: Literal["cpu", "cuda"] | Auto = "auto"
    """`auto` takes CUDA where there is a GPU."""
    devices: Count | Auto = "auto"
    """GPUs on each node; on CPU, ranks. `auto` is every GPU, or one CPU rank."""
    nodes: Count = 1
    """Machines. Without Slurm, each one after the first runs `lmkiln join`."""
    rendezvous: str | None = None
    """With several nodes: `host:port` of the first. By default its host name and a free port."""
    strategy: Literal["ddp", "fsdp"] | Auto = "auto"
    """`auto` shards when weights, gradients and optimizer would take over 40% of a device's memory."""
    micro_batch_size: Count | Auto = "auto"
    """Most sequences that a rank takes at once. `auto` is found by trial on a GPU, and on CPU holds 2,048 tokens.

    For `translation` it is the whole batch.
    """
    precision: Precision | Auto = "auto"
    """`auto` is bf16 on CUDA, fp16 on a GPU without it, and fp32 on CPU."""
    tf32: bool = True
    """Let CUDA round the inputs of fp32 matrix products."""
    compile: bool | Auto = "auto"
    """Use `torch.compile` on each block. `auto` does on CUDA, for a dense `gpt` in an `lm` run of 200 steps or more."""
    attention: Literal["sdpa", "flash"] | Auto = "auto"
    """For `gpt`. `flash` needs the extra `flash`. `auto` takes it, if it is there, only for `mask_documents`."""
    memory_share: Annotated[Positive, Field(le=1)] = 0.95
    """The most that a rank takes of its GPU's memory."""
    activation_checkpointing: bool = False
    """Compute each block's activations again in the backward pass, to save memory."""
    deterministic: bool = False
    """Use only deterministic CUDA kernels, so that a resume is bit-exact there too."""
    threads: Count | Auto = "auto"
    """CPU threads of each rank. `auto` shares out the cores."""
    stall_minutes: Positive = 15.0
    """End and retry an attempt that shows no progress for so long."""
    max_retries: CountOrZero = 5
    """Give up after so many retries in a row that saved no new step."""
    workers: Count | Auto = "auto"
    """Processes of the data stage. `auto` is one a core, or none for a few megabytes of work."""
    dask: str | None = None
    """Run the data stage on Dask: a scheduler's address, or `local`. Workers need the same paths."""
    slurm: Slurm | None = None
