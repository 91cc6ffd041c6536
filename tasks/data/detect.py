"""Detecting what some files hold, for `init` and `eval --data`: the task, and the source's keys that read them."""

import re
from collections import Counter, deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ...errors import InputError
from ...modeling.chat.messages import parse_literal
from ...recipes.fields import JsonDict
from ...recipes.schema import Recipe
from ...storage import files
from ...storage.workspace import Workspace
from .filters import language
from .read import archives, readers
from .read.aligned_members import NOT_ALIGNED, side_of
from .read.dataset_folders import HeldOutNameWarning, describe_held_out_names, describe_left_out, split_of
from .read.formats.delimited import LooksQuoted
from .read.listing import Listing, list_source
from .read.rows import Row, find_column
from .read.streams import describe_ending
from .sample import spread_rows, tolerated_bad_rows
from .task_formats.base import BadRow, Dropped, decoded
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
_FIRST_MEMBERS = 100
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
    """The language of nearly all of its text, if there is one."""
    notes: list[str] = field(default_factory=list)
    """What is left out, and what had to be decided."""

    @property
    def notes_for_scoring(self) -> list[str]:
        """The notes that also hold where the files are not trained on."""
        return [note for note in self.notes if not isinstance(note, HeldOutNameWarning)]


_Guess = tuple[dict[str, str], str]
"""The keys with which a source reads a table for some task, and a summary of the rows."""


class _Table:
    """The first rows of a source's files, as the keys in `entry` read them."""

    def __init__(self, entry: JsonDict, workspace: Workspace) -> None:
        self.entry = entry
        self.listing = _list_entry(entry, workspace)
        self.notes = list(self.listing.notes)
        try:
            _read_small_files_whole(self.listing, workspace)
            named_rows = spread_rows(self.listing, workspace, self.notes)
        except LooksQuoted:
            self.entry = entry | {"quoting": True}
            self.listing = _list_entry(self.entry, workspace)
            self.notes.append("its cells look quoted, so it has `quoting: true`")
            named_rows = spread_rows(self.listing, workspace, self.notes)
        self.source = self.listing.source
        self.rows = [row for _, row in named_rows if not row.problem]
        self.row_files = [name for name, row in named_rows if not row.problem]
        problems = [f"{name}, line {row.line}: {row.problem}" for name, row in named_rows if row.is_bad]
        if problems and (not self.rows or len(problems) > tolerated_bad_rows(self.source, len(named_rows))):
            raise InputError(problems[0])
        self.columns = self._prose_columns()

    def _prose_columns(self) -> dict[str, list[str]]:
        """Return the texts of each column that holds prose, and not ids, addresses or JSON."""
        columns: dict[str, list[str]] = {}
        for row in self.rows:
            for name, cell in with_languages(row).flat_cells().items():
                with suppress(BadRow):
                    if isinstance(text := decoded(cell, name, self.source), str) and text.strip():
                        columns.setdefault(name, []).append(text)
        has_pages = any(row.address for row in self.rows)  # then the other columns only describe the pages
        return {
            name: texts for name, texts in columns.items() if name == "text" or (not has_pages and _is_prose(texts))
        }

    def chars(self, column: str) -> int:
        return sum(map(len, self.columns.get(column, [])))

    def note_unused(self, columns: list[str]) -> None:
        if columns:
            self.notes.append(f"text that is not used: {_quoted(columns[:20])}")

    def lacks_header(self) -> bool:
        """Whether the files are CSV or TSV, and their first row has a sentence in it and no known column's name."""
        formats = {describe_ending(name).format for name in self.row_files}
        is_delimited = (
            formats <= {"csv", "tsv"} if self.source.format == "auto" else self.source.format in ("csv", "tsv")
        )
        names = list(self.rows[0].cells) if self.rows else []
        has_known_name = any(name.strip().lower() in ("text", *KNOWN_COLUMNS) for name in names)
        return is_delimited and not has_known_name and (not names or any(map(_SENTENCE.fullmatch, names)))

    def is_tab_separated_text(self) -> bool:
        """Whether the files are plain text in which nearly every line has the same few tabs, with text around them."""
        if self.source.format != "auto" or not all(row.is_plain_text for row in self.rows):
            return False
        lines = [line.strip() for row in self.rows for line in row.cells["text"][: 2**16].split("\n")[:-1]]
        tab_counts = Counter(line.count("\t") for line in lines if line)
        return any(1 <= tabs <= 3 and count >= 0.9 * tab_counts.total() for tabs, count in tab_counts.items())


def _list_entry(entry: JsonDict, workspace: Workspace) -> Listing:
    """Validate one entry of `data.sources`, and list its files."""
    tree = {"name": "init", "task": "translation" if "target" in entry else "lm", "data": {"sources": [entry]}}
    recipe = Recipe.checked(tree, origin=entry.get("files") or entry["source"]).fit_to_store()
    return list_source(recipe.data.sources[0], recipe.folder, workspace)


def _read_small_files_whole(listing: Listing, workspace: Workspace) -> None:
    """Read up to 32 MB of local CSV, TSV and text files to their ends: a quote or another encoding may show late."""
    budget = _READ_WHOLE_BYTES
    if not listing.has_remote_files:
        for file in islice(listing.files(workspace), 1000):
            if file.format in ("csv", "tsv", "text") and (budget := budget - file.text_size) >= 0:
                deque(readers.read_rows(file, listing.source, []), maxlen=0)


def _read_table(entry: JsonDict, workspace: Workspace) -> _Table:
    table = _Table(entry, workspace)
    if table.lacks_header():
        table = _Table(table.entry | {"header": False}, workspace)
        table.notes.append("its first row looks like data, so it has `header: false`")
    return table


def _is_prose(texts: list[str]) -> bool:
    ids_and_json = sum(bool(_IDENTIFIER.fullmatch(text)) or parse_literal(text) is not text for text in texts)
    return ids_and_json <= len(texts) / 2


def _quoted(columns: Sequence[str]) -> str:
    return ", ".join(f"`{name}`" for name in columns)


def _count_languages(texts: Sequence[str]) -> Counter[str | None]:
    """Count the languages of a sample of the texts. One too short to tell counts under None."""
    detected = map(language.detect, texts[:: 1 + len(texts) // _LANGUAGE_ROWS])
    return Counter(code if probability >= _LANGUAGE_PROBABILITY else None for code, probability in detected)


def _describe_languages(texts: Sequence[str]) -> str:
    """Return the texts' main languages, as the end of a summary."""
    languages = _count_languages(texts)
    known = languages.total() - languages[None]
    shares = [(code, count / known) for code, count in languages.most_common(6) if code]
    named = [code if share >= 0.9 else f"{code} ({share:.0%})" for code, share in shares if share >= 0.05]
    return f", in {', '.join(named)}" if named else ""


def _describe_side(name: str, sentences: Sequence[str]) -> tuple[str, str | None]:
    """Return a side's name, with its language if that is clear, and its likeliest language."""
    code, probability = language.detect(" ".join(sentences[:_LANGUAGE_ROWS]))  # each alone may be too short to tell
    return f"{name} ({code})" if probability >= _LANGUAGE_PROBABILITY else name, code


def _find_conversations(table: _Table, is_asked: bool) -> _Guess | None:
    """Take the rows as conversations if most of them are. If asked, any two columns are a prompt and its reply."""
    readable: list[Row] = []
    texts = []
    error = None  # of the first row that is surely meant as a conversation
    for name, row in zip(table.row_files, table.rows, strict=True):
        try:
            conversation, _, _ = read_conversation(row, table.source)
            if len(readable) < _LANGUAGE_ROWS:
                texts.append(" ".join(turn.text for turn in conversation.turns))
        except BadRow as bad:
            if bad.column in ("messages", "conversations"):
                error = error or f"{name}, line {row.line}: {bad.text}. To train on another column, give --task lm"
            continue
        except Dropped:  # a conversation all the same
            pass
        readable.append(row)
    if len(readable) > len(table.rows) / 2:
        if not is_asked and _has_preferences(table):
            table.notes.append("it has rejected replies too, which `--task dpo --base MODEL` learns from")
        columns = _quoted(list(readable[0].cells)[:8])
        return {}, f"conversations in the columns {columns}{_describe_languages(texts)}"
    if error:
        raise InputError(error)
    if is_asked and len(table.columns) == 2:
        prompt, response = table.columns
        return {"prompt": prompt, "response": response}, f"prompts in `{prompt}`, and replies in `{response}`"
    return None


def _find_preferences(table: _Table, is_asked: bool) -> _Guess | None:
    """Take the rows as preferences only if asked: they make instruction data too, and need a model to start from."""
    if is_asked and _has_preferences(table):
        return {}, f"chosen and rejected replies, in the columns {_quoted(list(table.rows[0].cells)[:8])}"
    return None


def _has_preferences(table: _Table) -> bool:
    readable = 0
    for row in table.rows:
        with suppress(Dropped):
            for side in preference_columns(row, table.source):
                read_conversation(row, table.source, side)
            readable += 1
    return readable > len(table.rows) / 2


def _sides_by_name(columns: Collection[str]) -> list[str]:
    """Return two columns that are named for two languages, or as a source and a target. Else return none."""
    by_language: dict[str | None, str] = {}
    for name in filter(language.is_language_code, columns):
        by_language.setdefault(language.standard_code(name), name)
    names = list(by_language.values())
    if len(names) > 2:
        names.sort(key=lambda name: name.lower() in _ALSO_WORDS)
    if len(names) >= 2:
        return names[:2]
    for source_name, target_name in _PAIR_COLUMNS:
        if (source := find_column(source_name, columns)) and (target := find_column(target_name, columns)):
            return [source, target]
    return []


def _find_pairs(table: _Table, is_asked: bool) -> _Guess | None:
    """Take two columns whose names show a pair, or else two of like size that are in two languages."""
    columns = table.columns
    if find_column("text", columns) and not is_asked:
        return None
    named_sides = _sides_by_name(columns)
    has_two_sides = len(columns) == 2 or (len(columns) > 2 and table.source.header is False)
    if not named_sides and not has_two_sides:
        return None
    source, target = sides = named_sides or list(columns)[:2]
    source_label, source_language = _describe_side(f"`{source}`", columns[source])
    target_label, target_language = _describe_side(f"`{target}`", columns[target])
    smaller, larger = sorted(map(table.chars, sides))
    if not (named_sides or is_asked) and (source_language == target_language or larger > 4 * smaller):
        return None
    others = [name for name in columns if name not in sides]
    # `translation.en` and `en-US` are other names for the side `en`.
    table.note_unused([name for name in others if name.rpartition(".")[2].split("-")[0] not in sides])
    return {"source": source, "target": target}, f"sentence pairs, from the column {source_label} to {target_label}"


def _find_text(table: _Table, is_asked: bool) -> _Guess | None:
    """Take the column `text`, or else the one with the most characters."""
    if not table.columns:
        return None
    column = find_column("text", table.columns) or max(table.columns, key=table.chars)
    texts = table.columns[column]
    files_with_it = {name for name, row in zip(table.row_files, table.rows, strict=True) if row.has(column)}
    if lacking := set(table.row_files) - files_with_it:
        raise InputError(f"{min(lacking)} has no column {column!r}, as the files beside it have; give it by itself")
    lists = [name for name, cell in table.rows[0].cells.items() if cell and isinstance(cell, list)]
    table.note_unused([name for name in (*table.columns, *lists) if name != column])
    if not table.rows[0].page_bytes and sum(map(has_markup, texts)) > len(texts) / 2:
        table.notes.append(MARKUP_WARNING)
    where = "" if all(row.is_plain_text for row in table.rows) else f" in the column `{column}`"
    keys = {} if find_column("text", [column]) else {"text": column}
    return keys, f"text{where}{_describe_languages(texts)}"


# In the order in which they are tried. Each takes a table, and whether the user asked for its task.
_FINDERS = {"sft": _find_conversations, "dpo": _find_preferences, "translation": _find_pairs, "lm": _find_text}


def _aligned_in_archive(entry: JsonDict, workspace: Workspace) -> dict[str, str]:
    """Return `source` and `target` if the entry's first file is an archive of files such as `a.de` and `a.en`."""
    listing = _list_entry(entry, workspace)
    if not describe_ending(next(iter(listing.urls.values()))).archive:
        return {}
    languages_by_stem: dict[str, list[str]] = {}
    for path in islice(archives.member_paths(next(listing.files(workspace)), listing.source), _FIRST_MEMBERS):
        file_format = describe_ending(path).format
        if file_format not in (None, "text"):
            break
        stem, code = side_of(path)
        if not file_format and "." in stem and language.is_language_code(code):
            languages = languages_by_stem.setdefault(stem, [])
            languages.append(code)
            if len(languages) == 2:
                return dict(zip(("source", "target"), sorted(languages), strict=True))
    return {}


def _detect_source(entry: JsonDict, workspace: Workspace, asked_task: str | None) -> Detected:
    """Return the first task that a source's rows suit, with the keys that read them."""
    if asked_task in (None, "translation") and "format" not in entry:
        entry = entry | _aligned_in_archive(entry, workspace)
    table = _read_table(entry, workspace)
    for task in [asked_task] if asked_task else _FINDERS:
        candidate = table
        if task != "lm" and table.is_tab_separated_text():
            candidate = _read_table(table.entry | {"format": "tsv"}, workspace)
        if candidate.rows and (guess := _FINDERS[task](candidate, asked_task is not None)):
            break
    else:
        names = list(table.rows[0].flat_cells())[:20] if table.rows else []
        where = f" in its columns {', '.join(map(repr, names))}" if names else ""
        problem = f"has nothing for `--task {asked_task}`" if names and asked_task else "holds no text"
        raise InputError(f"{entry['files']} {problem}{where}")
    columns, summary = guess
    are_numbered = candidate.entry.get("header") is False
    keys = {key: int(column) if are_numbered else column for key, column in columns.items()}
    column = columns.get("text") or find_column("text", table.columns) or ""
    file_bytes = sum(file.text_size for file in table.listing.files(workspace))
    page_bytes = sum(row.page_bytes for row in table.rows)
    text_share = min(1, table.chars(column) / page_bytes) if page_bytes else 1  # most of a web page is markup
    languages = _count_languages(table.columns.get(column, []))
    code = next((code for code, count in languages.items() if count >= 0.9 * languages.total()), None)
    return Detected(task, candidate.entry | keys, summary, round(file_bytes * text_share), code, candidate.notes)


def source_name(path: str) -> str:
    """Return a name for a source: the last part of its path that is no wildcard, without extensions."""
    parts = [part for part in Path(path).parts if re.match(r"[^*.]*\w", part)]
    return files.slug(parts[-1].split(".")[0]) if parts else "text"


def _split_by_language(path: str) -> list[str]:
    """Return a folder's subfolders if it holds nothing else and all are named for languages, as `de/` and `en/`."""
    children = sorted(Path(path).glob("[!.]*")) if Path(path).is_dir() else []
    are_languages = all(child.is_dir() and language.is_language_code(child.name) for child in children)
    return [str(child) for child in children] if are_languages and len(children) > 1 else [path]


def _read_aligned(entry: JsonDict, workspace: Workspace) -> tuple[Detected, bool]:
    """Read two aligned files to their ends. Return their source, and whether they have lines in two languages."""
    listing = _list_entry(entry, workspace)
    pairs = [list(row.cells.values()) for _, row in spread_rows(listing, workspace, [])]
    deque(readers.read_rows(next(listing.files(workspace)), listing.source, []), maxlen=0)
    source_label, source_language = _describe_side(entry["source"], [pair[0] for pair in pairs])
    target_label, target_language = _describe_side(entry["target"], [pair[1] for pair in pairs])
    is_parallel = len(pairs) >= _MIN_ALIGNED_LINES and source_language != target_language
    return Detected("translation", entry, f"aligned lines, from {source_label} to {target_label}"), is_parallel


def _aligned_by_ending(paths: Sequence[str], workspace: Workspace, settings: JsonDict) -> list[Detected]:
    """Return a source for each two files such as `train.de` and `train.en`, among the paths or in the one folder."""
    in_folder = len(paths) == 1 and Path(paths[0]).is_dir()
    candidates = [str(path) for path in sorted(Path(paths[0]).glob("[!.]*"))] if in_folder else paths
    by_stem: dict[str, dict[str, str]] = {}  # each file, by its stem and then by its language
    for path in candidates:
        match = _NAMED_BY_LANGUAGE.fullmatch(path)
        if match and language.is_language_code(match[2]) and not describe_ending(path).is_known:
            by_stem.setdefault(match[1], {})[match[2]] = path
    codes = list(next(iter(by_stem.values()), {}))  # the first stem's languages set the direction
    pairs = {stem: [sides[code] for code in codes] for stem, sides in by_stem.items() if set(sides) == set(codes)}
    others = set(candidates).difference(*pairs.values())
    # OPUS adds files of the same stem, which say where each line is from.
    unrelated = [path for path in others if path.rpartition(".")[0] not in pairs]
    if len(codes) != 2 or (others and not in_folder) or len(unrelated) > 2 * len(pairs):
        return []
    splits = {stem: split_of(Path(stem).name) or "train" for stem in pairs}
    sources = []
    for stem, (source, target) in pairs.items():
        name = files.slug(Path(stem).name) if len(pairs) > 1 else "pairs"
        entry = {"name": name, "source": source, "target": target, **settings}
        if splits[stem] != "train" and "train" in splits.values():
            entry["split"] = splits[stem]
        sources.append(_read_aligned(entry, workspace)[0])
    sources[0].notes += describe_left_out(paths[0], dict.fromkeys(others, NOT_ALIGNED))
    return sources


def _detect_aligned(paths: Sequence[str], workspace: Workspace, is_asked: bool, settings: JsonDict) -> list[Detected]:
    """Return the sources if the paths are line-aligned files, and else none."""
    if "format" in settings and not is_asked:  # such as source code, where `.pl` and `.cs` are no languages
        return []
    if sources := _aligned_by_ending(paths, workspace, settings):
        return sources
    endings = list(map(describe_ending, paths))
    if len(paths) != 2 or any(ending.archive or ending.format not in (None, "text") for ending in endings):
        return []
    entry = {"name": "pairs", "source": paths[0], "target": paths[1], **settings}
    if is_asked:
        return [_read_aligned(entry, workspace)[0]]
    if all(Path(path).is_file() for path in paths):
        with suppress(InputError):  # two texts of different lengths
            detected, is_parallel = _read_aligned(entry, workspace)
            return [detected] if is_parallel else []
    return []


def detect(paths: Sequence[str], workspace: Workspace, task: str | None, **settings: Any) -> list[Detected]:
    """Return a source for each path, or for each two aligned files, with `settings` added. All are of one task."""
    if task in (None, "translation") and (sources := _detect_aligned(paths, workspace, task is not None, settings)):
        return sources
    sources = []
    for path in chain.from_iterable(map(_split_by_language, paths)):
        name = source_name(path)
        if any(other.entry["name"] == name for other in sources):
            name = f"{name}-{len(sources) + 1}"
        sources.append(_detect_source({"name": name, "files": path, **settings}, workspace, task))
    first = sources[0]
    first.notes += describe_held_out_names(paths, "train")
    for other in sources:
        if other.task != first.task:
            raise InputError(
                f"{first.entry['files']} holds {first.summary}, and {other.entry['files']} {other.summary}. "
                "A recipe has one task: give the files of one, or --task"
            )
    return sources
