"""transformers' model families as llama.cpp computes them: their sizes, and their weights' names and layouts."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

import gguf
import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ....errors import InputError

NamedTensors = Iterator[tuple[str, Tensor]]


class Architecture:
    """A pre-norm decoder with rotary positions, whose weights llama.cpp takes as they are."""

    kind: ClassVar[gguf.MODEL_ARCH]
    rope_types: ClassVar[tuple[str, ...]] = ("default",)
    activation: ClassVar[str] = "silu"
    slides = False
    """Whether llama.cpp gives this architecture its sliding window."""

    def __init__(self, config: Any, context: int) -> None:
        """`config` is transformers' configuration of the text model."""
        self.config = config
        self.name: str = gguf.MODEL_ARCH_NAMES[self.kind]
        self.head_dim: int = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self.rope = config.rope_parameters.get("full_attention", config.rope_parameters)
        window = None if self.slides else getattr(config, "sliding_window", None)
        self.context: int = min(context, window or context)  # up to its size, a window changes nothing

    def require_expressible(self, trained_context: int) -> None:
        """Raise an InputError with the reason, if llama.cpp would compute something else."""
        config = self.config
        if getattr(config, "mlp_only_layers", None) or getattr(config, "decoder_sparse_step", 1) > 1:
            raise InputError("llama.cpp wants experts in every layer or in none, as with `moe.every: 1`")
        if not getattr(config, "norm_topk_prob", True):
            raise InputError("llama.cpp would normalise its experts' weights")
        if self.rope["rope_type"] not in self.rope_types:
            raise InputError(f"its rotary positions are scaled as `{self.rope['rope_type']}`")
        if self.context < trained_context:
            raise InputError("llama.cpp would ignore its sliding window, which is shorter than its `model.context`")
        activation = getattr(config, "hidden_activation", None) or config.hidden_act
        if activation != self.activation:
            raise InputError(f"its activation is {activation}")

    def add_sizes(self, writer: gguf.GGUFWriter) -> None:
        config = self.config
        writer.add_context_length(self.context)
        writer.add_embedding_length(config.hidden_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self.head_dim)
        writer.add_value_length(self.head_dim)
        writer.add_rope_dimension_count(int(self.head_dim * self.rope.get("partial_rotary_factor", 1)))
        writer.add_rope_freq_base(self.rope["rope_theta"])
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        if self.rope["rope_type"] == "linear":
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(self.rope["factor"])
        if top_k := getattr(config, "num_experts_per_tok", None):
            writer.add_expert_count(getattr(config, "num_local_experts", None) or config.num_experts)
            writer.add_expert_used_count(top_k)
            writer.add_expert_feed_forward_length(getattr(config, "moe_intermediate_size", config.intermediate_size))

    def tensors(self, model: Any) -> NamedTensors:
        """Yield the text model's weights under llama.cpp's names. An image tower is left out."""
        names = gguf.get_tensor_name_map(self.kind, self.config.num_hidden_layers)
        weights = dict(model.get_decoder().named_parameters(prefix="model"))
        if (head := model.get_output_embeddings().weight) is not model.get_input_embeddings().weight:
            weights["lm_head.weight"] = head
        for name, weight in weights.items():
            for own_name, values in self._laid_out(name, weight):
                if not (new_name := names.get_name(own_name, try_suffixes=(".weight", ".bias"))):
                    raise InputError(f"GGUF has no place for the model's {name}")
                yield new_name, values
        yield from self._rope_factors()

    def _laid_out(self, name: str, weight: Tensor) -> NamedTensors:
        """Yield what llama.cpp wants for one of transformers' weights. Stacked experts are (E, rows, columns)."""
        if name.endswith(".experts.gate_up_proj"):
            for part, half in zip(("gate", "up"), weight.chunk(2, dim=1), strict=True):
                yield name.replace("gate_up_proj", f"{part}_proj.weight"), half
        else:
            yield f"{name}.weight" if name.endswith(".experts.down_proj") else name, weight

    def _rope_factors(self) -> NamedTensors:
        """Yield the tables by which llama.cpp divides the rotary frequencies."""
        yield from ()


class Llama(Architecture):
    """Also Mistral and Mixtral."""

    kind = gguf.MODEL_ARCH.LLAMA
    rope_types = ("default", "linear", "llama3")

    def _laid_out(self, name: str, weight: Tensor) -> NamedTensors:
        if name.split(".")[-2] in ("q_proj", "k_proj"):  # llama.cpp rotates neighbours, and not a head's two halves
            weight = torch.unflatten(weight, 0, (-1, 2, self.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        return super()._laid_out(name, weight)

    def _rope_factors(self) -> NamedTensors:
        if self.rope["rope_type"] == "llama3":
            scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](self.config)
            plain = self.rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
            yield "rope_freqs.weight", plain / scaled


class Qwen2(Architecture):
    kind = gguf.MODEL_ARCH.QWEN2


class Qwen3(Architecture):
    kind = gguf.MODEL_ARCH.QWEN3


class Qwen3MoE(Architecture):
    kind = gguf.MODEL_ARCH.QWEN3MOE


class Qwen35(Architecture):
    """Most of its layers are recurrent, with a gated delta rule."""

    kind = gguf.MODEL_ARCH.QWEN35

    def require_expressible(self, trained_context: int) -> None:
        super().require_expressible(trained_context)
        _full_attention_interval(self.config)

    def add_sizes(self, writer: gguf.GGUFWriter) -> None:
        super().add_sizes(writer)
        config = self.config
        writer.add_full_attention_interval(_full_attention_interval(config))
        writer.add_rope_dimension_sections([*self.rope.get("mrope_section", (11, 11, 10)), 0])
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)

    def _in_turn(self, values: Tensor) -> Tensor:
        """Reorder the value heads of (H · n, ...): llama.cpp deals them to the key heads in turn, and not in runs."""
        key_heads = self.config.linear_num_key_heads
        by_head = torch.unflatten(values, 0, (key_heads, self.config.linear_num_value_heads // key_heads, -1))
        return by_head.transpose(0, 1).flatten(0, 2)

    def _laid_out(self, name: str, weight: Tensor) -> NamedTensors:
        _, is_recurrent, part = name.partition(".linear_attn.")
        if not is_recurrent:
            yield name, weight + 1 if name.endswith("norm.weight") else weight  # transformers stores a gain less 1
        elif part in ("in_proj_qkv.weight", "conv1d.weight"):
            queries_and_keys = 2 * self.config.linear_num_key_heads * self.config.linear_key_head_dim
            yield name, torch.cat([weight[:queries_and_keys], self._in_turn(weight[queries_and_keys:])]).squeeze(1)
        elif part == "out_proj.weight":
            yield name, self._in_turn(weight.T).T
        elif part == "A_log":
            yield name, self._in_turn(-weight.exp())
        else:
            yield name.replace("dt_bias", "dt_proj.bias"), weight if part == "norm.weight" else self._in_turn(weight)


class Phi3(Architecture):
    kind = gguf.MODEL_ARCH.PHI3
    rope_types = ("default", "longrope")

    def add_sizes(self, writer: gguf.GGUFWriter) -> None:
        super().add_sizes(writer)
        writer.add_sliding_window(0)
        if self.rope["rope_type"] == "longrope":
            writer.add_rope_scaling_orig_ctx_len(self.rope["original_max_position_embeddings"])
            writer.add_rope_scaling_attn_factors(ROPE_INIT_FUNCTIONS["longrope"](self.config)[1])

    def _rope_factors(self) -> NamedTensors:
        if self.rope["rope_type"] == "longrope":
            for length in ("long", "short"):
                yield f"rope_factors_{length}.weight", torch.tensor(self.rope[f"{length}_factor"], dtype=torch.float32)


class Gemma3(Architecture):
    kind = gguf.MODEL_ARCH.GEMMA3
    rope_types = ("default", "linear")
    activation = "gelu_pytorch_tanh"
    slides = True
    _LAYERS_OF_27B = 62

    def require_expressible(self, trained_context: int) -> None:
        super().require_expressible(trained_context)
        _full_attention_interval(self.config)

    def add_sizes(self, writer: gguf.GGUFWriter) -> None:
        super().add_sizes(writer)
        config = self.config
        writer.add_sliding_window(config.sliding_window)
        writer.add_sliding_window_pattern(_full_attention_interval(config))
        writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
        if config.final_logit_softcapping:
            writer.add_final_logit_softcapping(config.final_logit_softcapping)

    def _laid_out(self, name: str, weight: Tensor) -> NamedTensors:
        config = self.config
        if name.endswith("norm.weight"):  # transformers stores a gain less 1
            weight = weight + 1
        if name.endswith("q_norm.weight"):  # llama.cpp's scale of the scores is fixed, so the gain takes the difference
            is_27b = config.num_hidden_layers == self._LAYERS_OF_27B
            fixed = config.hidden_size // config.num_attention_heads if is_27b else self.head_dim
            weight = weight * math.sqrt(fixed / config.query_pre_attn_scalar)
        yield name, weight


def _full_attention_interval(config: Any) -> int:
    """Return N, if just every Nth layer has full attention. llama.cpp knows no other pattern."""
    is_full = [kind == "full_attention" for kind in config.layer_types]
    interval = [*is_full, True].index(True) + 1
    if is_full != [number % interval == 0 for number in range(1, len(is_full) + 1)]:
        raise InputError("its layers of full attention are not evenly spaced")
    return interval


ARCHITECTURES: dict[str, type[Architecture]] = {
    "llama": Llama,
    "mistral": Llama,
    "mixtral": Llama,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3MoE,
    "qwen3_5_text": Qwen35,
    "phi3": Phi3,
    "gemma3_text": Gemma3,
}
"""By transformers' `model_type`."""
