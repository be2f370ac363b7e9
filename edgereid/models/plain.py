"""Implements the plain model: a third-party re-ID network with no added layers. Imported checkpoints load as one."""

from torch import Tensor

from edgereid.models.backbone import Backbone
from edgereid.models.base import Classifier, Features, ReidModel
from edgereid.models.config import ModelConfig
from edgereid.models.networks.base import PersonNetwork


class PlainConfig(ModelConfig, frozen=True, tag="plain"):
    """The config of a plain model, whose backbone must have an embedding head."""

    backbone: str = "osnet_x1_0"

    @property
    def uses_backbone_head(self) -> bool:
        """Always True."""
        return True


class Plain(ReidModel):
    """Embeds an image with the backbone's embedding head. `network` supplies the weights, which default to random."""

    def __init__(self, config: PlainConfig, network: PersonNetwork | None = None) -> None:
        super().__init__(Backbone(config.backbone, with_head=True, network=network))
        self.token_width = self.embedding_width = self.backbone.embedding_width

    def extract_features(self, frames: Tensor) -> Features:
        """Returns the features of uint8 RGB frames [N, H, W, 3]. The embedding is the only branch."""
        maps = self.backbone(self.normalize(frames))
        embedding = self.backbone.head(maps)
        return Features(embedding, embedding[:, None], maps)

    def create_classifier(self, identity_count: int) -> Classifier:
        """Creates one linear layer on the embedding, without bias."""
        return Classifier(self.embedding_width, identity_count, loss_weights=[1], bias=False)
