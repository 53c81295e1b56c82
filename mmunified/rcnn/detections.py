"""From scored proposals to one image's detections. Shapes are as in ``views``."""

import torch
from mmdet.structures.bbox import bbox_overlaps
from mmdet.utils import ConfigType
from mmengine.structures import InstanceData
from torch import Tensor

from mmunified.ops.boxes import best_after_nms
from mmunified.rcnn.views import Scorer


def localise(
    scorer: Scorer, proposals: Tensor, limits: Tensor, passes: int, regress: bool
) -> tuple[Tensor, Tensor]:
    """The objects' scores, (passes·R, K), and boxes, (passes·R, K, 4), within ``limits``.

    Each further pass starts from the box of each proposal's best class. The background has no
    regressor, so its box stays.
    """
    all_scores, all_boxes = [], []
    for _ in range(passes):
        scores, boxes = scorer(proposals)
        boxes = (boxes if regress else proposals[:, None]).clamp(min=0).minimum(limits)
        boxes = boxes.expand(-1, scores.shape[1] - 1, -1)
        all_scores.append(scores[:, :-1])
        all_boxes.append(boxes)
        choices = torch.cat([boxes, proposals[:, None]], dim=1)
        proposals = choices[torch.arange(choices.shape[0], device=choices.device), scores.argmax(1)]
    return torch.cat(all_scores), torch.cat(all_boxes)


def select(scores: Tensor, boxes: Tensor, cfg: ConfigType) -> tuple[InstanceData, Tensor]:
    """The detections after NMS and any voting, and the row that each came from."""
    has_area = (boxes[..., 2:] > boxes[..., :2]).all(-1)
    rows, labels, kept_scores = best_after_nms(
        boxes, scores * has_area, cfg["score_thr"], cfg["nms"], cfg["max_per_img"]
    )
    kept = boxes[rows, labels]
    if cfg.get("box_voting") and len(rows):
        kept = vote(kept, boxes.transpose(0, 1)[labels], scores.T[labels], cfg["box_voting"])
    return InstanceData(bboxes=kept, scores=kept_scores, labels=labels), rows


def vote(kept: Tensor, voters: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """Each of D boxes as the score-weighted mean of its voters, (D, R, 4), over an IoU with it."""
    weights = scores * (bbox_overlaps(kept[:, None], voters)[:, 0] > threshold)
    total = weights.sum(1, keepdim=True)
    return torch.where(total > 0, (weights[..., None] * voters).sum(1) / total, kept)
