"""Loading a pretrained model through transformers, and fitting it to a run: new tokens, LoRA and frozen towers."""

import json
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from ...errors import InputError
from ...recipes.model import PretrainedConfig


class Loading(NamedTuple):
    """How a pretrained model gets its weights."""

    device: torch.device
    dtype: torch.dtype
    """The type of the computation, and of the weights that are not trained."""
    purpose: Literal["training", "shards", "inference"]
    """For `shards`, all but four-bit weights stay on the meta device, to be read once they are sharded."""


def read_pretrained(folder: Path, config: PretrainedConfig, **options: Any) -> Any:
    """Return transformers' model with all its weights. The options are those of `from_pretrained`."""
    import transformers

    loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
        folder, use_safetensors=True, trust_remote_code=False, output_loading_info=True, **options
    )
    model, report = loaded
    if report["missing_keys"]:
        raise InputError(f"model.path: {config.path} lacks {min(report['missing_keys'])}, which would start at random")
    return model


def _to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
    """A hook that moves each new parameter to the meta device. Buffers, which no file has, are computed as usual."""
    if parameter is None or parameter.is_meta:
        return None
    return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)


def load_hf_model(folder: Path, config: PretrainedConfig, loading: Loading | None) -> Any:
    """Return transformers' causal model, quantised if the recipe asks. Without `loading`, it has no memory."""
    import transformers

    transformers.logging.disable_progress_bar()
    try:
        hf_config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"model.path: transformers cannot load {config.path}: {str(error).splitlines()[0]}") from None
    if hf_config.is_encoder_decoder or type(hf_config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(f"model.path: {config.path} is a {hf_config.model_type}, which is not a causal model")
    if loading is None:
        with torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(hf_config)
    device, dtype, purpose = loading
    # Trained weights are fp32. So is a base that is quantised, so that its four bits do not depend on the precision.
    is_fp32 = config.quantize or not (config.lora or purpose == "inference")
    options: dict[str, Any] = {"dtype": torch.float32 if is_fp32 else dtype}
    if purpose == "shards" and not config.quantize:
        with nn.modules.module.register_module_parameter_registration_hook(_to_meta):  # type: ignore[arg-type]
            return transformers.AutoModelForCausalLM.from_config(hf_config, **options)
    options["device_map"] = {"": device}  # each tensor goes there as it is read
    if config.quantize:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    model = read_pretrained(folder, config, **options)
    for module in model.modules():
        # Otherwise bitsandbytes would repack the weights for inference at the first evaluation, for good.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def add_token_rows(model: Any, folder: Path, config: PretrainedConfig) -> range:
    """Give the tokens that the run adds to the base's vocabulary the mean embedding, and return their ids."""
    base_vocab_size = embedding_rows = model.get_input_embeddings().num_embeddings
    if (folder / "tokenizer.json").exists():  # an embedding is often padded beyond its tokenizer
        tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
        added_ends = (token["id"] + 1 for token in tokenizer["added_tokens"])
        base_vocab_size = max([len(tokenizer["model"]["vocab"]), *added_ends])
    new_ids = range(min(base_vocab_size, embedding_rows), config.vocab_size or 0)
    if new_ids.stop > embedding_rows:
        model.resize_token_embeddings(new_ids.stop, mean_resizing=False)
    if new_ids:
        for table in (model.get_input_embeddings(), model.get_output_embeddings()):
            table.weight.data[new_ids.start : new_ids.stop] = table.weight.data[: new_ids.start].mean(0)
    return new_ids


def add_lora(model: Any, config: PretrainedConfig, new_ids: range) -> Any:
    """Freeze the model and add peft's adapters. They and the embeddings of `new_ids` are trained, in fp32."""
    import peft

    assert config.lora is not None
    names = {module: name for name, module in model.named_modules()}
    linear_names = {
        name for module, name in names.items() if isinstance(module, nn.Linear) or "Conv1D" in type(module).__name__
    }
    for target in config.lora.targets:
        if not any(f".{name}".endswith(f".{target}") for name in linear_names):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in linear_names}))
            raise InputError(f"model.lora.targets: {config.path} has no map called {target!r}; it has {known}")
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    tables = [embedding] if head.weight is embedding.weight else [embedding, head]
    lora_config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=config.lora.rank,
        lora_alpha=config.lora.alpha,  # type: ignore[arg-type]
        lora_dropout=config.lora.dropout,
        target_modules=config.lora.targets or "all-linear",
        trainable_token_indices={names[table]: list(new_ids) for table in tables} if new_ids else None,
    )
    peft_model = peft.get_peft_model(model, lora_config)
    for parameter in peft_model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return peft_model


def freeze_all_but_text(model: Any) -> None:
    """Freeze an image or audio tower. It would never get a gradient, which DDP and Muon do not allow."""
    if model.config.get_text_config() is not model.config:
        text = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
        for parameter in set(model.parameters()) - text:
            parameter.requires_grad_(False)
