"""Validation without labels."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.registry import METRICS
from mmengine.evaluator import BaseMetric

from mmunified.cpc.head import info_nce, spread


@METRICS.register_module()
class CPCMetric(BaseMetric):
    """``cpc/spread`` of the embeddings and, in validation, InfoNCE's ``cpc/accuracy``.

    Args:
        images: How many images' patches compete. It does not depend on batch size or ranks.
    """

    default_prefix = "cpc"

    def __init__(self, images: int = 32, **settings: Any) -> None:
        super().__init__(**settings)
        self.images = images

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:  # Copies, as a view would carry its batch to rank 0.
            parts = sample["pred_embedding"], *sample.get("infonce", ())
            self.results.append([part.to("cpu", copy=True) for part in parts])

    def compute_metrics(self, results: list) -> dict[str, float]:
        metrics = {"spread": spread(torch.stack([result[0] for result in results])).item()}
        if len(results[0]) == 1:
            return metrics
        hits, groups = [], -(-len(results) // self.images)
        for first in range(groups):  # Neighbours in a folder are often alike.
            _, predictions, targets, positives = zip(*results[first::groups], strict=True)
            hits.append(
                info_nce(torch.stack(predictions, 1), torch.stack(targets, 1), positives[0])[1]
            )
        return {"accuracy": torch.cat(hits, dim=1).float().mean().item(), **metrics}
