"""Maps the values of `model.backbone` to the constructors of third-party networks."""

from collections.abc import Callable

from edgereid.models.networks.base import PersonNetwork
from edgereid.models.networks.osnet import OSNETS
from edgereid.models.networks.resnet import RESNETS

NETWORKS: dict[str, Callable[[], PersonNetwork]] = OSNETS | RESNETS
