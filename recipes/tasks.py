"""What sets the tasks apart in a recipe: their keys, their models and their defaults.

The other two parts of a task are its `TaskFormat` in the data stage and its `Objective` in the trainer.
"""

from dataclasses import dataclass
from typing import Literal

TaskName = Literal["lm", "sft", "dpo", "translation"]


@dataclass(frozen=True)
class TaskDefaults:
    """What a task uses where the recipe is silent or says `auto`."""

    model_kind: str = "gpt"
    vocab_size: int | None = None
    """The tokenizer's size. None takes the default of `tokenizer.vocab_size`."""
    epochs: int = 1
    evaluations: int | None = None
    """How many evaluations to spread over a run. None for one every 200 steps."""
    lr_share: float = 1
    """The task's learning rate, as a share of the one that the model would get in another task."""
    muon_weight_decay: float = 0.01
    muon_embedding_decay: float = 0


@dataclass(frozen=True)
class TaskSpec:
    """The facts about one task that code outside its `TaskFormat` and `Objective` needs."""

    keys: frozenset[str]
    """The task-specific recipe keys that it takes. A key that no task lists belongs to all."""
    model_kinds: frozenset[str]
    sample_unit: Literal["window", "row", "batch"]
    """What a run's length is counted in: a window of packed tokens, a row of a shard, or a whole batch."""
    texts_per_sample: int = 1
    """How many texts, each of up to `model.context` tokens, one sample puts through the model."""
    static_shapes: bool = False
    """Whether all batches have one shape, so that `torch.compile` needs one graph."""
    try_it: str = 'lmkiln generate {} "Some text"'
    """The command to suggest for a finished model, with a slot for its name."""
    defaults: TaskDefaults = TaskDefaults()

    @property
    def has_test_split(self) -> bool:
        return "test" in self.keys

    @property
    def is_chat(self) -> bool:
        """Whether its examples are conversations, which a chat template renders."""
        return "messages" in self.keys


_CAUSAL_MODELS = frozenset({"gpt", "cognet", "pretrained"})
_CHAT_KEYS = frozenset({"messages", "prompt", "response", "language", "bos", "batch_size", "benchmarks"})

TASKS: dict[str, TaskSpec] = {
    "lm": TaskSpec(
        keys=frozenset(
            {"text", "documents", "truncate", "eos", "separator", "language"}
            | {"extractor", "line_rules", "boilerplate", "classifier"}
            | {"bos", "mask_documents", "batch_size", "length_warmup", "benchmarks"}
        ),
        model_kinds=_CAUSAL_MODELS,
        sample_unit="window",
        static_shapes=True,
    ),
    "sft": TaskSpec(
        keys=_CHAT_KEYS | {"loss_on"},
        model_kinds=_CAUSAL_MODELS,
        sample_unit="row",
        try_it="lmkiln chat {}",
    ),
    "dpo": TaskSpec(
        keys=_CHAT_KEYS | {"rejected", "beta", "sft_weight"},
        model_kinds=_CAUSAL_MODELS,
        sample_unit="row",
        texts_per_sample=2,
        try_it="lmkiln chat {}",
        defaults=TaskDefaults(lr_share=0.05),
    ),
    "translation": TaskSpec(
        keys=frozenset(
            {"source", "target", "source_language", "target_language", "max_length_ratio", "join_bpe"}
            | {"reverse", "test", "overlap", "batch_tokens", "label_smoothing", "average", "beam"}
        ),
        model_kinds=frozenset({"seq2seq"}),
        sample_unit="batch",
        try_it="lmkiln translate {} FILE",
        # A translation model sees its few pairs many times, so it gets more weight decay.
        defaults=TaskDefaults(
            model_kind="seq2seq",
            vocab_size=4096,
            epochs=20,
            evaluations=10,
            muon_weight_decay=0.1,
            muon_embedding_decay=0.5,
        ),
    ),
}
