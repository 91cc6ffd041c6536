"""Which settings go with which task and model. One that would have no effect is refused."""

from .data import Data, Tokenizer
from .fields import Section
from .model import Gpt, Model, Pretrained
from .training import Compute, Train

_TASKS_OF = {
    **dict.fromkeys(("text", "documents", "truncate", "eos", "separator", "bos"), ("lm",)),
    **dict.fromkeys(("length_warmup", "mask_documents"), ("lm",)),
    **dict.fromkeys(("messages", "prompt", "response", "loss_on"), ("sft",)),
}


def _changed(section: Section) -> list[str]:
    return [key for key, field in type(section).model_fields.items() if getattr(section, key) != field.default]


def check(task: str, data: Data, tokenizer: Tokenizer, model: Model, train: Train, compute: Compute) -> None:
    sections = {"data": data, "model": model, "train": train} | {f"data.sources.{s.name}": s for s in data.sources}
    for place, section in sections.items():
        for key in _changed(section):
            if task not in _TASKS_OF.get(key, (task,)):
                raise ValueError(f"{place}.{key} is for `task: {'` or `'.join(_TASKS_OF[key])}`, not `{task}`")
    if isinstance(model, Pretrained) and tokenizer.kind != "pretrained" and "kind" in tokenizer.model_fields_set:
        raise ValueError("tokenizer.kind: a pretrained model needs its own tokenizer; leave this key out")
    if compute.attention == "flash" and not isinstance(model, Gpt):
        raise ValueError("compute.attention: `flash` is for `model.kind: gpt`")
