"""Export to GGUF, the one file that llama.cpp loads. It is converted from a checked export for transformers."""

import logging
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import torch
import transformers
from torch import Tensor

from ....errors import InputError
from ....modeling.hf import convert
from ....modeling.inference import TrainedModel
from ....modeling.models.pretrained import HFCausalLM
from ....storage import files
from ....storage.formats.export import CARD, Fidelity
from ....storage.formats.interface import text_config
from .. import huggingface, model_card
from ..fidelity import FidelityCheck
from ..usage import Usage
from . import llama_cpp
from .architectures import ARCHITECTURES, Architecture
from .vocabulary import Vocabulary

log = logging.getLogger(__name__)

_TYPES = {
    "fp32": (gguf.GGMLQuantizationType.F32, gguf.LlamaFileType.ALL_F32),
    "fp16": (gguf.GGMLQuantizationType.F16, gguf.LlamaFileType.MOSTLY_F16),
    "bf16": (gguf.GGMLQuantizationType.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    "q8_0": (gguf.GGMLQuantizationType.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}
# llama.cpp wants routers and convolutions in F32. Here are their names in transformers, and in the file.
_ALWAYS_F32 = ("mlp.gate.weight", "conv1d.weight", "ffn_gate_inp.weight")


def export(model: TrainedModel, folder: Path, dtype: str | None = None) -> tuple[dict[str, Path], Fidelity]:
    """Write `NAME.TYPE.gguf` and a model card into the folder, and return them by name. Other files there stay.

    By default it is in fp16, unless that would round away what was learnt.
    """
    try:
        architecture = _architecture(model)
        vocabulary = Vocabulary(model, architecture.name)
    except InputError as error:
        raise InputError(f"{model.metadata.run.name} cannot be written as GGUF: {error}") from None
    if folder.is_file():
        raise InputError(f"{folder} is a file; give a folder, and the GGUF file goes into it")
    check = FidelityCheck(model)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".gguf-") as scratch:
        source = Path(scratch, "export")
        whole = huggingface.export(model, source, merge=model.metadata.has_adapters, dtype="fp32", check=check)
        usage = Usage(whole, model.interface)

        def load() -> Any:
            _, transformers_model = usage.load(source, None)
            return transformers_model

        def attempt(own_dtype: str) -> Fidelity:
            return check.measure(own_dtype, [partial(huggingface.transformers_logits, _round(load(), own_dtype))])

        fidelity = check.narrowest([dtype] if dtype else ["fp16", "fp32"], attempt)
        name = files.slug(Path(model.metadata.run.name).name)
        path = Path(scratch, f"{name}.{_TYPES[fidelity.dtype][0].name}.gguf")
        writer = gguf.GGUFWriter(path, architecture.name)
        writer.add_name(vocabulary.model_name(name))
        architecture.add_sizes(writer)
        vocabulary.add_to(writer, text_config(source)["vocab_size"])
        _write(writer, architecture, load(), fidelity.dtype)
        verdict = llama_cpp.try_out(path, model, check.texts, fidelity.dtype)
        card = model_card.for_gguf((source / CARD).read_text(encoding="utf-8"), path.name, usage, fidelity, verdict)
        written = {path.name: path.replace(folder / path.name)}
    card_file = folder / CARD
    if card_file.exists() and model_card.GGUF_TAGS.encode() not in card_file.read_bytes():
        log.warning("%s is not the card of a GGUF file, so it stays, and this one gets none", card_file)
        return written, fidelity
    files.write_text(card_file, card)
    return written | {CARD: card_file}, fidelity


def _architecture(model: TrainedModel) -> Architecture:
    """Return the model as llama.cpp knows it. Refuse one that llama.cpp would not compute alike."""
    module = model.parallel.model
    if isinstance(module, HFCausalLM):
        config = module.base.config.get_text_config()
        if config.model_type not in ARCHITECTURES:
            raise InputError(f"it is a {config.model_type}, and lmkiln writes {', '.join(ARCHITECTURES)}")
    elif (fields := convert.hf_config(model.config))["model_type"] in ARCHITECTURES:
        config = transformers.AutoConfig.for_model(**fields)
    else:
        raise InputError(
            f"it is a {model.config.kind} that has no counterpart among the Llama and Qwen models. Of lmkiln's own, it "
            "takes a `gpt` with `norm: rms`, `activation: swiglu`, and experts in every layer or in none"
        )
    architecture = ARCHITECTURES[config.model_type](config, model.interface.context)
    architecture.require_expressible(model.config.context if model.metadata.run.uid else 0)
    return architecture


def _stored_type(name: str, weight: Tensor, dtype: str) -> gguf.GGMLQuantizationType:
    """Return the type in which the file holds a weight. Vectors stay in F32, and Q8_0 needs rows of whole blocks."""
    wanted, _ = _TYPES[dtype]
    if weight.dim() == 1 or name.endswith(_ALWAYS_F32):
        return gguf.GGMLQuantizationType.F32
    block_size, _ = gguf.GGML_QUANT_SIZES[wanted]
    return gguf.GGMLQuantizationType.F16 if weight.shape[-1] % block_size else wanted


@torch.no_grad()
def _round(model: Any, dtype: str) -> Any:
    """Give a transformers model the values that the file will hold, and return it."""
    for name, weight in model.named_parameters():
        stored_type = _stored_type(name, weight, dtype)
        if stored_type == gguf.GGMLQuantizationType.F16:
            huggingface.require_fits_fp16(weight)
        if stored_type != gguf.GGMLQuantizationType.F32:
            weight.data = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), stored_type), stored_type))
    return model


@torch.no_grad()
def _write(writer: gguf.GGUFWriter, architecture: Architecture, model: Any, dtype: str) -> None:
    """Add a transformers model's weights, and write the file."""
    wanted, file_type = _TYPES[dtype]
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    unquantised = 0
    for name, weight in architecture.tensors(model):
        stored_type = _stored_type(name, weight, dtype)
        unquantised += stored_type not in (wanted, gguf.GGMLQuantizationType.F32)
        writer.add_tensor(name, gguf.quantize(weight.detach().contiguous().numpy(), stored_type), raw_dtype=stored_type)
    if unquantised:
        log.warning("%d matrices are in F16, since their rows are no multiple of 32 long", unquantised)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
