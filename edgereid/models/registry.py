"""Maps each model config class to its model class. A new model needs one entry in `MODELS`."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import TYPE_CHECKING, Any

from edgereid.models import cet, hcstnet, pcb, plain
from edgereid.models.base import ReidModel
from edgereid.models.config import ModelConfig

MODELS: dict[type[ModelConfig], Callable[[Any], ReidModel]] = {
    hcstnet.HcstnetConfig: hcstnet.Hcstnet,
    cet.CetConfig: cet.Cet,
    pcb.PcbConfig: pcb.Pcb,
    plain.PlainConfig: plain.Plain,
}

# The type of any model config. At run time it is a tagged union, from which msgspec selects the class.
if TYPE_CHECKING:
    AnyModelConfig = ModelConfig
else:
    AnyModelConfig = reduce(operator.or_, MODELS)


def create_model(config: ModelConfig) -> ReidModel:
    """Creates the model for `config`, with randomly initialized weights."""
    return MODELS[type(config)](config)
