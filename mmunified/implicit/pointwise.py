"""A 1×1 convolution with implicit knowledge on its input, its output or both.

Shapes: C input channels, O output channels, A equal groups of outputs (a detector's anchors).
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmunified.implicit.knowledge import ImplicitKnowledge, checked_settings


class ImplicitPointwise(nn.Module):
    """``refine(conv(align(x)))``, computed as one convolution.

    The knowledge is applied to the weights, not to the feature map. Values and gradients are the
    same, and the cost does not grow with the image.

    Args:
        in_channels: C.
        out_channels: O.
        align: Settings of the ``ImplicitKnowledge`` on the input, or None. With
            ``per_anchor=True`` each group of outputs sees the features through its own g.
        refine: The same for the output; it cannot concatenate. With ``per_anchor=False`` the
            groups share one g.
        num_anchors: A.
        refined_outputs: The positions within a group that ``refine`` acts on; by default, all.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        align: dict | None = None,
        refine: dict | None = None,
        num_anchors: int = 1,
        refined_outputs: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.in_channels, self.num_anchors = in_channels, num_anchors
        self.refined_outputs = list(refined_outputs or range(out_channels // num_anchors))
        self.align = self.refine = None
        if align := checked_settings("align", align):
            copies = num_anchors if align.pop("per_anchor", False) else 1
            self.align = ImplicitKnowledge(copies * in_channels, **align)
            if self.align.operator == "concatenate":
                in_channels *= 2
        if refine := checked_settings("refine", refine):
            copies = num_anchors if refine.pop("per_anchor", True) else 1
            self.refine = ImplicitKnowledge(copies * len(self.refined_outputs), **refine)
        self.conv = nn.Conv2d(in_channels, out_channels, 1)

    def refinement(self) -> Tensor:
        """The refining g of every output, (A, O/A); neutral where refinement does not act."""
        assert self.refine is not None
        g = self.refine.value().view(-1, len(self.refined_outputs))
        full = g.new_full(
            (self.num_anchors, self.conv.out_channels // self.num_anchors), self.refine.neutral
        )
        full[:, self.refined_outputs] = g
        return full

    def effective_parameters(self) -> tuple[Tensor, Tensor]:
        """The weight, (O, C, 1, 1), and bias, (O,), of the equivalent plain convolution."""
        assert self.conv.bias is not None
        weight = self.conv.weight.reshape(self.num_anchors, -1, self.conv.in_channels)
        bias = self.conv.bias.view(self.num_anchors, -1)
        if self.align is not None:
            g = self.align.value().view(-1, 1, self.in_channels)  # (A or 1, 1, C)
            if self.align.operator == "multiply":
                weight = weight * g
            else:  # A concatenated g has the first C columns to itself; an added one shares them.
                bias = bias + (weight[..., : self.in_channels] * g).sum(-1)
                weight = weight[..., -self.in_channels :]
        if self.refine is not None:
            g = self.refinement()
            if self.refine.operator == "multiply":
                weight, bias = weight * g[..., None], bias * g
            else:
                bias = bias + g
        return weight.reshape(-1, self.in_channels, 1, 1), bias.flatten()

    def forward(self, features: Tensor) -> Tensor:
        return F.conv2d(features, *self.effective_parameters())

    @torch.no_grad()
    def folded(self) -> nn.Conv2d:
        """The equivalent plain convolution."""
        weight, bias = self.effective_parameters()
        conv = nn.Conv2d(self.in_channels, len(bias), 1)
        conv.weight, conv.bias = nn.Parameter(weight.clone()), nn.Parameter(bias.clone())
        return conv.to(memory_format=torch.channels_last).train(self.training)
