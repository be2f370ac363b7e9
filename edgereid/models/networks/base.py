"""Defines the base class of third-party re-ID networks."""

from torch import Tensor, nn


class PersonNetwork(nn.Module):
    """The base class of a network for which pretrained re-ID weights are published.

    Its parameters have the upstream names, so that an upstream state dict without its classifier loads strictly.
    It takes RGB images with ImageNet normalization.

    Attributes:
        widths: The output channels of the three stages, whose output strides are 4, 8 and `stride`.
        stride: The output stride of the last feature map.
        embedding_width: The output dimension of the head.
    """

    widths: tuple[int, int, int]
    stride: int = 16
    embedding_width: int

    def get_stages(self) -> list[list[nn.Module]]:
        """Returns the blocks of each of the three stages, in execution order."""
        raise NotImplementedError

    def build_head(self) -> nn.Module:
        """Returns this network's layers that map the last feature maps [N, C, H, W] to embeddings [N, E]."""
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        """Maps normalized `images` [N, 3, H, W] to embeddings [N, E]."""
        blocks = [block for stage in self.get_stages() for block in stage]
        embeddings: Tensor = nn.Sequential(*blocks, self.build_head())(images)
        return embeddings
