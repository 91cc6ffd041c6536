"""The commands that use a model: `generate`, `chat`, `translate` and `export`."""

import readline
import signal
import sys
import threading
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from ...errors import InputError, Interrupted
from ...modeling.chat import messages
from ...modeling.chat_session import ChatSession
from ...modeling.inference import TrainedModel
from ...recipes.fields import JsonDict
from ...recipes.training import SamplingConfig
from ...storage.workspace import Workspace
from ...tasks.export import huggingface
from ...tasks.runs.named_model import load
from ..output import Show, log, printable


def _load_model(args: Namespace, device: str | None = None) -> TrainedModel:
    """Return the model that MODEL names."""
    options = {"checkpoint": args.checkpoint, "base": args.base, "precision": getattr(args, "precision", None)}
    return load(args.run, args.workspace, device=device or args.device, **options)


def _read_input(name: str) -> str:
    """Return the text of a UTF-8 file or, for `-`, of standard input."""
    try:
        return (sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()).decode("utf-8-sig")
    except (OSError, UnicodeError) as error:
        problem = error.strerror if isinstance(error, OSError) else "not UTF-8 text; save it as UTF-8"
        raise InputError(f"{'standard input' if name == '-' else name}: {problem}") from None


def _read_tools(argument: str) -> list[JsonDict]:
    """Return the tools in a JSON file, or in the argument itself."""
    try:
        return messages.read_tools(argument if argument.lstrip().startswith(("[", "{")) else _read_input(argument))
    except messages.Malformed as error:
        raise InputError(f"--tools: give a JSON list of functions; {error}") from None


def _sampling(args: Namespace) -> JsonDict:
    """Return the sampling settings that were given as flags."""
    return {key: value for key in SamplingConfig.model_fields if (value := getattr(args, key)) is not None}


@contextmanager
def _on_ctrl_c(handler: Callable[..., object]) -> Iterator[None]:
    previous = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def _typed_lines() -> Iterator[str]:
    """Yield the user's lines until Ctrl-D. Ctrl-C drops the current line or, if that is empty, ends the chat."""
    log.info("Ctrl-C ends a reply, and Ctrl-D the conversation")
    while True:
        try:
            with _on_ctrl_c(signal.default_int_handler):
                line = input("> ")
            yield line
        except (EOFError, KeyboardInterrupt) as error:
            print(file=sys.stderr)
            if isinstance(error, EOFError) or not readline.get_line_buffer().strip():
                return


def _converse(session: ChatSession, output: TextIO) -> None:
    """Reply to each line of standard input. In a terminal, a message that is refused does not end the conversation."""
    is_terminal = sys.stdin.isatty()
    lines = _typed_lines() if is_terminal else sys.stdin
    pressed = threading.Event()
    for line in lines:
        if not (message := line.removeprefix("\ufeff").strip()):
            continue
        pressed.clear()
        try:
            with _on_ctrl_c(lambda *_: pressed.set()):  # so that no forward pass is left half done
                for piece in session.reply(message, lambda: not pressed.is_set()):
                    print(printable(piece), end="", file=output, flush=True)
        except InputError as error:
            if not is_terminal:
                raise
            log.error("%s", error)
            continue
        print("\n" if is_terminal else "", file=output, flush=True)
        for note in session.notes:
            log.warning("%s", note)
        if pressed.is_set() and not is_terminal:
            raise Interrupted("SIGINT")


def chat(args: Namespace, show: Show) -> None:
    """Hold a conversation. Under `--json`, the replies stream to standard error, and the turns are shown at the end."""
    session = ChatSession(_load_model(args), args.system, _sampling(args))
    _converse(session, sys.stderr if args.json else args.stdout)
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
    found = messages.find_calls(completion) if tools else []
    calls = [{"name": call.name, "arguments": call.arguments} for call in found]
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
    from ...tasks.export import push  # only this command needs the Hub's client

    repo = push.Repo(args.push, public=args.public) if args.push else None
    model = _load_model(args, "cpu")
    if args.format == "gguf":
        from ...tasks.export import gguf  # this imports transformers

        paths, fidelity = gguf.export(model, folder, args.dtype)
    else:
        written = huggingface.export(model, folder, merge=args.merge, dtype=args.dtype)
        assert written.fidelity is not None
        paths, fidelity = huggingface.files_in(folder), written.fidelity
    weights = model.metadata.run
    args.context = {"export": str(folder), "files": list(map(str, paths.values()))}
    args.context |= weights.model_dump(exclude_unset=True) | {"check": fidelity.model_dump() | {"kept": fidelity.kept}}
    what = f"{weights.name} at step {weights.step:,}" if weights.uid else Path(weights.name).name
    text = f"{what} is in {next(iter(paths.values())) if args.format == 'gguf' else folder}"
    url = repo.upload(paths, what) if repo else None
    text += f", and at {url}" if url else ""
    if fidelity.kept is not None:
        text += f"\nIn {fidelity.dtype}, it keeps {fidelity.kept:.1%} of what was learnt"
    show(args.context | {"url": url}, text)
