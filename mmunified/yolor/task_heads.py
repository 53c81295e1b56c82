"""Whole-image tasks that share YOLOR's representation, each through its own implicit knowledge.

The paper names these tasks and gives no heads. Like the detection head, ours are one 1×1
convolution per level, so all that the tasks share is learned by the backbone and neck. Both take
their targets from the boxes, and so need no further labels. A head's ``loss`` and
``predict`` take its own output.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from mmdet.structures import SampleList
from mmdet.utils import OptConfigType
from torch import Tensor, nn

from mmunified.engine.class_layout import ClassLayout
from mmunified.errors import UserError
from mmunified.implicit import ImplicitPointwise
from mmunified.yolor.head import predictor_layouts


def class_counts(labels: Sequence[Tensor], num_classes: int) -> Tensor:
    """(N, K): how many boxes of each class each image has."""
    return torch.stack([one.bincount(minlength=num_classes) for one in labels]).float()


def content_similarity(counts: Tensor, others: Tensor) -> Tensor:
    """(N, M) weighted Jaccard index of class counts, Σ min / Σ max; 1 for two empty images."""
    total = counts.sum(1)[:, None] + others.sum(1)
    difference = torch.cdist(counts, others, p=1)
    return torch.where(total > 0, (total - difference) / (total + difference), 1.0)


class _TaskHead(nn.Module):
    def __init__(
        self,
        in_channels: Sequence[int],
        num_classes: int,
        width: int,
        align: OptConfigType,
        refine: OptConfigType,
        loss_weight: float,
    ) -> None:
        super().__init__()
        self.num_classes, self.loss_weight = num_classes, loss_weight
        self.predictors = nn.ModuleList(
            ImplicitPointwise(channels, width, align, refine) for channels in in_channels
        )

    def _counts(self, samples: SampleList) -> Tensor:
        return class_counts([sample.gt_instances.labels for sample in samples], self.num_classes)


@MODELS.register_module()
class ImageLabelHead(_TaskHead):
    """Multi-label classification: a class is as present as at its strongest position.

    Sets ``pred_label_scores``, (K,), on each sample. ``align`` and ``refine`` are as in
    ``YOLORHead``.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        num_classes: int,
        align: OptConfigType = None,
        refine: OptConfigType = None,
        loss_weight: float = 1.0,
    ) -> None:
        super().__init__(in_channels, num_classes, num_classes, align, refine, loss_weight)

    def class_layouts(self) -> dict[str, ClassLayout]:
        """For ``FineTuneHook``."""
        return predictor_layouts(self.predictors, others=0)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        """Logits, (N, K)."""
        pairs = zip(self.predictors, features, strict=True)
        return torch.stack([predictor(x).amax((2, 3)) for predictor, x in pairs]).amax(0).float()

    def loss(self, logits: Tensor, samples: SampleList) -> dict[str, Tensor]:
        present = self._counts(samples).clamp(max=1)
        loss = F.binary_cross_entropy_with_logits(logits, present)
        return {"loss_labels": self.loss_weight * loss}

    def predict(self, logits: Tensor, samples: SampleList) -> None:
        for sample, scores in zip(samples, logits.sigmoid(), strict=True):
            sample.pred_label_scores = scores


@MODELS.register_module()
class EmbeddingHead(_TaskHead):
    """A unit vector per image, near those of images that hold similar objects.

    Each image ranks the others of its batch. The loss is the KL divergence of the softmax of their
    cosines from the softmax of their ``content_similarity``, both over ``temperature``. Sets
    ``pred_embedding``, (``width``,), on each sample.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        num_classes: int,
        width: int = 128,
        align: OptConfigType = None,
        refine: OptConfigType = None,
        loss_weight: float = 1.0,
        temperature: float = 0.1,
    ) -> None:
        super().__init__(in_channels, num_classes, width, align, refine, loss_weight)
        self.temperature = temperature
        self._has_ranked = False

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        """Embeddings, (N, width). Pooling commutes with a 1×1 convolution, so it comes first."""
        pairs = zip(self.predictors, features, strict=True)
        parts = [predictor(x.mean((2, 3), keepdim=True)) for predictor, x in pairs]
        return F.normalize(torch.stack(parts).float().sum(0).flatten(1))

    def loss(self, embeddings: Tensor, samples: SampleList) -> dict[str, Tensor]:
        self._has_ranked |= len(samples) > 2  # An epoch's last batch may be smaller.
        if self.training and not self._has_ranked:
            raise UserError(
                "The embedding learns by ranking a batch: use a batch size of 3 or more"
            )
        counts = self._counts(samples)
        with torch.autocast(counts.device.type, enabled=False):
            others = ~torch.eye(len(samples), dtype=torch.bool, device=counts.device)
            shape = len(samples), len(samples) - 1
            found, wanted = (
                (pairs[others].view(shape) / self.temperature).log_softmax(1)
                for pairs in (embeddings @ embeddings.T, content_similarity(counts, counts))
            )
            loss = F.kl_div(found, wanted, reduction="batchmean", log_target=True)
        return {"loss_embedding": self.loss_weight * loss}

    def predict(self, embeddings: Tensor, samples: SampleList) -> None:
        for sample, embedding in zip(samples, embeddings, strict=True):
            sample.pred_embedding = embedding
