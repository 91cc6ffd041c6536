"""`promote`: choosing a model's champion by hand."""

from argparse import Namespace

from ...storage.workspace import Workspace
from ...tasks.manage.promote import Promotion
from ...tasks.manage.promote import promote as promote_run
from ..output import Show

_NAMED_FILES = 10


def promote(args: Namespace, show: Show) -> None:
    """Make a run the champion, and show what has changed."""
    workspace = Workspace(args.workspace)
    result = promote_run(workspace.existing_run(args.run), workspace)
    show(result, "\n".join(map(_format_promotion, [result, *result.then])))


def _format_promotion(promotion: Promotion) -> str:
    replaced = f", in place of {promotion.replaced}" if promotion.replaced else ""
    registry = f"It is version {promotion.model_version} in MLflow" if promotion.model_version else "MLflow will follow"
    text = f"{promotion.champion} is the champion of {promotion.model}{replaced}. {registry}"
    if files := promotion.unlearnt_files:
        names = ", ".join(files[:_NAMED_FILES]) + (", …" if len(files) > _NAMED_FILES else "")
        text += (
            f"\n{len(files):,} file(s) wait again, and are learnt with the next new text; remove any bad ones: {names}"
        )
    return text
