"""Loading a pretrained model through transformers, and fitting it to a run: new tokens, LoRA and frozen towers."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from ...errors import InputError
from ...recipes.model import PretrainedConfig
from ...storage.formats.tokenizer import MODEL_FILE
from ..common import import_bitsandbytes_offline

Purpose = Literal["training", "shards", "inference"]


class Loading(NamedTuple):
    """How a pretrained model gets its weights."""

    device: torch.device
    dtype: torch.dtype
    """The type of the computation, and of the weights that are not trained."""
    purpose: Purpose
    """For `shards`, all but four-bit weights stay on the meta device, to be read once they are sharded."""
    tokenizer_dir: Path | None = None
    """The run's tokenizer, whose added words start from their pieces."""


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
    if config.lora:
        import_bitsandbytes_offline()
    try:
        hf_config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"model.path: transformers cannot load {config.path}: {str(error).splitlines()[0]}") from None
    if hf_config.is_encoder_decoder or type(hf_config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(f"model.path: {config.path} is a {hf_config.model_type}, which is not a causal model")
    if loading is None:
        with torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(hf_config)
    device, dtype, purpose, _ = loading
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


class NewTokens(NamedTuple):
    """The tokens that a run adds to its base's vocabulary."""

    ids: range
    pieces: dict[int, list[int]]
    """For each ordinary one, the base's tokens that spell it."""

    def first_rows(self, table: Tensor) -> Tensor:
        """Return their starting rows (N, D) of an embedding (V, D): the mean of a token's pieces, or else of all."""
        mean = table[: self.ids.start].mean(0, dtype=torch.float32)
        pieces = map(self.pieces.get, self.ids)
        return torch.stack([table[own].mean(0, dtype=torch.float32) if own else mean for own in pieces])


def add_token_rows(model: Any, folder: Path, config: PretrainedConfig, tokenizer_dir: Path | None) -> NewTokens:
    """Give the embedding and the head a row for each token that the run's tokenizer has beyond the base's."""
    base_vocab_size = embedding_rows = model.get_input_embeddings().num_embeddings
    pieces = {}
    if (folder / MODEL_FILE).exists():
        base = Tokenizer.from_file(str(folder / MODEL_FILE))
        base_vocab_size = base.get_vocab_size()  # an embedding is often padded beyond its tokenizer
        if tokenizer_dir and (config.vocab_size or 0) > base_vocab_size:
            base.no_padding()
            added = Tokenizer.from_file(str(tokenizer_dir / MODEL_FILE)).get_added_tokens_decoder()
            words = {token_id: token.content for token_id, token in added.items() if not token.special}
            pieces = {token_id: base.encode(word, add_special_tokens=False).ids for token_id, word in words.items()}
    new = NewTokens(range(min(base_vocab_size, embedding_rows), config.vocab_size or 0), pieces)
    if new.ids.stop > embedding_rows:
        model.resize_token_embeddings(new.ids.stop, mean_resizing=False)
    if new.ids:
        for table in (model.get_input_embeddings(), model.get_output_embeddings()):
            table.weight.data[new.ids.start : new.ids.stop] = new.first_rows(table.weight.data)
    return new


def add_lora(model: Any, config: PretrainedConfig, new_ids: range) -> Any:
    """Freeze the model and add peft's adapters. They and the embeddings of `new_ids` are trained, in fp32."""
    import peft

    assert config.lora is not None
    names = {module: name for name, module in model.named_modules()}
    _require_known_targets(model, config)
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if new_ids and any(_is_named(names[head], target) for target in config.lora.targets):
        raise InputError(
            f"model.lora.targets: peft cannot both adapt {names[head]} and train its rows for the {len(new_ids)} added "
            "token(s), which a chat template's roles may be; leave it out"
        )
    tables = [embedding] if head.weight is embedding.weight else [embedding, head]
    lora_config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=config.lora.rank,
        lora_alpha=config.lora.alpha,  # type: ignore[arg-type]
        lora_dropout=config.lora.dropout,
        target_modules=config.lora.targets or "all-linear",
        trainable_token_indices={names[table]: list(new_ids) for table in tables} if new_ids else None,
    )
    try:
        peft_model = peft.get_peft_model(model, lora_config)
    except ValueError as error:
        raise InputError(f"model.lora: peft cannot adapt {config.path} so: {error}") from None
    for parameter in peft_model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return peft_model


def _is_named(module_name: str, target: str) -> bool:
    return f".{module_name}".endswith(f".{target}")


def _require_known_targets(model: Any, config: PretrainedConfig) -> None:
    """Refuse a target that names no linear map. peft would pass over it, as long as another one does."""
    assert config.lora is not None
    modules = model.named_modules()
    known = {name for name, module in modules if isinstance(module, nn.Linear) or "Conv1D" in type(module).__name__}
    if any(name.endswith(".experts.gate_up_proj") for name, _ in model.named_parameters()):
        # transformers stacks the experts into two weights. peft finds those by the names that the model's files have.
        known |= {"w1", "w2", "w3"} if model.config.model_type == "mixtral" else {"gate_proj", "up_proj", "down_proj"}
    for target in config.lora.targets:
        if not any(_is_named(name, target) for name in known):
            listed = ", ".join(sorted({name.rpartition(".")[2] for name in known}))
            raise InputError(f"model.lora.targets: {config.path} has no map called {target!r}; it has {listed}")


def freeze_all_but_text(model: Any) -> None:
    """Freeze an image or audio tower. It would never get a gradient, which DDP and Muon do not allow."""
    if model.config.get_text_config() is not model.config:
        text = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
        for parameter in set(model.parameters()) - text:
            parameter.requires_grad_(False)
