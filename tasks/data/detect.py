"""What some files hold: the task, and the keys with which a source reads them. It is for `init` and `eval --data`."""

import re
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice, permutations
from pathlib import Path
from typing import Any

from ...errors import InputError
from ...modeling.chat.messages import parse_literal
from ...recipes.fields import JsonDict
from ...recipes.schema import Recipe
from ...recipes.tasks import TASKS
from ...storage import files
from ...storage.workspace import Workspace
from .filters import language
from .read import readers
from .read.dataset_folders import HeldOutNameWarning, describe_held_out_names, describe_left_out, split_of
from .read.formats.delimited import LooksQuoted
from .read.listing import Listing, list_source
from .read.rows import TOLERATED_BAD_ROWS, Row, find_column
from .read.streams import describe_ending, is_remote
from .sample import spread_rows
from .task_formats.base import BadRow, Dropped, decoded, why_bad
from .task_formats.conversations import KNOWN_COLUMNS, preference_columns, read_conversation
from .task_formats.lm import MARKUP_WARNING, has_markup
from .task_formats.translation import with_languages

_PAIR_COLUMNS = [("source", "target"), ("src", "tgt"), ("src", "trg"), ("source_text", "target_text")]
_IDENTIFIER = re.compile(r"[\W\d_]*|[!-~]*\d[!-~]*|https?://\S+")
_SENTENCE = re.compile(r"(\S+\s+){4}.*|.*\w[.!?。？।]", re.S)
_NAMED_BY_LANGUAGE = re.compile(r"(.+)\.([\w-]+?)(\.gz|\.bz2|\.xz|\.zst)?")
_LANGUAGE_ROWS = 200
_LANGUAGE_PROBABILITY = 0.5
_MIN_ALIGNED_LINES = 3
_READ_WHOLE_BYTES = 2**25
_ALSO_WORDS = ("id", "no", "to", "idx", "src")  # language codes that mostly mean something else as a column's name


@dataclass
class Detected:
    """An entry of `data.sources`, with what was found in its files."""

    task: str
    entry: JsonDict
    summary: str
    """What the rows are, such as `text in the column `body``."""
    text_bytes: int = 0
    language: str | None = None
    """That of nearly all of its text."""
    notes: list[str] = field(default_factory=list)
    """What is left out, and what had to be decided."""

    @property
    def notes_for_scoring(self) -> list[str]:
        """The notes that also hold where the files are not trained on."""
        return [note for note in self.notes if not isinstance(note, HeldOutNameWarning)]


class _Table:
    """The first rows of a source's files, as the keys in `entry` read them."""

    def __init__(self, entry: JsonDict, workspace: Workspace) -> None:
        self.entry = entry
        self.listing = _list(entry, workspace)
        self.notes = list(self.listing.notes)
        try:
            _read_to_the_end(self.listing, workspace)
            named_rows = spread_rows(self.listing, workspace, self.notes)
        except LooksQuoted:
            self.entry = entry | {"quoting": True}
            self.listing = _list(self.entry, workspace)
            self.notes.append("its cells look quoted, so it has `quoting: true`")
            named_rows = spread_rows(self.listing, workspace, self.notes)
        self.source = self.listing.source
        self.rows = [(name, row) for name, row in named_rows if not row.problem]
        problems = [f"{name}, line {row.line}: {row.problem}" for name, row in named_rows if row.is_bad]
        tolerated = max(TOLERATED_BAD_ROWS, self.source.max_bad_share * len(named_rows))
        if problems and (not self.rows or len(problems) > tolerated):
            raise InputError(problems[0])
        self.columns: dict[str, list[str]] = {}
        """The texts of each column that holds prose, and not ids, addresses or JSON."""
        for _, row in self.rows:
            for name, cell in with_languages(row).flat_cells().items():
                with suppress(BadRow):
                    if isinstance(text := decoded(cell, name, self.source), str) and text.strip():
                        self.columns.setdefault(name, []).append(text)
        has_pages = any(row.address for _, row in self.rows)  # whose other columns are about them
        prose = (name for name, texts in self.columns.items() if name == "text" or (not has_pages and _is_prose(texts)))
        self.columns = {name: self.columns[name] for name in prose}

    def text_share(self, column: str) -> float:
        """Return how much of the files is text: all, unless they hold pages."""
        page_bytes = sum(row.page_bytes for _, row in self.rows)
        return min(1, sum(map(len, self.columns.get(column, []))) / page_bytes) if page_bytes else 1

    @property
    def is_delimited(self) -> bool:
        formats = {describe_ending(name).format for name, _ in self.rows}
        return (formats if self.source.format == "auto" else {self.source.format}) <= {"csv", "tsv"}


def _read_to_the_end(listing: Listing, workspace: Workspace) -> None:
    """Read the first 32 MB of local CSV, TSV and text files whole: a quote or another encoding may first show late."""
    budget = _READ_WHOLE_BYTES
    if not any(map(is_remote, listing.urls.values())):
        for file in islice(listing.files(workspace), 1000):
            if file.format in ("csv", "tsv", "text") and (budget := budget - file.text_size) >= 0:
                deque(readers.read_rows(file, listing.source, []), maxlen=0)


def _is_prose(texts: list[str]) -> bool:
    others = sum(bool(_IDENTIFIER.fullmatch(text)) or parse_literal(text) is not text for text in texts)
    return others <= len(texts) / 2


def _list(entry: JsonDict, workspace: Workspace) -> Listing:
    """Validate one entry of `data.sources`, and list its files."""
    task = next(name for name, spec in TASKS.items() if spec.reads_pairs == ("target" in entry))
    origin = entry.get("files") or entry["source"]
    recipe = Recipe.checked({"name": "init", "task": task, "data": {"sources": [entry]}}, origin=origin)
    return list_source(recipe.data.sources[0], recipe.folder, workspace)


def _languages(texts: Sequence[str]) -> Counter[str | None]:
    """Count the languages of a sample of the texts. One too short to tell counts under None."""
    detected = map(language.detect, texts[:: 1 + len(texts) // _LANGUAGE_ROWS])
    return Counter(code if probability >= _LANGUAGE_PROBABILITY else None for code, probability in detected)


def _language_of(texts: Sequence[str]) -> str | None:
    """Return the language of some sentences, taken together: each alone may be too short to tell."""
    return language.detect(" ".join(texts[:_LANGUAGE_ROWS]))[0]


def _with_language(name: str, texts: Sequence[str]) -> str:
    """Return a column's or a file's name, and the language of its sentences if that is clear."""
    code, probability = language.detect(" ".join(texts[:_LANGUAGE_ROWS]))
    return f"{name} ({code})" if probability >= _LANGUAGE_PROBABILITY else name


def _describe_languages(languages: Counter[str | None]) -> str:
    known = languages.total() - languages[None]
    shares = [(code, count / known) for code, count in languages.most_common(6) if code]
    named = [code if share >= 0.9 else f"{code} ({share:.0%})" for code, share in shares if share >= 0.05]
    return f", in {', '.join(named)}" if named else ""


def _find_conversations(table: _Table, is_asked: bool) -> tuple[JsonDict, str] | None:
    problems = [why_bad(partial(read_conversation, row, table.source)) for _, row in table.rows]
    readable = [row for (_, row), problem in zip(table.rows, problems, strict=True) if not problem]
    if len(readable) > len(table.rows) / 2:
        texts = []
        for row in readable[:_LANGUAGE_ROWS]:
            with suppress(Dropped):
                texts.append(" ".join(turn.text for turn in read_conversation(row, table.source)[0].turns))
        if not is_asked and _has_preferences(table):
            table.notes.append("it has rejected replies too, which `--task dpo --base MODEL` learns from")
        columns = _column_names(readable[0])
        return {}, f"conversations in the columns {columns}{_describe_languages(_languages(texts))}"
    for (name, row), problem in zip(table.rows, problems, strict=True):
        if problem and problem.startswith(("`messages`", "`conversations`")):  # it is meant as one
            raise InputError(f"{name}, line {row.line}: {problem}. To train on another column, give --task lm")
    if is_asked and len(table.columns) == 2:
        prompt, response = table.columns
        return {"prompt": prompt, "response": response}, f"prompts in `{prompt}`, and replies in `{response}`"
    return None


def _find_preferences(table: _Table, is_asked: bool) -> tuple[JsonDict, str] | None:
    """Only if asked: they make instruction data too, and need a model to start from."""
    if is_asked and _has_preferences(table):
        return {}, f"chosen and rejected replies, in the columns {_column_names(table.rows[0][1])}"
    return None


def _has_preferences(table: _Table) -> bool:
    readable = 0
    for _, row in table.rows:
        with suppress(Dropped):
            readable += all(
                read_conversation(row, table.source, side) for side in preference_columns(row, table.source)
            )
    return readable > len(table.rows) / 2


def _column_names(row: Row) -> str:
    return ", ".join(f"`{name}`" for name in list(row.cells)[:8])


def _find_pairs(table: _Table, is_asked: bool) -> tuple[JsonDict, str] | None:
    """Take two columns that are named for languages, or as a source and a target, or that are in two languages."""
    columns = table.columns
    if find_column("text", columns) and not is_asked:
        return None
    by_language = {language.standard_code(name): name for name in reversed(columns) if language.is_language_code(name)}
    named = ([find_column(name, columns) for name in pair] for pair in _PAIR_COLUMNS)
    coded = [name for name in columns if name in by_language.values()]
    sides = sorted(coded, key=lambda name: len(coded) > 2 and name.lower() in _ALSO_WORDS)[:2]
    sides = sides if len(sides) == 2 else next((list(filter(None, pair)) for pair in named if all(pair)), [])
    if not sides and len(columns) >= 2 and (len(columns) == 2 or table.source.header is False):
        sides = list(columns)[:2]
        sizes = sorted(sum(map(len, columns[name])) for name in sides)
        if not is_asked and (len({_language_of(columns[name]) for name in sides}) == 1 or sizes[1] > 4 * sizes[0]):
            return None
    if not sides:
        return None
    first, second = (_with_language(f"`{name}`", columns[name]) for name in sides)
    if others := [name for name in columns if name not in sides and name.rpartition(".")[2].split("-")[0] not in sides]:
        table.notes.append(f"text that is not used: {', '.join(f'`{name}`' for name in others[:20])}")
    return {"source": sides[0], "target": sides[1]}, f"sentence pairs, from the column {first} to {second}"


def _find_text(table: _Table, is_asked: bool) -> tuple[JsonDict, str] | None:
    """Take the column `text`, or else the one with the most characters."""
    columns = table.columns
    if not columns:
        return None
    column = find_column("text", columns) or max(columns, key=lambda name: sum(map(len, columns[name])))
    if lacking := {name for name, _ in table.rows} - {name for name, row in table.rows if row.has(column)}:
        raise InputError(f"{min(lacking)} has no column {column!r}, as the files beside it have; give it by itself")
    nested = [name for name, cell in table.rows[0][1].cells.items() if cell and isinstance(cell, list)]
    if others := [name for name in (*columns, *nested) if name != column]:
        table.notes.append(f"text that is not used: {', '.join(f'`{name}`' for name in others[:20])}")
    if not table.rows[0][1].page_bytes and sum(map(has_markup, columns[column])) > len(columns[column]) / 2:
        table.notes.append(MARKUP_WARNING)
    where = "" if all(row.is_plain_text for _, row in table.rows) else f" in the column `{column}`"
    keys = {} if find_column("text", [column]) else {"text": column}
    return keys, f"text{where}{_describe_languages(_languages(columns[column]))}"


# For each task, in the order in which they are tried: from a table, and whether the user asked for that task, to the
# source's keys and a summary.
_FINDERS: dict[str, Callable[[_Table, bool], tuple[JsonDict, str] | None]] = {
    "sft": _find_conversations,
    "dpo": _find_preferences,
    "translation": _find_pairs,
    "lm": _find_text,
}


def _read_table(entry: JsonDict, workspace: Workspace) -> _Table:
    """Read the first rows. A CSV or TSV file whose first row has a sentence in it has no header."""
    table = _Table(entry, workspace)
    names = [name for _, row in table.rows[:1] for name in row.cells]
    has_known_name = not {"text", *KNOWN_COLUMNS}.isdisjoint(name.strip().lower() for name in names)
    if table.is_delimited and not has_known_name and (not names or any(map(_SENTENCE.fullmatch, names))):
        table = _Table(table.entry | {"header": False}, workspace)
        table.notes.append("its first row looks like data, so it has `header: false`")
    return table


def _as_tab_separated(table: _Table, workspace: Workspace) -> _Table | None:
    """Return plain text as TSV, if each of its first lines has the same few tabs, with text around them."""
    if not (table.rows and all(row.is_plain_text for _, row in table.rows)) or table.source.format != "auto":
        return None
    lines = [line for _, row in table.rows for line in row.cells["text"][: 2**16].split("\n")[:-1] if line.strip()]
    tabs = Counter(line.strip().count("\t") for line in lines).most_common(1)
    if tabs and 1 <= tabs[0][0] <= 3 and tabs[0][1] >= 0.9 * len(lines):
        return _read_table(table.entry | {"format": "tsv"}, workspace)
    return None


def _detect_source(entry: JsonDict, workspace: Workspace, task: str | None) -> Detected:
    table = _read_table(entry, workspace)
    for name in [task] if task else _FINDERS:
        candidate = table if "text" in TASKS[name].keys else _as_tab_separated(table, workspace) or table
        if candidate.rows and (guess := _FINDERS[name](candidate, task is not None)):
            keys = {
                key: int(value) if candidate.entry.get("header") is False else value for key, value in guess[0].items()
            }
            detected = Detected(name, candidate.entry | keys, guess[1], notes=candidate.notes)
            column = guess[0].get("text") or find_column("text", table.columns) or ""
            file_bytes = sum(file.text_size for file in table.listing.files(workspace))
            detected.text_bytes = round(file_bytes * table.text_share(column))
            languages = _languages(table.columns.get(column, []))
            detected.language = next((code for code, n in languages.items() if n >= 0.9 * languages.total()), None)
            return detected
    columns = ", ".join(repr(name) for _, row in table.rows[:1] for name in list(row.flat_cells())[:20])
    if not columns or not task:
        raise InputError(f"{entry['files']} holds no text" + f" in its columns {columns}" * bool(columns))
    raise InputError(f"{entry['files']} has nothing for `--task {task}` in its columns {columns}")


def source_name(path: str) -> str:
    """Return a name for a source: the last part of its path that is no wildcard, without extensions."""
    parts = [part for part in Path(path).parts if re.match(r"[^*.]*\w", part)]
    return files.slug(parts[-1].split(".")[0]) if parts else "text"


def _split_by_language(path: str) -> list[str]:
    """Return a folder's subfolders if it holds nothing else and all are named for languages, as `de/` and `en/`."""
    children = sorted(Path(path).glob("[!.]*")) if Path(path).is_dir() else []
    named = all(child.is_dir() and language.is_language_code(child.name) for child in children)
    return [str(child) for child in children] if named and len(children) > 1 else [path]


def _aligned(name: str, source: str, target: str, workspace: Workspace, settings: JsonDict) -> tuple[Detected, bool]:
    """Read two aligned files to their ends. Also return whether they are several lines in two languages."""
    entry = {"name": name, "source": source, "target": target, **settings}
    listing = _list(entry, workspace)
    rows = [list(row.cells.values()) for _, row in spread_rows(listing, workspace, [])]
    deque(readers.read_rows(next(listing.files(workspace)), listing.source, []), maxlen=0)
    first, second = ([row[side] for row in rows] for side in (0, 1))
    summary = f"aligned lines, from {_with_language(source, first)} to {_with_language(target, second)}"
    is_parallel = len(rows) >= _MIN_ALIGNED_LINES and _language_of(first) != _language_of(second)
    return Detected("translation", entry, summary), is_parallel


def _aligned_by_ending(paths: Sequence[str], workspace: Workspace, settings: JsonDict) -> list[Detected]:
    """Return a source for each two files such as `train.de` and `train.en`, among the paths or in the one folder."""
    in_folder = len(paths) == 1 and Path(paths[0]).is_dir()
    names = [str(path) for path in sorted(Path(paths[0]).glob("[!.]*"))] if in_folder else paths
    matches = filter(None, map(_NAMED_BY_LANGUAGE.fullmatch, names))
    by_stem: dict[str, dict[str, str]] = {}
    for match in matches:
        if language.is_language_code(match[2]) and not describe_ending(match[0]).is_known:
            by_stem.setdefault(match[1], {})[match[2]] = match[0]
    codes = list(next(iter(by_stem.values()), {}))
    pairs = {
        stem: [by_code[code] for code in codes] for stem, by_code in by_stem.items() if sorted(by_code) == sorted(codes)
    }
    others = set(names).difference(*pairs.values())
    if len(codes) != 2 or (others and not in_folder) or len(others) > 2 * len(pairs):
        return []
    splits = {stem: split_of(Path(stem).name) or "train" for stem in pairs}
    sources = []
    for stem, (source, target) in pairs.items():
        split = {"split": splits[stem]} if splits[stem] != "train" and "train" in splits.values() else {}
        name = files.slug(Path(stem).name) if len(pairs) > 1 else "pairs"
        sources.append(_aligned(name, source, target, workspace, settings | split)[0])
    sources[0].notes += describe_left_out(paths[0], dict.fromkeys(others, "as not one of two aligned files"))
    return sources


def _detect_aligned(paths: Sequence[str], workspace: Workspace, is_asked: bool, settings: JsonDict) -> list[Detected]:
    """Return the sources, if the paths are line-aligned files."""
    if "format" in settings and not is_asked:  # such as source code, where `.pl` and `.cs` are no languages
        return []
    if sources := _aligned_by_ending(paths, workspace, settings):
        return sources
    endings = list(map(describe_ending, paths))
    if len(paths) != 2 or any(ending.archive or ending.format not in (None, "text") for ending in endings):
        return []
    if is_asked:
        return [_aligned("pairs", paths[0], paths[1], workspace, settings)[0]]
    if all(Path(path).is_file() for path in paths):
        with suppress(InputError):
            detected, is_parallel = _aligned("pairs", paths[0], paths[1], workspace, settings)
            return [detected] if is_parallel else []
    return []


def detect(paths: Sequence[str], workspace: Workspace, task: str | None, **settings: Any) -> list[Detected]:
    """Return a source for each path, or for each two aligned files, with `settings` added. All are of one task."""
    if (not task or TASKS[task].reads_pairs) and (sources := _detect_aligned(paths, workspace, bool(task), settings)):
        return sources
    sources = []
    for path in chain.from_iterable(map(_split_by_language, paths)):
        name = source_name(path)
        if any(other.entry["name"] == name for other in sources):
            name = f"{name}-{len(sources) + 1}"
        sources.append(_detect_source({"name": name, "files": path, **settings}, workspace, task))
    sources[0].notes += describe_held_out_names(paths, "train")
    for one, other in permutations(sources, 2):
        if one.task != other.task:
            raise InputError(
                f"{one.entry['files']} holds {one.summary}, and {other.entry['files']} {other.summary}. "
                "A recipe has one task: give the files of one, or --task"
            )
    return sources
