"""What each task makes of a row: how it is parsed, when it is dropped, and how it becomes tokens."""

from .base import TaskFormat
from .dpo import DPOFormat
from .lm import LMFormat
from .sft import SFTFormat
from .translation import TranslationFormat

TASK_FORMATS: dict[str, TaskFormat] = {
    "lm": LMFormat(),
    "sft": SFTFormat(),
    "dpo": DPOFormat(),
    "translation": TranslationFormat(),
}
