"""Trying a new GGUF file in llama.cpp itself, where that is installed."""

import logging
import os
import shutil
import subprocess
from pathlib import Path

import gguf
import torch

from ....modeling.inference import TrainedModel
from ..fidelity import require_rounding

log = logging.getLogger(__name__)

_PROGRAM = "llama-results"  # it writes a prompt's tokens and logits to a file
_EXACT = ("--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32", "--gpu-layers", "0")
_MAX_TOKENS = 200


def _run(path: Path, text: str, results: Path) -> str | None:
    """Have the program read the text. Return the end of its log if it fails."""
    options = ["--model", str(path), "--prompt", text, "--no-escape", "--ctx-size", "256", "--output", str(results)]
    command = [_PROGRAM, *options, *_EXACT, "--offline"]
    ended = subprocess.run(command, capture_output=True, env=os.environ | {"GGML_NO_BACKTRACE": "1"})
    return f"{ended.stderr.decode(errors='replace').strip()[-300:]}." if ended.returncode else None


def try_out(path: Path, model: TrainedModel, texts: list[str], dtype: str) -> str:
    """Have llama.cpp read some of the texts. Return a sentence on the result, or raise if its logits are others."""
    if not shutil.which(_PROGRAM):
        return "llama.cpp was not installed there, and was not tried."
    plain = (text for text in texts if not any(token in text for token in model.tokenizer.special_spellings))
    limit = min(_MAX_TOKENS, model.config.context, model.parallel.model.short_context) - 2
    ids = model.encode("\n".join(plain))[: int(limit)]
    results = path.with_name("results.gguf")
    for shorter_by in range(4):  # it fails on some lengths that are no multiple of four
        length = len(ids) - (len(ids) + len(model.interface.prefix_ids)) % 4 - shorter_by
        text = model.decode(ids[:length]).strip("\ufffd").replace("\0", "")
        if not (complaint := _run(path, text, results)):
            break
    else:
        log.warning("%s cannot run the file; is it older than the architecture? It says: %s", _PROGRAM, complaint)
        return "The llama.cpp that was installed there could not run it."
    found = {tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader(results).tensors}
    tokens = found["tokens"].long()  # (T,)
    vocab_size = model.tokenizer.vocab_size
    both = (found["logits"].view(len(tokens), -1), model.logits(tokens.tolist()))
    theirs, ours = (logits[:-1, :vocab_size].log_softmax(-1).gather(1, tokens[1:, None]).flatten() for logits in both)
    differences = (theirs - ours).abs()
    require_rounding(differences, "fp16" if dtype == "fp32" else dtype, "llama.cpp")  # its GELU is a table in fp16
    result = f"In llama.cpp, the difference on {len(differences)} tokens was {differences.mean():.2g} nats"
    # A chat model is set up for text that follows a special token, and so lacks the space that a plain text would get.
    if not model.objective.continues_prompt or tokens.tolist() == model.interface.prefix_ids + model.encode(text):
        return f"{result}."
    log.warning("llama.cpp cuts some text into other tokens than the model was trained on")
    return f"{result}, but it cut the text into other tokens."
