"""How well proposals cover the objects, whatever their classes."""

from collections.abc import Sequence

import numpy as np
import torch
from mmdet.evaluation import bbox_overlaps
from mmengine.logging import MMLogger

from mmunified.data.proposal_files import Proposals
from mmunified.engine import FastCocoMetric

_THRESHOLDS = np.linspace(0.5, 0.95, 10)


def proposal_scores(
    instances: Sequence[list[dict]], proposals: Sequence[Proposals], count: int
) -> dict[str, float]:
    """For the first ``count`` of each image: recall at IoU 0.5, at 0.5 to 0.95, and one-class AP.

    An object is recalled if any proposal overlaps it enough. Crowds are left out.
    """
    metric = FastCocoMetric(max_detections=count)
    metric.dataset_meta = {"classes": ["object"]}
    best = []
    for image, (objects, found) in enumerate(zip(instances, proposals, strict=True)):
        truth = np.reshape([one["bbox"] for one in objects if not one["ignore_flag"]], (-1, 4))
        boxes, scores = found["bboxes"][:count], found["scores"][:count]
        best.append(bbox_overlaps(truth, boxes).max(1, initial=0))
        columns = {"bboxes": boxes, "scores": scores, "labels": np.zeros(len(boxes))}
        sample = {
            "img_id": image,
            "instances": [{**one, "bbox_label": 0} for one in objects],
            "pred_instances": {key: torch.tensor(values) for key, values in columns.items()},
        }
        metric.process(None, [sample])
    recall = (np.concatenate(best)[:, None] >= _THRESHOLDS).mean(0)
    logger = MMLogger.get_current_instance()
    logger.disabled, was_disabled = True, logger.disabled
    try:
        precision = metric.compute_metrics(metric.results)["bbox_mAP"]
    finally:
        logger.disabled = was_disabled
    return {"recall50": float(recall[0]), "average_recall": float(recall.mean()), "AP": precision}
