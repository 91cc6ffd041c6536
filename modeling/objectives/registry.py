"""From a task's name to its objective."""

from pathlib import Path

from ...recipes.schema import Recipe
from ...storage.formats.interface import Interface
from ...storage.formats.tokenizer import TextTokenizer
from .base import Objective
from .dpo import DPOObjective
from .lm import LMObjective
from .sft import SFTObjective
from .translation import TranslationObjective

OBJECTIVES: dict[str, type[Objective]] = {
    "lm": LMObjective,
    "sft": SFTObjective,
    "dpo": DPOObjective,
    "translation": TranslationObjective,
}


def build_objective(recipe: Recipe, tokenizer: TextTokenizer, init_dir: Path | None = None) -> Objective:
    """Return a run's objective. To generate, it needs the folder of any model that the run starts from."""
    objective = OBJECTIVES[recipe.task]
    start_token = objective.find_start_token(recipe, tokenizer)
    return objective(recipe.model, tokenizer, start_token, recipe.eval.beam, Interface.read(init_dir))
