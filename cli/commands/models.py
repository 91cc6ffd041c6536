"""The commands that use a model: `generate`, `chat`, `translate` and `export`."""

import sys
from argparse import Namespace
from pathlib import Path

from ...errors import InputError
from ...modeling.chat import messages
from ...modeling.inference import TrainedModel
from ...recipes.fields import JsonDict
from ...recipes.training import SamplingConfig
from ...storage.workspace import Workspace
from ..output import Show


def _load_model(args: Namespace, device: str | None = None) -> TrainedModel:
    """Return the model that RUN names: a run, or an exported folder."""
    from ...modeling.inference import load

    options = {"checkpoint": args.checkpoint, "base": args.base, "precision": getattr(args, "precision", None)}
    return load(args.run, args.workspace, device=device or args.device, **options)


def _read_input(name: str) -> str:
    """Return the text of a UTF-8 file or, for `-`, of standard input."""
    try:
        return (sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()).decode("utf-8-sig")
    except (OSError, UnicodeError) as error:
        problem = getattr(error, "strerror", "not UTF-8 text; save it as UTF-8")
        raise InputError(f"{'standard input' if name == '-' else name}: {problem}") from None


def _read_tools(argument: str) -> list[JsonDict]:
    """Return the tools in a JSON file, or in the argument itself."""
    try:
        return messages.read_tools(argument if argument.lstrip().startswith(("[", "{")) else _read_input(argument))
    except messages.Malformed as error:
        raise InputError(f"--tools: give a JSON list of functions; {error}") from None


def _sampling(args: Namespace) -> JsonDict:
    return {key: value for key in SamplingConfig.model_fields if (value := getattr(args, key)) is not None}


def chat(args: Namespace, show: Show) -> None:
    """Hold a conversation. Under `--json`, the replies stream to standard error, and the turns are shown at the end."""
    from ...modeling.chat_session import ChatSession
    from ..chat import converse

    session = ChatSession(_load_model(args), args.system, _sampling(args))
    converse(session, sys.stderr if args.json else args.stdout)
    if args.json:
        show({"turns": [turn.message() for turn in session.turns]}, "")


def generate(args: Namespace, show: Show) -> None:
    """Show a model's continuation of the prompt, or its reply."""
    if args.prompt == "-" and not sys.stdin.isatty():  # with nothing there, the dash itself is the prompt
        args.prompt = _read_input("-").replace("\r\n", "\n").removesuffix("\n") or "-"
    turns = [{"role": "system", "content": args.system}, {"role": "user", "content": args.prompt}]
    tools = _read_tools(args.tools) if args.tools else None
    model = _load_model(args)
    completion = model.generate(args.prompt if args.system is None else turns, tools=tools, **_sampling(args))
    text = args.prompt + completion if model.objective.continues_prompt else completion
    calls = [{"name": call.name, "arguments": call.arguments} for call in messages.find_calls(completion) if tools]
    show({"prompt": args.prompt, "completion": completion, "text": text, "tool_calls": calls}, text)


def translate(args: Namespace, show: Show) -> None:
    """Show a translation for each line of a file, or of standard input."""
    text = _read_input(args.file)
    lines = text.removesuffix("\n").split("\n") if text else []
    translations = _load_model(args).translate(lines, beam=args.beam, batch_size=args.batch_size)
    if lines or args.json:
        show({"translations": translations}, "\n".join(translations))


def export(args: Namespace, show: Show) -> None:
    """Write a model as a folder that transformers loads, or as GGUF, and upload it if asked."""
    if "://" in args.folder:
        raise InputError("export writes a folder of this machine, and not a URL; upload that folder afterwards")
    if args.public and not args.push:
        raise InputError("--public goes with --push")
    if args.dtype == "q8_0" and args.format != "gguf":
        raise InputError("--dtype q8_0 goes with --format gguf")
    folder = Path(args.folder).resolve()
    if folder.is_relative_to(Workspace(args.workspace).runs_dir.resolve()):
        raise InputError(f"{folder} is among the runs' own folders; give another")
    from ...tasks.export import huggingface, push

    repo = push.Repo(args.push, public=args.public) if args.push else None
    model = _load_model(args, "cpu")
    if args.format == "gguf":
        from ...tasks.export import gguf

        paths = gguf.export(model, folder, args.dtype or "fp16")
    else:
        huggingface.export(model, folder, merge=args.merge, dtype=args.dtype)
        paths = sorted(folder.iterdir())
    weights = model.metadata.run
    args.context = {"export": str(folder), "files": list(map(str, paths)), **weights.model_dump(exclude_unset=True)}
    text = f"{weights.name} at step {weights.step:,} is in {paths[0] if args.format == 'gguf' else folder}"
    url = repo.upload(paths, f"{weights.name} at step {weights.step}") if repo else None
    show(args.context | {"url": url}, f"{text}, and at {url}" if url else text)
