"""`init`: write a recipe file."""

import shlex
from argparse import Namespace
from pathlib import Path

from ...errors import InputError
from ...storage.workspace import Workspace
from ...tasks import init_recipe
from ..output import Show


def init(args: Namespace, show: Show) -> None:
    """Write a recipe file: a bundled one, or one for the given files."""
    output = Path(args.output)
    if output.exists():
        raise InputError(f"{output} exists; remove it, or give another --output")
    has_file_options = args.name or args.encoding or args.format or args.base or args.minutes or args.on
    if bool(args.paths) == bool(args.recipe) or (args.recipe and has_file_options):
        names = ", ".join(init_recipe.bundled_names())
        raise InputError(f"give either files to train on, or --recipe with one of {names}")
    if (args.lora or args.quantize) and not args.base:
        raise InputError("--lora and --quantize need a model to fine-tune: give --base")
    if args.recipe:
        recipe = init_recipe.NewRecipe(recipe=output.resolve(), text=init_recipe.bundled(args.recipe))
    else:
        base = init_recipe.base_section(args.base, lora=args.lora, quantize=args.quantize) if args.base else None
        keys = ("name", "task", "minutes", "on", "encoding", "format")
        options = {key: value for key in keys if (value := getattr(args, key))}
        recipe = init_recipe.for_files(args.paths, output, Workspace(args.workspace), base=base, **options)
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(recipe.text, encoding="utf-8")
    quoted = shlex.quote(str(output))
    next_steps = f"Wrote {output}. Next: lmkiln plan {quoted}, then lmkiln run {quoted}"
    paragraphs = [recipe.text.rstrip(), "\n".join(recipe.findings), next_steps]
    show(recipe, "\n\n".join(filter(None, paragraphs)))
