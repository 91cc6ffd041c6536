"""The text on which all of a sweep's runs are scored, and which none of them trains on."""

from collections.abc import Sequence
from itertools import compress

from ...errors import InputError
from ...modeling.inference import TrainedModel, default_device
from ...recipes.schema import Recipe
from ...storage import files
from ...storage.formats.dataset import Dataset
from ...storage.formats.tokenizer import TextTokenizer
from ...storage.run.folder import Run
from ...storage.workspace import Workspace
from ..evaluate import held_out, text_scores
from ..evaluate.final_model import export_final_model
from ..evaluate.held_out import Document
from ..evaluate.text_scores import PairedText

_MIN_SHARE = 0.05  # of the smallest validation text. What is left below that is hardly a fair sample
_ADVICE = "Add a source with `split: validation` to the recipe, and sweep over none of its keys"


def digest_of(text: PairedText) -> str:
    return files.digest([text.documents, text.are_whole])[:16]


def choose(prepared: Sequence[tuple[Recipe, Dataset]], workspace: Workspace) -> PairedText:
    """Return the recipes' yardsticks or, lacking those, the text that they all hold out. Refuse if that is none."""
    recipe = prepared[0][0]
    max_tokens = min(variant.eval.max_tokens for variant, _ in prepared)
    distinct = {
        tuple(shard.path for shard in dataset.shards()): (variant, dataset) for variant, dataset in prepared
    }.values()
    held = [_held_out(variant, dataset, workspace, max_tokens) for variant, dataset in distinct]
    if not all(held):
        raise InputError(f"some of the sweep's runs would hold out no text, so they could not be ranked. {_ADVICE}")
    # Only what all of them have: a text that one setting filters out is not what it is meant to learn.
    shared = set.intersection(*({document.hash for document in documents} for documents in held))
    documents = list({document.hash: document for document in held[0] if document.hash in shared}.values())
    for _, dataset in distinct if documents else ():
        documents = list(compress(documents, held_out.is_unlearnt(documents, dataset, workspace.store)))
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
    is_plain_text = recipe.task_spec.sample_unit == "window"
    text = PairedText.of(held_out.fair_sample(documents, max_tokens), is_plain_text=is_plain_text)
    return text._replace(notes=notes + text.notes)


def _held_out(recipe: Recipe, dataset: Dataset, workspace: Workspace, max_tokens: int) -> list[Document]:
    """Return a sample of the yardsticks if there are any, and else of all the validation text."""
    yardsticks = {source.name for source in recipe.data.sources if source.split == "validation"}
    splits = {name: split for name, split in dataset.validation().items() if name in yardsticks or not yardsticks}
    tokenizer = TextTokenizer(workspace.store.fetch(dataset.tokenizer))
    return held_out.sample_of(splits, dataset, tokenizer, workspace, max_tokens)


def assign(text: PairedText, runs: Sequence[Run], workspace: Workspace) -> None:
    """Store the text, and have each run scored on it once it is trained."""
    digest = digest_of(text)
    if not workspace.store.exists((record := workspace.common_text(digest)).key):
        record.write({"documents": text.documents, "are_whole": text.are_whole})
    for run in runs:
        if run.common_text.read() != digest:
            run.common_text.write(digest)


def score_trial(run: Run) -> None:
    """Export a sweep's run, unless it has been, and score the export on the common text. It runs as a job."""
    if not run.is_finished():
        export_final_model(run)
    recipe = run.recipe()
    digest = run.common_text.read()
    stored = Workspace(run.store).common_text(digest).read()
    documents = [Document(*fields) for fields in stored["documents"]]
    model = TrainedModel.from_export(run.fetch_export(), default_device(recipe.compute), base=run.fetch_init_model())
    scored = text_scores.document_bits(model, documents, are_whole=stored["are_whole"], reverse=recipe.data.reverse)
    scores = {"bits": scored.bits.tolist(), "bytes": scored.bytes.tolist(), "unknown_tokens": scored.unknown_tokens}
    run.scores.write({"text": digest, **scores})
