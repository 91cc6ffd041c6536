"""From a task's name to its objective."""

from ...recipes.schema import Recipe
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


def build_objective(recipe: Recipe, tokenizer: TextTokenizer) -> Objective:
    objective = OBJECTIVES[recipe.task]
    return objective(recipe.model, tokenizer, objective.find_start_token(recipe, tokenizer), recipe.eval.beam)
