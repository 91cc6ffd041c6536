"""How a model is to be talked to, and the files in which transformers keeps that."""

from dataclasses import dataclass, field
from pathlib import Path

from tokenizers import processors

from ...recipes.fields import JsonDict
from .. import files
from . import tokenizer

GENERATION_FILE = "generation_config.json"
_NOT_DEFAULTS = ("bos_token_id", "eos_token_id", "pad_token_id", "transformers_version", "_from_model_config")
_TOKENIZER_SETTINGS = ("padding_side", "truncation_side")
_TRANSFORMERS_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}  # what `do_sample` alone means


def text_config(folder: Path) -> JsonDict:
    """Return a transformers model's `config.json`. For a multimodal one, the text model's keys are laid over it."""
    config: JsonDict = files.read_json(folder / "config.json", {})
    return config | (config.get("text_config") or {})


def max_positions(folder: Path) -> int | None:
    """Return the longest sequence that a transformers model takes, if its configuration says."""
    config = text_config(folder)
    return config.get("max_position_embeddings") or config.get("n_positions") or None


@dataclass(frozen=True)
class Interface:
    """All that a caller must know beside the weights and the vocabulary.

    A run reads it from the model that it starts from, its task adds to it, and each export is written from the result.
    """

    context: int = 0
    """The most tokens that the model reads at once; 0 if that is not known."""
    chat_template: str | None = None
    prefix_ids: list[int] = field(default_factory=list)
    """The tokens that go before a plain text."""
    suffix_ids: list[int] = field(default_factory=list)
    """The tokens that go after one."""
    stop_ids: list[int] = field(default_factory=list)
    generation: JsonDict = field(default_factory=dict)
    """The other entries of `generation_config.json`, such as the sampling that the model's makers advise."""
    tokenizer_settings: JsonDict = field(default_factory=dict)
    quantize: str | None = None
    """How the base was held while its adapters were trained."""

    @classmethod
    def read(cls, folder: Path | None) -> "Interface":
        """Return what a run inherits from the model in a folder. The template comes with the run's tokenizer."""
        if folder is None:
            return cls()
        generation = files.read_json(folder / GENERATION_FILE, {})
        stop_ids = generation.get("eos_token_id", text_config(folder).get("eos_token_id"))
        settings = files.read_json(folder / tokenizer.CONFIG_FILE, {})
        return cls(
            context=max_positions(folder) or 0,
            stop_ids=[stop_ids] if isinstance(stop_ids, int) else stop_ids or [],
            generation={key: own for key, own in generation.items() if key not in _NOT_DEFAULTS and own is not None},
            tokenizer_settings={key: settings[key] for key in _TOKENIZER_SETTINGS if key in settings},
        )

    @property
    def sampling(self) -> JsonDict:
        """The keys of `eval.sampling` for which the model has defaults of its own."""
        usual = _TRANSFORMERS_SAMPLING if self.generation.get("do_sample") else {}
        return usual | {key: self.generation[key] for key in (*usual, "repetition_penalty") if key in self.generation}

    def write(self, tokenizer_dir: Path, folder: Path) -> None:
        """Write the tokenizer and `generation_config.json` into an export's folder."""
        own = tokenizer.TextTokenizer(tokenizer_dir)
        stop_ids = self.stop_ids if len(self.stop_ids) > 1 else self.stop_ids[0]
        ids = {"bos_token_id": own.bos, "eos_token_id": stop_ids, "pad_token_id": own.pad}
        files.write_json(folder / GENERATION_FILE, ids | self.generation)

        prefix = [(own.backend.id_to_token(token_id), token_id) for token_id in self.prefix_ids]
        suffix = [(own.backend.id_to_token(token_id), token_id) for token_id in self.suffix_ids]
        template = [*(token for token, _ in prefix), "$A", *(token for token, _ in suffix)]
        own.backend.post_processor = processors.TemplateProcessing(template, special_tokens=prefix + suffix)
        tokenizer.save(folder, own.backend, own.special_tokens, self.chat_template, self._tokenizer_config())

    def _tokenizer_config(self) -> JsonDict:
        return self.tokenizer_settings | {"model_max_length": self.context + len(self.suffix_ids)}
