"""From a recipe's `model` section to its network."""

import torch

from ..recipes.model import Gpt
from .batches import derive_seed
from .decoder import Decoder
from .network import Network
from .parallel import Replica

_FAMILIES = {"gpt": Decoder}


def skeleton(spec: Gpt) -> Network:
    """The model with shapes but no memory."""
    with torch.device("meta"):
        return _FAMILIES[spec.kind](spec)


def initialise(replica: Replica, seed: int) -> None:
    """Each parameter has a generator of its own and is drawn whole, so the weights do not depend on the layout."""
    for name, parameter in replica.parameters.items():
        generator = torch.Generator().manual_seed(derive_seed(seed, name))
        replica.part(name).fill(replica.model.first_weights(name, parameter.shape, generator))
