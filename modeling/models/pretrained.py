"""A causal model that transformers loads (`kind: pretrained`), fine-tuned in full or through peft's LoRA adapters."""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import InputError
from ...recipes.model import PretrainedConfig
from ..common import IGNORE_INDEX
from ..nn.loss import LossSums, chunked_loss_bytes
from ..nn.scoring import Scoring, TokenScores
from .base import FlopCosts, ParameterCounts, ParameterRole, TrainableModel
from .loading import Loading, add_lora, add_token_rows, freeze_all_but_text, load_hf_model
from .long_rope import LongRopeByRow

PLAIN_HEADS = frozenset(
    {"gemma", "gemma2", "gemma3", "gemma3_text", "gpt2", "gpt_neox", "llama", "mistral", "mixtral", "olmo", "olmo2"}
    | {"phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text", "smollm3"}
)
"""The model types whose logits are just their head's output, capped if their configuration says so."""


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
        self.new_tokens = add_token_rows(model, folder, config, loading.tokenizer_dir if loading else None)
        base_names = {parameter: name for name, parameter in model.named_parameters() if parameter.is_meta}
        self.inner = add_lora(model, config, self.new_tokens.ids) if config.lora else model
        self.unread_weights = {name: base_names[p] for name, p in self.named_parameters() if p in base_names}
        """For each weight of the base that was left on the meta device, its name there."""
        freeze_all_but_text(model)
        self._has_plain_head = model.config.model_type in PLAIN_HEADS
        # transformers caps the logits of Gemma's text models, and not of those with an image tower.
        self._logit_cap: float | None = getattr(model.config, "final_logit_softcapping", None)
        head = model.get_output_embeddings()
        is_bare_matrix = type(head) is nn.Linear and head.bias is None and not self._logit_cap
        self._fuses_loss = self._has_plain_head and is_bare_matrix
        # A tree's mask replaces the model's own, and so would switch off a sliding window. A recurrence ignores it.
        window = getattr(self._hf_config, "sliding_window", None) or math.inf
        is_recurrent = "linear_attention" in (getattr(self._hf_config, "layer_types", None) or ())
        attends_plainly = self._has_plain_head and not is_recurrent and self._hf_config._attn_implementation == "sdpa"
        self.scores_trees = attends_plainly and window >= config.context
        self._keeps_whole_cache = attends_plainly and window >= positions
        self._long_rope = LongRopeByRow.attach(model)
        if self._long_rope:
            self.short_context = self._long_rope.short_context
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
        if targets is None:
            return self._logits(tokens, caches)
        is_target = targets != IGNORE_INDEX
        places = torch.arange(tokens.numel(), device=tokens.device)
        if self._fuses_loss:
            with self._rotated_by_row(tokens, places * is_target.flatten(), None):
                hidden = self.base.base_model(input_ids=tokens, use_cache=False).last_hidden_state
            return self._loss(hidden, self.base.get_output_embeddings().weight, targets)
        scoring = Scoring(places * is_target.flatten(), places, targets.flatten().clamp(min=0))
        losses = -self._score(tokens, scoring).log_probs * is_target.flatten()
        return {"loss": losses.sum()} | ({} if torch.is_grad_enabled() else {"token_losses": losses})

    def _logits(self, tokens: Tensor, caches: _CacheHolder | None) -> Tensor:
        """Return the logits (B, T, V). With `caches`, a known model gives only the last position's, (B, 1, V)."""
        options: dict[str, Any] = {"use_cache": bool(caches), **(caches.arguments if caches else {})}
        if caches and self._has_plain_head:
            options["logits_to_keep"] = 1
        output = self.inner(input_ids=tokens, **options)
        if caches:
            name = "cache" if "cache" in output else "past_key_values"  # transformers 5.17 has only the second
            caches.arguments = {name: output.get(name)}
        logits: Tensor = output.logits.float()
        return logits

    def _head(self, hidden: Tensor) -> Tensor:
        """Return the logits (C, V) of `hidden` (C, D), through any adapters on the output layer."""
        logits: Tensor = self.base.get_output_embeddings()(hidden)
        return torch.tanh(logits / self._logit_cap) * self._logit_cap if self._logit_cap else logits

    def _rotated_by_row(self, tokens: Tensor, places: Tensor, positions: Tensor | None) -> AbstractContextManager[None]:
        return self._long_rope.rows_ending_at(tokens.shape, places, positions) if self._long_rope else nullcontext()

    def _score(self, tokens: Tensor, scoring: Scoring) -> TokenScores:
        inputs: dict[str, Any] = {"input_ids": tokens, "use_cache": False}
        if scoring.positions is not None:
            inputs |= {"position_ids": scoring.positions, "attention_mask": scoring.attention_mask()}
        with self._rotated_by_row(tokens, scoring.places, scoring.positions):
            if not self._has_plain_head:
                return scoring.scores(self.inner(**inputs).logits, nn.Identity(), self._hf_config.vocab_size)
            hidden = self.base.base_model(**inputs).last_hidden_state
        return scoring.scores(hidden, self._head, self._hf_config.vocab_size)

    def new_caches(self) -> _CacheHolder | None:
        """A recurrent model keeps its state under other names, so it gets none and is fed the whole text each time."""
        return None if getattr(self.inner, "_is_stateful", False) else _CacheHolder()

    def drop_cached(self, caches: _CacheHolder, count: int) -> bool:
        """Only a plain model can. The cache of a sliding window has lost the positions that would come back."""
        if self._keeps_whole_cache:
            next(iter(caches.arguments.values())).crop(-count)
        return self._keeps_whole_cache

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
        return 12 * tokens * int(head_shape[0])  # the full logits, a copy of them and their gradient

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
        head = plain.base.get_output_embeddings()
        if hasattr(head, "lora_A") and head.weight is plain.base.get_input_embeddings().weight:
            # The adapter changes the output layer alone, so that can no longer be the embedding.
            head.base_layer.weight = nn.Parameter(head.weight.clone(), requires_grad=False)
            plain.base.config.tie_word_embeddings = plain.base.config.get_text_config().tie_word_embeddings = False
        return plain.inner.merge_and_unload().eval()
