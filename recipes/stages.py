"""An entry of `then`: a later stage of a recipe, and the recipe of its own that it stands for."""

from typing import Annotated

from pydantic import Field

from ..errors import InputError
from .fields import CountOrZero, JsonDict, Section
from .model import FRESH_START_KEYS, REGULARISATION_KEYS
from .syntax import flatten
from .tasks import TASKS, TaskName

_INHERITED = ("compute", "tracking", "checkpoint")
_FREE_MODEL_KEYS = REGULARISATION_KEYS | FRESH_START_KEYS - {"init_from"}


def _laid_over(base: JsonDict, changes: JsonDict) -> JsonDict:
    """Return the nested dicts of `base`, with the keys of `changes` replaced."""
    nested = (key for key, value in changes.items() if isinstance(value, dict) and isinstance(base.get(key), dict))
    return base | changes | {key: _laid_over(base[key], changes[key]) for key in nested}


class StageConfig(Section):
    """A [later stage](assistant.md#stages): a run that starts from the one before. Its sections are a recipe's."""

    name: Annotated[str, Field(pattern=r"^\w[\w-]*$", max_length=40)]
    """Its run is called `NAME.` and this."""
    task: TaskName | None = None
    """By default that of the stage before."""
    data: JsonDict
    """The stage's own sources. It inherits none."""
    train: JsonDict | None = None
    """It starts from the task's defaults."""
    eval: JsonDict | None = None
    """It starts from the task's defaults."""
    model: JsonDict | None = None
    """What weights allow to change, such as `context`, `dropout` or `lora`."""
    seed: CountOrZero | None = None
    """By default that of the stage before."""
    compute: JsonDict | None = None
    """What differs from the stage before."""
    tracking: JsonDict | None = None
    """What differs from the stage before."""
    checkpoint: JsonDict | None = None
    """What differs from the stage before."""

    def after(self, earlier: JsonDict, name: str) -> JsonDict:
        """Return the stage's recipe under this name, given that of the stage before. Both are as they were written."""
        written = self.model_dump(exclude_none=True)
        tree = {key: earlier[key] for key in ("task", "seed") if key in earlier} | written | {"name": name}
        for section in _INHERITED:
            tree[section] = _laid_over(earlier.get(section, {}), written.get(section, {}))
        if "refresh" in earlier:
            tree["refresh"] = earlier["refresh"]
        template = earlier.get("tokenizer", {}).get("chat_template")
        # After a chat stage, the template comes with that run's tokenizer.
        if template and not TASKS[earlier.get("task", "lm")].is_chat:
            tree["tokenizer"] = {"chat_template": template}
        model = earlier.get("model", {})
        if model.get("kind") == "pretrained":  # to quantise merged weights would round the adapters away
            tree["model"] = _laid_over(model | {"quantize": None}, written.get("model", {})) | {"path": earlier["name"]}
        elif fixed := flatten(written.get("model", {})).keys() - _FREE_MODEL_KEYS:
            raise InputError(f"then.{self.name}: model.{min(fixed)} comes with the weights, and cannot change")
        else:
            tree["model"] = {"kind": model.get("kind", "gpt"), **written.get("model", {}), "init_from": earlier["name"]}
        return tree
