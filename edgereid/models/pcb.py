"""Implements PCB (Sun et al., ECCV 2018), the part-based baseline of CET."""

from torch import Tensor, nn

from edgereid.models.backbone import Backbone
from edgereid.models.base import Classifier, Features, PartPooling, ReidModel
from edgereid.models.config import Fraction, ModelConfig, PartCount
from edgereid_runtime.formats.manifest import Side

_REDUCED_WIDTH = 256


class PcbConfig(ModelConfig, frozen=True, tag="pcb"):
    """PCB's hyperparameters, documented in docs/models.md. The defaults are those of the paper."""

    height: Side = 384
    width: Side = 128
    parts: PartCount = 6
    dropout: Fraction = 0.5


class Pcb(ReidModel):
    """Embeds an image as the mean features of its horizontal stripes."""

    def __init__(self, config: PcbConfig) -> None:
        super().__init__(Backbone(config.backbone))
        self.config = config
        self.pooling = PartPooling(config.height, config.width, self.backbone.stride, config.parts)
        self.token_width = self.embedding_width = config.parts * self.backbone.widths[2]

    def extract_features(self, frames: Tensor) -> Features:
        """Returns the features of uint8 RGB frames [N, H, W, 3].

        Each stripe is a branch. The embedding is the concatenation of the L2-normalized stripes.
        """
        maps = self.backbone(self.normalize(frames))
        stripes = self.pooling(maps).mT.float()
        return Features(nn.functional.normalize(stripes, dim=-1).flatten(1), stripes, maps)

    def create_classifier(self, identity_count: int) -> Classifier:
        """Creates one linear layer per stripe, after a shared dimension reduction layer."""
        reduction = nn.Sequential(
            nn.Dropout(self.config.dropout),
            nn.Linear(self.backbone.widths[2], _REDUCED_WIDTH, bias=False),
            nn.BatchNorm1d(_REDUCED_WIDTH),
            nn.ReLU(),
        )
        return Classifier(_REDUCED_WIDTH, identity_count, [1] * self.config.parts, bias=True, shared=reduction)
