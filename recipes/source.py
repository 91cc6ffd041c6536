"""An entry of `data.sources`."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from .conditions import Condition
from .fields import Auto, Count, CountOrZero, Multiple, OneOrMany, Positive, Section, Share, Texts

FileFormat = Literal["jsonl", "json", "csv", "tsv", "parquet", "arrow", "text", "tmx", "html", "warc", "wet"]
Extractor = Literal["precise", "fast"]
PersonalDetail = Literal["email", "ip", "phone"]
LineRules = Literal["c4", "fineweb"]

_SECRET_IN_URL = re.compile(r"^https?://[^/]*@|://[^/]*:[^/]*@|://.*[?&][\w-]*(signature|token|sig|key)=(?!\$\{)", re.I)


COLUMN_KEYS = ("text", "messages", "prompt", "response", "rejected", "source", "target")
"""The keys of a source that name a column, or give its number."""


class HubConfig(Section):
    """A dataset on the Hugging Face Hub."""

    path: str
    """The dataset's name, such as `allenai/c4`."""
    config: str | None = None
    """The dataset's configuration, such as `en`."""
    split: str | None = None
    """The dataset's split to read. By default the source's own `split`, which is `train` unless it is set."""
    data_files: Texts = []  # noqa: RUF012
    """Globs of the files to read, such as `en/*.parquet`, in place of those that the dataset's card names."""
    data_dir: str | None = None
    """Read only this folder of the dataset."""
    revision: str | None = None
    """A branch, tag or commit. A run pins the commit that it first saw."""

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value


class LanguageConfig(Section):
    """Which languages to keep. `language: en` is short for `language: {keep: [en]}`."""

    keep: Annotated[Texts, Field(min_length=1)]
    """ISO 639-1 or 639-3 codes."""
    column: str | None = None
    """Read each document's language from this column, in place of detecting it. Of several, the first counts."""
    threshold: Share = 0.3
    """Drop a document whose language is detected with a lower probability."""


class ClassifierConfig(Section):
    """A [learnt filter](web.md#more-like-these), which keeps the documents that are most like some good ones."""

    like: Annotated[Texts, Field(min_length=1)]
    """The good documents or, with `label`, good and bad ones: paths, folders, globs or URLs."""
    keep: Annotated[float, Field(gt=0, le=1)] = 0.3
    """The share of the source's documents to keep."""
    label: str | None = None
    """The column of `like` that says which rows are good: true or false, or a number, of which higher is better."""
    text: str = "text"
    """The column of `like` that holds the text."""
    documents: Literal["file", "paragraph", "line"] = "file"
    """What makes a document in a plain text file of `like`."""
    encoding: str = "utf-8"
    """The character encoding of `like`."""
    extractor: Extractor | Auto = "auto"
    """What finds the text of the pages in `like`. Set it if its text column holds HTML."""


class SourceConfig(Section):
    """One body of text, with its own filters, shards and share of the mix."""

    name: Annotated[str, Field(min_length=1, max_length=100)]
    """Names the source in reports and metrics."""
    files: Texts = []  # noqa: RUF012
    """A path, folder, glob or fsspec URL, or a list of them."""
    hub: HubConfig | None = None
    """A Hub dataset to read in place of `files`."""
    format: FileFormat | Auto = "auto"
    """The format of the files, or of an archive's members. `auto` goes by each one's extension."""
    encoding: str = "utf-8"
    """The character encoding of text, JSON, CSV and TSV files. It is never guessed."""
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    """The delimiter of CSV files. By default the comma, semicolon, tab or bar next to the text column's header."""
    header: bool | None = None
    """Whether the first row of CSV or TSV names the columns, as by default. If not, give them by number, from 1."""
    quoting: bool | None = None
    """Whether cells may stand in quotes. By default they may in CSV, and a TSV file that looks quoted is refused."""
    text: str = "text"
    """The column that holds the text; `page.text` for a nested one. Case is ignored unless it tells two apart."""
    messages: str | None = None
    """For `sft` and `dpo`: the column with each conversation's turns. The usual columns are found by themselves."""
    prompt: str | None = None
    """With `response`: the column with what the user says."""
    response: str | None = None
    """With `prompt`: the column with the reply; for `dpo`, with the chosen one."""
    rejected: str | None = None
    """For `dpo`: the column with the rejected reply."""
    source: str | None = None
    """For `translation`: a file with a sentence on each line; or, beside `files` or `hub`, a column or language."""
    target: str | None = None
    """The file, column or language of the translations."""
    split: Literal["train", "validation", "test"] = "train"
    """The split that all of it goes to. Only `translation` has a `test`, and never filters held-out pairs."""
    join_bpe: bool = False
    """For `translation`: join words that were split with `@@`."""
    max_length_ratio: Annotated[float, Field(ge=1)] | None = 3.0
    """Drop a pair if one side is this many times as long as is usual in its corpus for the other side's length."""
    documents: Literal["file", "paragraph", "line"] | Auto = "auto"
    """What makes a document in a plain text file. `auto` is the file, or what a Hub dataset says."""
    extractor: Extractor | Auto = "auto"
    """What finds [a page's text](web.md#pages). `auto` is `precise` for HTML files, and `fast` for WARC."""
    where: Texts = []  # noqa: RUF012
    """[Conditions](data.md#conditions) on a row's other columns, such as `score >= 3`. All must hold."""
    max_bad_share: Share = 0.1
    """Refuse a file with a larger share of unreadable rows. Up to five are tolerated, if any row is good."""
    nfkc: bool = False
    """Normalise to Unicode NFKC."""
    collapse_whitespace: bool = False
    """Turn each run of white space, line breaks too, into one space."""
    redact: Annotated[list[PersonalDetail], OneOrMany] = []  # noqa: RUF012
    """[Replace](web.md#redaction) e-mail addresses, IP addresses or phone numbers before any text is stored."""
    truncate: Annotated[Count, Field(le=1_000_000)] | None = None
    """Cut each document to this many characters."""
    min_chars: CountOrZero = 0
    """Drop shorter documents. Blank ones are always dropped."""
    max_chars: Annotated[Count, Field(le=1_000_000)] | None = None
    """Drop longer documents."""
    language: LanguageConfig | None = None
    """Keep only these languages."""
    source_language: LanguageConfig | None = None
    """For `translation`: keep only pairs with this language on the `source` side."""
    target_language: LanguageConfig | None = None
    """For `translation`: keep only pairs with this language on the `target` side."""
    quality: bool = False
    """Drop what does not look like prose, by the Gopher quality rules."""
    repetition: bool = False
    """Drop what repeats itself, by the Gopher repetition rules."""
    filters: Texts = []  # noqa: RUF012
    """Your own filters, as `module:function`: text in, a reason to drop it or None out."""
    line_rules: Annotated[list[LineRules], OneOrMany] = []  # noqa: RUF012
    """Apply the [line rules](web.md#line-rules) of C4, of FineWeb, or of both."""
    boilerplate: bool | Annotated[int, Field(ge=2, le=1000)] = False
    """Remove the [lines that recur](web.md#boilerplate) across documents: in ten of them, or in this many."""
    classifier: ClassifierConfig | None = None
    """Keep the best share, by a classifier that is learnt from examples."""
    max_documents: Count | None = None
    """Stop once this many documents have passed the filters. [Grouped](data.md#the-cache) small files are all read."""
    eos: bool = True
    """End each document with the end token."""
    separator: str = "\n"
    """What ends each document when `eos` is false."""
    weight: Positive | None = None
    """Weight in the mixture of tokens (`lm`), conversations or batches. Give all sources one, or none."""
    repeat: Multiple = 1
    """With no weights, a source's share is its size times this."""

    @field_validator("language", "source_language", "target_language", mode="before")
    @classmethod
    def _short_language(cls, value: Any) -> Any:
        return {"keep": value} if isinstance(value, str | list) else value

    @field_validator(*COLUMN_KEYS, mode="before")
    @classmethod
    def _column_number(cls, value: Any) -> Any:
        if type(value) is int and value < 1:
            raise ValueError("columns are numbered from 1")
        return str(value) if type(value) is int else value

    @field_validator("redact", "line_rules")
    @classmethod
    def _in_any_order(cls, names: list[str]) -> list[str]:
        return sorted(set(names))

    @field_validator("where")
    @classmethod
    def _valid_conditions(cls, conditions: list[str]) -> list[str]:
        return [Condition.parse(condition).written for condition in conditions]

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except LookupError:
            raise ValueError(f"no encoding is called {encoding!r}; common ones are utf-8, utf-16 and cp1252") from None
        return encoding

    @field_validator("files", "source", "target")
    @classmethod
    def _no_secrets(cls, value: list[str] | str | None) -> list[str] | str | None:
        urls = value if isinstance(value, list) else [value or ""]
        if any(map(_SECRET_IN_URL.search, urls)):
            raise ValueError("a URL holds a secret, which would be stored; take it from the environment: ?key=${KEY}")
        return value

    @property
    def is_aligned_files(self) -> bool:
        """Whether `source` and `target` name two line-aligned files, and not two columns."""
        return self.source is not None and not self.files and not self.hub

    @property
    def locations(self) -> list[str]:
        """The paths, globs and URLs that it reads."""
        return [str(self.source), str(self.target)] if self.is_aligned_files else self.files

    @property
    def languages(self) -> list[LanguageConfig]:
        """The language filters that are set."""
        return [language for language in (self.language, self.source_language, self.target_language) if language]

    def like_source(self) -> "SourceConfig | None":
        """Return the classifier's examples as a source, whose text is normalised and redacted as this one's is."""
        if not self.classifier:
            return None
        reading_keys = self.classifier.model_dump(include={"text", "documents", "encoding", "extractor"})
        shared = self.model_dump(include={"name", "nfkc", "collapse_whitespace", "redact"})
        return SourceConfig(files=self.classifier.like, **reading_keys, **shared)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self.like_source()
        if self.collapse_whitespace and (self.boilerplate or self.line_rules):
            raise ValueError("`collapse_whitespace` leaves no lines for `boilerplate` or `line_rules` to judge")
        if (self.source is None) != (self.target is None):
            raise ValueError("`source` and `target` go together")
        if any(language and language.column for language in (self.source_language, self.target_language)):
            raise ValueError("the languages of a pair are detected, and take no `column`")
        if bool(self.files) == bool(self.hub) and not self.is_aligned_files:
            raise ValueError("give either `files` or `hub`")
        if (self.prompt is None) != (self.response is None) or (self.prompt and self.messages):
            raise ValueError("give either `messages`, or both `prompt` and `response`")
        if self.weight is not None and self.repeat != 1:
            raise ValueError("`repeat` has no effect beside `weight`; give one of them")
        return self
