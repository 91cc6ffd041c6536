"""The first weights of a model."""

import math

import torch

from .batches import derive_seed
from .parallel import Replica


def initialise(replica: Replica, seed: int) -> None:
    """Each parameter has a generator of its own and is drawn whole, so the weights do not depend on the layout."""
    for name, parameter in replica.parameters.items():
        if name.endswith(".gain"):
            whole = torch.ones(parameter.shape)
        else:
            # Maps into the residual stream start smaller, so that its size does not grow with the depth.
            deviation = 0.02 / math.sqrt(2 * replica.model.spec.layers) if name.endswith(".out") else 0.02
            generator = torch.Generator().manual_seed(derive_seed(seed, name))
            whole = torch.empty(parameter.shape).normal_(0, deviation, generator=generator)
        replica.part(name).fill(whole)
