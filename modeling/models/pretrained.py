"""A causal model that transformers loads (`kind: pretrained`), fine-tuned in full or through peft's LoRA adapters."""

import math
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...errors import InputError
from ...recipes.model import PretrainedConfig
from ..common import IGNORE_INDEX
from ..nn.loss import LossSums, chunked_loss_bytes
from ..nn.scoring import Scoring, TokenScores
from .base import FlopCosts, ParameterCounts, ParameterRole, TrainableModel
from .loading import Loading, add_lora, add_token_rows, freeze_all_but_text, load_hf_model

PLAIN_HEADS = frozenset(
    {"gemma", "gemma3", "gemma3_text", "gpt2", "gpt_neox", "llama", "mistral", "mixtral", "olmo", "olmo2", "phi3"}
    | {"qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3"}
)
"""The model types whose logits are just the head's product, unless their configuration caps them."""


class _CacheHolder:
    """Holds transformers' KV cache between calls. FSDP would copy a list or a dict on its way into the model."""

    def __init__(self) -> None:
        self.arguments: dict[str, Any] = {}


class HFCausalLM(TrainableModel):
    """A transformers model, in `inner`. Unlike lmkiln's own models, it may be built with its weights."""

    config: PretrainedConfig

    def __init__(self, config: PretrainedConfig, folder: Path, loading: Loading | None) -> None:
        super().__init__()
        self.config = config
        model = load_hf_model(folder, config, loading)
        self._hf_config = model.config.get_text_config()
        self._block_classes = model._no_split_modules or ()
        positions = getattr(self._hf_config, "max_position_embeddings", None) or config.context
        if config.context > positions:
            raise InputError(f"model.context: {config.path} has {positions:,} positions; set it to at most that")
        self.new_ids = add_token_rows(model, folder, config)
        base_names = {parameter: name for name, parameter in model.named_parameters() if parameter.is_meta}
        self.inner = add_lora(model, config, self.new_ids) if config.lora else model
        self.unread_weights = {name: base_names[p] for name, p in self.named_parameters() if p in base_names}
        """For each weight of the base that was left on the meta device, its name there."""
        freeze_all_but_text(model)
        head = model.get_output_embeddings()
        is_plain = model.config.model_type in PLAIN_HEADS
        self._caps_logits = bool(getattr(self._hf_config, "final_logit_softcapping", None))
        self._has_plain_head = is_plain and not self._caps_logits and type(head) is nn.Linear and head.bias is None
        # A tree's mask replaces the model's own mask, and would switch off a sliding window.
        window = getattr(self._hf_config, "sliding_window", None) or config.context
        self.scores_trees = is_plain and self._hf_config._attn_implementation == "sdpa" and window >= config.context
        self.train()

    @property
    def base(self) -> Any:
        """transformers' model, with any adapters inside it."""
        return self.inner.get_base_model() if self.config.lora else self.inner

    def set_activation_checkpointing(self, enabled: bool) -> None:
        if enabled:
            self.inner.gradient_checkpointing_enable({"use_reentrant": False})

    def disable_inherited_noise(self) -> None:
        for name, module in self.named_modules():
            if isinstance(module, nn.Dropout) and ".lora_dropout." not in name:
                module.p = 0
            for key, value in vars(module).items():  # some models call `F.dropout` with a rate that they keep
                is_jitter = key in ("jitter_noise", "input_jitter_noise")
                if (is_jitter or key.endswith(("dropout", "layerdrop"))) and isinstance(value, float):
                    setattr(module, key, 0.0)

    def forward(
        self,
        tokens: Tensor,
        targets: Tensor | None = None,
        caches: _CacheHolder | None = None,
        scoring: Scoring | None = None,
    ) -> Tensor | LossSums | TokenScores:
        """Return LossSums if given `targets` (B, T), else the logits (B, T, V) of `tokens` (B, T)."""
        if scoring:
            return self._score(tokens, scoring)
        if targets is not None and self._has_plain_head:
            hidden = self.base.base_model(input_ids=tokens, use_cache=False).last_hidden_state
            return self._loss(hidden, self.base.get_output_embeddings().weight, targets)
        output = self.inner(input_ids=tokens, use_cache=bool(caches), **(caches.arguments if caches else {}))
        if caches:
            name = "cache" if "cache" in output else "past_key_values"  # transformers 5.17 has only the second
            caches.arguments = {name: output.get(name)}
        logits: Tensor = output.logits.float()
        if targets is None:
            return logits
        losses = partial(F.nll_loss, logits.flatten(0, 1).log_softmax(-1), targets.flatten(), ignore_index=IGNORE_INDEX)
        sums = {"loss": losses(reduction="sum")}
        return sums if torch.is_grad_enabled() else sums | {"token_losses": losses(reduction="none")}

    def _score(self, tokens: Tensor, scoring: Scoring) -> TokenScores:
        inputs: dict[str, Any] = {"input_ids": tokens, "use_cache": False}
        if scoring.positions is not None:
            inputs |= {"position_ids": scoring.positions, "attention_mask": scoring.attention_mask()}
        if not self._has_plain_head:
            return scoring.scores(self.inner(**inputs).logits, None)
        hidden = self.base.base_model(**inputs).last_hidden_state
        return scoring.scores(hidden, self.base.get_output_embeddings().weight)

    def new_caches(self) -> _CacheHolder | None:
        """A recurrent model keeps its state under other names, so it gets none and is fed the whole text each time."""
        return None if getattr(self.inner, "_is_stateful", False) else _CacheHolder()

    def drop_cached(self, caches: _CacheHolder, count: int) -> bool:
        """Only a plain model can. The cache of a sliding window has lost the positions that would come back."""
        if self.scores_trees:
            next(iter(caches.arguments.values())).crop(-count)
        return self.scores_trees

    def get_blocks(self) -> Iterable[nn.Module]:
        """Return the text model's outermost blocks. FSDP fails on an image tower's blocks, which never run."""
        is_multimodal = self._hf_config is not self.base.config
        modules = (self.base.get_decoder() if is_multimodal else self.base).modules()
        blocks = [module for module in modules if type(module).__name__ in self._block_classes]
        nested = {inner for block in blocks for inner in block.modules() if inner is not block}
        return [block for block in blocks if block not in nested]

    def init_weight(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor | None:
        """Only LoRA's A matrices are drawn again, so that they follow from the recipe's seed."""
        bound = 1 / math.sqrt(shape[-1])
        return torch.empty(shape).uniform_(-bound, bound, generator=generator) if ".lora_A." in name else None

    def parameter_role(self, name: str, parameter: Tensor) -> ParameterRole:
        in_a_block = any(part.isdecimal() for part in name.split("."))
        return "matrix" if in_a_block and parameter.dim() == 2 else "other"

    def widths(self) -> tuple[int, int]:
        config = self._hf_config
        hidden_width = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
        if self._experts():
            hidden_width = config.num_experts_per_tok * getattr(config, "moe_intermediate_size", hidden_width)
        return config.hidden_size, hidden_width

    def _experts(self) -> list[nn.Parameter]:
        """Return the weights of a mixture's experts, which transformers stacks along the first dimension."""
        if not getattr(self._hf_config, "num_experts_per_tok", None):
            return []
        return [weight for name, weight in self.named_parameters() if ".experts." in name and weight.dim() == 3]

    def activation_bytes(self, itemsize: int) -> int:
        """Without LoRA the residual stream is fp32, and each of five projections saves its own cast of it."""
        config = self._hf_config
        width, hidden_width = self.widths()
        saved = ((8 if self.config.lora else 16) + itemsize * 11) * width + itemsize * 4 * hidden_width
        heads: int = getattr(config, "num_attention_heads", 0)
        if heads and any(name.endswith(".q_norm") for name, _ in self.named_modules()):
            normed_heads = heads + (getattr(config, "num_key_value_heads", None) or heads)
            saved += 8 * normed_heads * (getattr(config, "head_dim", None) or width // heads)
        if config._attn_implementation == "eager":  # the scores, and their softmax in two types
            saved += (4 + 2 * itemsize) * heads * self.config.context
        return saved

    def loss_bytes(self, tokens: int, itemsize: int, device_type: str) -> int:
        head_shape = (self._hf_config.vocab_size, self.widths()[0])
        if self._has_plain_head:
            return chunked_loss_bytes(tokens, head_shape, itemsize, device_type, trains_head=not self.config.lora)
        capped = itemsize if self._caps_logits else 0
        return (12 + capped) * tokens * int(head_shape[0])  # the log-probabilities and two gradients are fp32

    def parameter_counts(self) -> ParameterCounts:
        """A byte of a four-bit weight counts as two parameters."""
        packed_bytes = sum(parameter.numel() for parameter in self.parameters() if parameter.dtype == torch.uint8)
        counts = super().parameter_counts()
        counts.total += packed_bytes
        counts.active += packed_bytes
        for stack in self._experts():
            counts.active -= stack[0].numel() * (len(stack) - self._hf_config.num_experts_per_tok)
        return counts

    def flop_costs(self) -> FlopCosts:
        """A frozen weight costs 4 and not 6, since it gets no gradient. An untied embedding is only looked up."""
        counts = self.parameter_counts()
        per_token = 4 * counts.active + 2 * min(counts.trainable, counts.active)
        if not getattr(self._hf_config, "tie_word_embeddings", False):
            per_token -= (4 if self.config.lora else 6) * self._hf_config.vocab_size * self.widths()[0]
        attends = hasattr(self._hf_config, "num_attention_heads")
        return FlopCosts(per_token, 12 * len(list(self.get_blocks())) * self.widths()[0] if attends else 0)

    def merge_adapters(self, base_dir: Path) -> Any:
        """Return a plain fp32 transformers model with the adapters added into its weights. This model is unchanged.

        A four-bit base is dequantised, since the adapters were trained on those values. It is not quantised again,
        which would round the adapters away.
        """
        unquantised = self.config.replace(quantize=None)
        plain = HFCausalLM(unquantised, base_dir, Loading(torch.device("cpu"), torch.float32, "inference"))
        for name, parameter in self.named_parameters():
            values = parameter.data
            if quant_state := getattr(parameter, "quant_state", None):
                from bitsandbytes.functional import dequantize_4bit

                values = dequantize_4bit(values, quant_state)
                layer = plain.get_submodule(name.rpartition(".")[0])
                values = values if isinstance(layer, nn.Linear) else values.T  # GPT-2's Conv1D stores the transpose
            plain.get_parameter(name).data.copy_(values)
        return plain.inner.merge_and_unload()
