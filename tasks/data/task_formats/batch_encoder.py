"""Tokenizing in bulk. `tokenizers` is the reference; the faster gigatoken is used where it gives the same ids."""

import json
import sys
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import psutil
from numpy.typing import NDArray

from ....storage.formats.tokenizer import TextTokenizer

_PROBE_TEXTS = [
    "It's   the END, isn't it?  I'LL say 1234567.89 — «naïve» cafe\u0301.\r\n\r\n\tdef f(x):\n        return x**2  \n",
    "x² ½ ﬁ Ｗide ١٢٣ مَرْحَبًا بالعالم हिन्दी में ภาษาไทย 日本語のテキスト 한국어 Привет ß İ ǅ",
    " <eos><pad> </s> <|endoftext|> 🫨👩‍👩‍👧 \u00a0\u2028\u0085\x00\x1f\ufeff\ufffd " + "=" * 70 + " " * 40,
]
_SPOT_CHECK_CHARS = 2000
# gigatoken caches every word and never evicts one, so it is started afresh once the process has grown so much.
_BYTES_PER_ENGINE = 2**28


class EncodedTexts(NamedTuple):
    """The ids of several texts end to end, and how many each text has."""

    ids: NDArray[np.uint32]
    lengths: NDArray[np.int64]


class EngineMismatch(Exception):
    """gigatoken gave other ids than the reference. What it has encoded so far must be encoded again without it."""


class BatchEncoder:
    """Encodes lists of texts. With `fast`, gigatoken is used if it passes a probe, and spot-checked on every batch."""

    def __init__(self, tokenizer: TextTokenizer, *, fast: bool = True) -> None:
        self.tokenizer = tokenizer
        self._may_be_fast = fast
        self._least_memory = sys.maxsize  # of the process, while the present gigatoken engine has been in use

    @property
    def engine(self) -> str:
        """The name of the library that `encode` uses."""
        return "gigatoken" if self._gigatoken else "tokenizers"

    @cached_property
    def _gigatoken(self) -> Any:
        """gigatoken's tokenizer. None unless this is a plain byte-level BPE, which it loads and encodes rightly."""
        if not self._may_be_fast:
            return None
        definition = json.loads(self.tokenizer.backend.to_str())
        plain_bpe = definition["model"]["type"] == "BPE" and "ByteLevel" in json.dumps(definition["pre_tokenizer"])
        if not plain_bpe or not all(token["special"] for token in definition["added_tokens"]):
            return None
        try:
            import gigatoken

            # Special tokens must stay text, and the reference does the normalising.
            engine = gigatoken.Tokenizer.from_json(json.dumps(definition | {"added_tokens": [], "normalizer": None}))
        except (ImportError, OSError, ValueError, RuntimeError):
            return None
        return engine if self._matches_reference(engine, _PROBE_TEXTS) else None

    def _matches_reference(self, engine: Any, texts: list[str]) -> bool:
        fast = self._encode_fast(engine, texts)
        reference = self._encode_reference(texts)
        return np.array_equal(fast.ids, reference.ids) and np.array_equal(fast.lengths, reference.lengths)

    def _encode_fast(self, engine: Any, texts: list[str]) -> EncodedTexts:
        if normalizer := self.tokenizer.backend.normalizer:
            texts = [normalizer.normalize_str(text) for text in texts]
        layout = engine.encode_batch(texts, parallel=False).layout
        return EncodedTexts(np.asarray(layout.content.data), np.diff(layout.offsets.data))

    def _encode_reference(self, texts: list[str]) -> EncodedTexts:
        ids = [encoding.ids for encoding in self.tokenizer.backend.encode_batch_fast(texts, add_special_tokens=False)]
        lengths = np.array([len(row) for row in ids], np.int64)
        return EncodedTexts(np.fromiter(chain.from_iterable(ids), np.uint32), lengths)

    def _restart_if_large(self) -> None:
        memory = psutil.Process().memory_info().rss
        self._least_memory = min(self._least_memory, memory)
        if memory - self._least_memory >= _BYTES_PER_ENGINE:
            del self._gigatoken
            self._least_memory = sys.maxsize

    def encode(self, texts: list[str]) -> EncodedTexts:
        """Encode the texts, with no special tokens. Raises EngineMismatch if gigatoken fails its spot check."""
        if self._gigatoken is not None:
            self._restart_if_large()
        if self._gigatoken is None:
            return self._encode_reference(texts)
        if not self._matches_reference(self._gigatoken, [texts[0][:_SPOT_CHECK_CHARS], texts[-1][-_SPOT_CHECK_CHARS:]]):
            raise EngineMismatch
        return self._encode_fast(self._gigatoken, texts)
