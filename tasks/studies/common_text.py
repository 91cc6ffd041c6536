"""The text on which all of a sweep's runs are scored, and which none of them trains on."""

from collections.abc import Sequence

from ...errors import InputError
from ...modeling.inference import TrainedModel, default_device
from ...recipes.schema import Recipe
from ...storage import files
from ...storage.formats.dataset import Dataset
from ...storage.formats.tokenizer import TextTokenizer
from ...storage.run.documents import Document
from ...storage.run.folder import Run
from ...storage.run.study import TEXTS_FOLDER, TrialScores, assigned_text, text_record
from ...storage.store import Store
from ...storage.workspace import Workspace
from ..evaluate import text_scores
from ..evaluate.final_model import export_final_model
from ..evaluate.text_scores import ScoredText
from ..runs import held_out

_MIN_SHARE = 0.05  # a common text below this share of the smallest validation text is hardly a fair sample
_ADVICE = "Add a source with `split: validation` to the recipe, and sweep over none of its keys"


def digest_of(text: ScoredText) -> str:
    return files.digest([text.documents, text.are_whole])[:16]


def choose(prepared: Sequence[tuple[Recipe, Dataset]], workspace: Workspace) -> ScoredText:
    """Return the recipes' validation sources or, lacking those, the text that they all hold out. There must be some."""
    max_tokens = min(recipe.eval.max_tokens for recipe, _ in prepared)
    by_shards = {tuple(shard.path for shard in dataset.shards()): (recipe, dataset) for recipe, dataset in prepared}
    held = [_held_out(recipe, dataset, workspace, max_tokens) for recipe, dataset in by_shards.values()]
    if not all(held):
        raise InputError(f"some of the sweep's runs would hold out no text, so they could not be ranked. {_ADVICE}")
    # A document that one setting filters out is left out, since that setting is not meant to learn it.
    shared = set.intersection(*({document.hash for document in documents} for documents in held))
    documents = held_out.distinct(document for document in held[0] if document.hash in shared)
    for _, dataset in by_shards.values():
        documents = held_out.unlearnt(documents, dataset, workspace.store)
    sizes = [sum(len(document.text) for document in group) for group in (documents, *held)]
    if sizes[0] <= _MIN_SHARE * min(sizes[1:]):
        raise InputError(
            f"these settings change the validation text, and little or none is held out by all of them. {_ADVICE}"
        )
    notes = []
    if sizes[0] < max(sizes):
        notes.append(
            f"The settings change the validation text, so the runs are scored on the part that all of them held out: "
            f"{sizes[0] / max(sizes):.0%} of the largest. A source with `split: validation` would be the same for all."
        )
    text = ScoredText.of(held_out.fair_sample([documents], max_tokens), prepared[0][0].task)
    return text._replace(notes=notes + text.notes)


def _held_out(recipe: Recipe, dataset: Dataset, workspace: Workspace, max_tokens: int) -> list[Document]:
    """Return a sample of the sources with `split: validation` if there are any, and else of all validation text."""
    fixed = {source.name for source in recipe.data.sources if source.split == "validation"}
    splits = {name: split for name, split in dataset.validation().items() if name in fixed or not fixed}
    tokenizer = TextTokenizer(workspace.store.fetch(dataset.tokenizer))
    return list(held_out.sample_of(splits, dataset, tokenizer, workspace, max_tokens))


def assign(text: ScoredText, runs: Sequence[Run], store: Store) -> None:
    """Store the text, and have each run scored on it once it is trained."""
    digest = digest_of(text)
    record = text_record(store, digest)
    if record.find_damage() or not store.exists(record.key):
        store.path(TEXTS_FOLDER).mkdir(parents=True, exist_ok=True)
        record.write({"documents": text.documents, "are_whole": text.are_whole})
    for run in runs:
        if assigned_text(run).read() != digest:
            assigned_text(run).write(digest)


def text_of(run: Run) -> ScoredText:
    """Return the text on which a sweep wants the run scored."""
    stored = text_record(run.store, assigned_text(run).read()).read()
    return ScoredText([Document(*fields) for fields in stored["documents"]], stored["are_whole"], [])


def score_trial(run: Run) -> None:
    """Export a sweep's run, unless it has been, and score the export on the common text. It runs as a job."""
    if not run.is_finished():
        export_final_model(run)
    recipe = run.recipe()
    text = text_of(run)
    model = TrainedModel.from_export(run.fetch_export(), default_device(recipe.compute), base=run.fetch_base())
    scores = text_scores.score(model, text, reverse=recipe.data.reverse)
    bits, sizes = scores.bits.tolist(), scores.bytes.tolist()
    TrialScores(text=digest_of(text), bits=bits, bytes=sizes, unknown_tokens=scores.unknown_tokens).write(run)
