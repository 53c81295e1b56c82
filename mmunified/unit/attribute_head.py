"""Visual Genome's attributes of a box."""

import torch
from torch import Tensor, nn


class AttributeHead(nn.Module):
    """Scores attributes from a query's state and its class."""

    def __init__(self, width: int, num_classes: int, num_attributes: int) -> None:
        super().__init__()
        self.classes = nn.Embedding(num_classes, 256)
        self.hidden, self.output = nn.Linear(width + 256, 512), nn.Linear(512, num_attributes)
        for name, parameter in self.named_parameters():
            nn.init.normal_(parameter, std=0.0 if name.endswith("bias") else 0.01)

    def forward(self, states: Tensor, labels: Tensor) -> Tensor:
        """Logits, (..., A), from (..., D) and (...). As published, the only ReLU is on them."""
        return self.output(self.hidden(torch.cat([states, self.classes(labels)], dim=-1))).relu()

    def loss(self, states: Tensor, labels: Tensor, attributes: Tensor) -> Tensor:
        """Half the mean cross-entropy of a box's attributes, (B, 16) padded with -1, over boxes."""
        given = attributes >= 0
        losses = -self(states, labels).log_softmax(-1).gather(1, attributes.clamp(min=0))
        per_box = (losses * given).sum(1) / given.sum(1).clamp(min=1)
        return 0.5 * per_box.sum() / given.any(1).sum().clamp(min=1)
