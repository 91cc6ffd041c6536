"""`init`: write a recipe file."""

import shlex
from argparse import Namespace
from pathlib import Path

from ...errors import InputError
from ...storage.workspace import Workspace
from ..output import Show


def init(args: Namespace, show: Show) -> None:
    """Write a recipe file: a bundled one, or one for the given files."""
    from ...tasks import init_recipe

    output = Path(args.output)
    if output.exists():
        raise InputError(f"{output} exists; remove it, or give another --output")
    if bool(args.paths) == bool(args.recipe) or (
        args.recipe and (args.name or args.encoding or args.format or args.base or args.minutes or args.on)
    ):
        names = ", ".join(init_recipe.bundled_names())
        raise InputError(f"give either files to train on, or --recipe with one of {names}")
    if (args.lora or args.quantize) and not args.base:
        raise InputError("--lora and --quantize need a model to fine-tune: give --base")
    if args.recipe:
        recipe = init_recipe.NewRecipe(init_recipe.bundled(args.recipe), [])
    else:
        base = init_recipe.base_section(args.base, lora=args.lora, quantize=args.quantize) if args.base else None
        source_keys = {key: value for key in ("encoding", "format") if (value := getattr(args, key))}
        recipe = init_recipe.for_files(
            args.paths,
            output.parent,
            Workspace(args.workspace),
            name=args.name,
            task=args.task,
            base=base,
            minutes=args.minutes,
            on=args.on,
            **source_keys,
        )
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(recipe.text, encoding="utf-8")
    result = {"recipe": str(output.resolve()), "findings": recipe.findings}
    show(result, format_new_recipe(output, recipe.text, recipe.findings))


def format_new_recipe(path: Path, text: str, findings: list[str]) -> str:
    """Return the recipe that `init` wrote, what it found, and the commands to run next."""
    quoted = shlex.quote(str(path))
    next_steps = f"Wrote {path}. Next: lmkiln plan {quoted}, then lmkiln run {quoted}"
    return "\n\n".join(filter(None, [text.rstrip(), "\n".join(findings), next_steps]))
