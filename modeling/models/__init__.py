"""The model families. Each is a `TrainableModel`, built from its section of the recipe."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ...recipes.model import ModelConfig, PretrainedConfig
from .base import TrainableModel
from .cognet import CogNet
from .gpt import GPT
from .loading import Loading
from .pretrained import HFCausalLM
from .seq2seq import Seq2SeqTransformer

MODELS: dict[str, Callable[[Any], TrainableModel]] = {"gpt": GPT, "cognet": CogNet, "seq2seq": Seq2SeqTransformer}


def build_model(config: ModelConfig, base_dir: Path | None = None, loading: Loading | None = None) -> TrainableModel:
    """Build a model on the meta device, with shapes but no memory.

    A pretrained model is read from `base_dir`. If `loading` is given, it also gets its weights from there.
    """
    if isinstance(config, PretrainedConfig):
        assert base_dir is not None
        return HFCausalLM(config, base_dir, loading)
    with torch.device("meta"):
        return MODELS[config.kind](config)
