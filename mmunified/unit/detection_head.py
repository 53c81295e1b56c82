"""Boxes, classes and attributes from the decoder's states.

Shapes: L layers, N images, Q queries, D channels, K classes (no-object is index K), A attributes.
"""

from typing import Any

import torch
from mmdet.models import DETRHead
from mmdet.registry import MODELS
from mmdet.structures import SampleList
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy, bbox_xyxy_to_cxcywh
from mmdet.utils import reduce_mean
from mmengine.structures import InstanceData
from torch import Tensor

from mmunified.engine.class_layout import ClassLayout
from mmunified.unit.attribute_head import AttributeHead
from mmunified.unit.transformer import Cells

_FIRST_SIDE = 3.0  # of the box that a cell's query starts with, in cells


@MODELS.register_module()
class UniTDetectionHead(DETRHead):
    """mmdet's DETR head, with attributes, in float32, and with DETR's own loss normalisation.

    Args:
        num_attributes: With any, training reads ``gt_instances.attributes``, (B, 16) padded with
            -1, and predictions have ``attribute_scores``, (B, A).
        no_object_weight: Of an unmatched query's cross-entropy.
        settings: ``DETRHead``'s, such as the assigner in ``train_cfg``.
    """

    def __init__(
        self,
        num_classes: int,
        num_attributes: int = 0,
        no_object_weight: float = 0.1,
        **settings: Any,
    ) -> None:
        super().__init__(num_classes, loss_cls={"type": "CrossEntropyLoss"}, **settings)
        self.num_attributes, self.no_object_weight = num_attributes, no_object_weight
        if num_attributes:
            self.attribute_head = AttributeHead(self.embed_dims, num_classes, num_attributes)

    def class_layouts(self) -> dict[str, ClassLayout]:
        embedded = {"attribute_head.classes": ClassLayout()} if self.num_attributes else {}
        return {"fc_cls": ClassLayout(after=1), **embedded}

    def forward(self, hidden_states: Tensor, cells: Cells | None = None) -> tuple[Tensor, Tensor]:
        """Logits, (..., N, Q, K + 1), and centres and sizes as shares of the unpadded image.

        With ``cells``, each query's box is relative to its cell.
        """
        with torch.autocast(hidden_states.device.type, enabled=False):
            states = hidden_states.float()
            logits, raw = self.fc_cls(states), self.fc_reg(self.reg_ffn(states).relu())
        if cells is None:
            return logits, raw.sigmoid()
        centres, sizes = cells.centres + raw[..., :2], _FIRST_SIDE * raw[..., 2:].clamp(max=6).exp()
        return logits, torch.cat([centres / cells.extent, sizes / cells.extent], dim=-1)

    def loss(
        self, hidden_states: Tensor, batch_data_samples: SampleList, cells: Cells | None = None
    ) -> dict[str, Tensor]:
        """The last layer's terms, and those of each earlier one as "d0.loss_cls" and so on."""
        truths = [sample.gt_instances for sample in batch_data_samples]
        boxes = torch.cat(
            [s.gt_instances.bboxes / _frame(s.img_shape, hidden_states) for s in batch_data_samples]
        )
        labels = torch.cat([truth.labels for truth in truths])
        count = reduce_mean(boxes.new_tensor(len(boxes))).clamp(min=1)
        layers = zip(hidden_states.float(), *self(hidden_states, cells), strict=True)
        losses = {}
        with torch.autocast(hidden_states.device.type, enabled=False):
            for layer, (states, logits, predicted) in enumerate(layers):
                matches = self._match(logits, predicted, batch_data_samples)  # (N, Q)
                matched = (matches >= 0).nonzero(as_tuple=True)
                rows = matches[matched]
                terms = {
                    "loss_cls": self._class_loss(logits, matched, labels[rows]),
                    **self._box_losses(predicted[matched], boxes[rows], count),
                }
                if self.num_attributes:
                    attributes = torch.cat([_attributes(truth) for truth in truths])[rows]
                    loss = self.attribute_head.loss(states[matched], labels[rows], attributes)
                    terms["loss_attribute"] = loss
                prefix = f"d{layer}." if layer < len(hidden_states) - 1 else ""
                losses.update({prefix + name: value for name, value in terms.items()})
        return losses

    @torch.no_grad()
    def _match(self, logits: Tensor, boxes: Tensor, samples: SampleList) -> Tensor:
        """For each query, the index of its box among all the batch's, or -1."""
        # The matcher would raise on NaN before the loss could show it, and the images be named.
        logits, corners = (x.nan_to_num(0, 0, 0) for x in (logits, bbox_cxcywh_to_xyxy(boxes)))
        matches, offset = [], 0
        for scores, shares, sample in zip(logits, corners, samples, strict=True):
            found = InstanceData(scores=scores, bboxes=shares * _frame(sample.img_shape, shares))
            meta = {"img_shape": sample.img_shape}
            numbers = self.assigner.assign(found, sample.gt_instances, meta).gt_inds  # from 1
            matches.append(torch.where(numbers > 0, numbers - 1 + offset, -1))
            offset += len(sample.gt_instances)
        return torch.stack(matches)

    def _class_loss(self, logits: Tensor, matched: tuple[Tensor, ...], labels: Tensor) -> Tensor:
        targets = labels.new_full(logits.shape[:2], self.num_classes).index_put(matched, labels)
        weights = torch.where(targets == self.num_classes, self.no_object_weight, 1.0).flatten()
        return self.loss_cls(logits.flatten(0, 1), targets.flatten(), weights, weights.sum())

    def _box_losses(self, boxes: Tensor, corners: Tensor, count: Tensor) -> dict[str, Tensor]:
        # GIoU does not change with scale, but its guard against zero areas is sized for pixels.
        overlap = self.loss_iou(1000 * bbox_cxcywh_to_xyxy(boxes), 1000 * corners, avg_factor=count)
        distance = self.loss_bbox(boxes, bbox_xyxy_to_cxcywh(corners), avg_factor=count)
        return {"loss_bbox": distance, "loss_iou": overlap}

    def decode(self, states: Tensor, cells: Cells | None = None) -> dict[str, Tensor]:
        """The best queries of (N, Q, D), best first. ``bboxes`` are corners from 0 to 1."""
        logits, boxes = self(states, cells)
        scores, labels = logits.softmax(-1)[..., :-1].max(-1)
        scores, order = scores.sort(dim=1, descending=True)
        scores, order = (x[:, : self.test_cfg.get("max_per_img")] for x in (scores, order))
        corners = bbox_cxcywh_to_xyxy(_picked(boxes, order)).clamp(0, 1)
        found = {"bboxes": corners, "scores": scores, "labels": labels.gather(1, order)}
        if self.num_attributes:
            attributes = self.attribute_head(_picked(states, order), found["labels"])
            found["attribute_scores"] = attributes.float().softmax(-1)
        return found

    def predict(
        self,
        hidden_states: Tensor,
        batch_data_samples: SampleList,
        rescale: bool = True,
        cells: Cells | None = None,
    ) -> list[InstanceData]:
        found, results = self.decode(hidden_states[-1], cells), []
        for index, sample in enumerate(batch_data_samples):
            one = InstanceData(**{name: values[index] for name, values in found.items()})
            one.bboxes = one.bboxes * _frame(sample.img_shape, one.bboxes)
            if rescale:
                one.bboxes /= one.bboxes.new_tensor(sample.scale_factor).repeat(2)
            results.append(one)
        return results


def _frame(shape: tuple[int, int], like: Tensor) -> Tensor:
    height, width = shape[:2]
    return torch.tensor([width, height, width, height], dtype=torch.float32, device=like.device)


def _picked(values: Tensor, order: Tensor) -> Tensor:
    return values.gather(1, order[..., None].expand(-1, -1, values.shape[-1]))


def _attributes(truth: InstanceData) -> Tensor:
    """A data set without attributes trains the rest of the head."""
    return truth.get("attributes", truth.labels.new_full((len(truth), 1), -1))
