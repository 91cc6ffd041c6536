"""A translation run's folder `translations/`: what its final model made of the validation and test splits."""

from pathlib import Path

from pydantic import BaseModel

from .folder import Run


class ScoredTranslations(BaseModel):
    """Translations with their references. sacrebleu's scores and signatures are under `bleu` and `chrf`."""

    translations: list[str]
    references: list[str]
    scores: dict[str, float]
    signatures: dict[str, str]

    def metrics(self, prefix: str) -> dict[str, float]:
        return {f"{prefix}/{name}": score for name, score in self.scores.items()}


def fetch_translations(run: Run) -> Path:
    return run.store.fetch(f"{run.key}/translations")


def write_translations(run: Run, by_split: dict[str, ScoredTranslations]) -> None:
    """Store each split's translations and references, one to a line, and their scores."""
    key = f"{run.key}/translations"
    run.store.path(key).mkdir(exist_ok=True)
    for split, scored in by_split.items():
        for name, lines in ((split, scored.translations), (f"{split}-references", scored.references)):
            run.store.write(f"{key}/{name}.txt", "".join(line.replace("\n", " ") + "\n" for line in lines).encode())
        run.record(f"translations/{split}.json").write(scored.model_dump(include={"scores", "signatures"}))


def read_test_signatures(run: Run) -> dict[str, str]:
    """Return sacrebleu's signature of each test score; none if the run has no test split."""
    return dict(run.record("translations/test.json").read({"signatures": {}})["signatures"])
