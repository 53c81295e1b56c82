"""Boxes, classes and attributes from the decoder's states.

Shapes: L layers, N images, Q queries, D channels, K classes (no-object is index K), A attributes.
"""

from typing import Any

import numpy as np
import torch
from mmdet.models import DETRHead
from mmdet.models.task_modules import HungarianAssigner
from mmdet.registry import MODELS
from mmdet.structures import SampleList
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy, bbox_xyxy_to_cxcywh
from mmdet.utils import reduce_mean
from mmengine.structures import InstanceData
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from mmunified.engine.class_layout import ClassLayout
from mmunified.errors import UserError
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
        settings: ``DETRHead``'s, such as the ``match_costs`` of the assigner in ``train_cfg``.
    """

    def __init__(
        self,
        num_classes: int,
        num_attributes: int = 0,
        no_object_weight: float = 0.1,
        **settings: Any,
    ) -> None:
        super().__init__(num_classes, loss_cls={"type": "CrossEntropyLoss"}, **settings)
        if self.train_cfg and type(self.assigner) is not HungarianAssigner:
            raise UserError("UniTDetectionHead's assigner must be HungarianAssigner")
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
        logits, predicted = self(hidden_states, cells)
        layers = len(logits)
        with torch.autocast(hidden_states.device.type, enabled=False):
            image, query, rows = self._match(logits, predicted, batch_data_samples)  # (L, M) each
            matched = torch.arange(layers, device=rows.device)[:, None], image, query
            terms = {
                "loss_cls": self._class_loss(logits, matched, labels[rows]),
                **self._box_losses(predicted[matched], boxes[rows], count),
            }
            if self.num_attributes:
                attributes = torch.cat([_attributes(truth) for truth in truths])[rows]
                each = hidden_states[matched].float(), labels[rows], attributes
                terms["loss_attribute"] = torch.stack(list(map(self.attribute_head.loss, *each)))
        prefixes = [*(f"d{layer}." for layer in range(layers - 1)), ""]
        return {
            prefix + name: value
            for prefix, *values in zip(prefixes, *terms.values(), strict=True)
            for name, value in zip(terms, values, strict=True)
        }

    @torch.no_grad()
    def _match(self, logits: Tensor, boxes: Tensor, samples: SampleList) -> Tensor:
        """(3, L, M): the image, the query and the box among all the batch's, of each match.

        This is the assigner's rule, with one wait for a GPU and not one for each layer and image.
        """
        # The matcher would raise on NaN before the loss could show it, and the images be named.
        logits, corners = (x.nan_to_num(0, 0, 0) for x in (logits, bbox_cxcywh_to_xyxy(boxes)))
        costs = []
        for scores, shares, sample in zip(
            logits.unbind(1), corners.unbind(1), samples, strict=True
        ):
            pixels = shares.flatten(0, 1) * _frame(sample.img_shape, shares)
            found = InstanceData(scores=scores.flatten(0, 1), bboxes=pixels)
            given = found, sample.gt_instances, {"img_shape": sample.img_shape}
            cost = torch.stack([term(*given) for term in self.assigner.match_costs]).sum(0)
            costs.append(cost.unflatten(0, scores.shape[:2]))  # (L, Q, the image's boxes)
        matches, offset, counts = [], 0, [cost.shape[2] for cost in costs]
        for image, cost in enumerate(torch.cat(costs, 2).cpu().split(counts, 2)):
            query, box = np.stack([linear_sum_assignment(one) for one in cost.numpy()], axis=1)
            matches.append([np.full_like(query, image), query, box + offset])
            offset += cost.shape[2]
        return torch.from_numpy(np.concatenate(matches, axis=2)).to(logits.device)

    def _class_loss(self, logits: Tensor, matched: tuple[Tensor, ...], labels: Tensor) -> Tensor:
        targets = labels.new_full(logits.shape[:3], self.num_classes).index_put(matched, labels)
        weights = torch.where(targets == self.num_classes, self.no_object_weight, 1.0).flatten(1)
        losses = self.loss_cls(logits.flatten(0, 2), targets.flatten(), reduction_override="none")
        return (losses.view_as(weights) * weights).sum(1) / weights.sum(1)

    def _box_losses(self, boxes: Tensor, corners: Tensor, count: Tensor) -> dict[str, Tensor]:
        """Each layer's terms, (L,), from (L, M, 4)."""
        layers, boxes, corners = len(boxes), boxes.flatten(0, 1), corners.flatten(0, 1)
        each = {"reduction_override": "none"}
        terms = {
            "loss_bbox": self.loss_bbox(boxes, bbox_xyxy_to_cxcywh(corners), **each),
            # GIoU does not change with scale, but its guard against zero areas is sized for pixels.
            "loss_iou": self.loss_iou(1000 * bbox_cxcywh_to_xyxy(boxes), 1000 * corners, **each),
        }
        if not len(boxes):  # mmdet's losses may then give a lone 0.
            return {name: term.sum().expand(layers) for name, term in terms.items()}
        return {name: term.view(layers, -1).sum(1) / count for name, term in terms.items()}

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
    return torch.tensor([width, height] * 2, dtype=torch.float32).to(like.device, non_blocking=True)


def _picked(values: Tensor, order: Tensor) -> Tensor:
    return values.gather(1, order[..., None].expand(-1, -1, values.shape[-1]))


def _attributes(truth: InstanceData) -> Tensor:
    """A data set without attributes trains the rest of the head."""
    return truth.get("attributes", truth.labels.new_full((len(truth), 1), -1))
