"""Metrics of the whole-image tasks. Each image's truth is the class counts of its boxes."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.registry import METRICS
from mmengine.evaluator import BaseMetric
from torch import Tensor

from mmunified.yolor.task_heads import class_counts, content_similarity


class _TaskMetric(BaseMetric):
    field: str

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        self.results += [(s[self.field], s["gt_instances"]["labels"]) for s in data_samples]

    def compute_metrics(self, results: list) -> dict[str, float]:
        predictions, labels = zip(*results, strict=True)
        counts = class_counts(labels, len(self.dataset_meta["classes"]))
        return self.score(torch.stack(predictions), counts)

    def score(self, predictions: Tensor, counts: Tensor) -> dict[str, float]:
        raise NotImplementedError


@METRICS.register_module()
class ImageLabelMetric(_TaskMetric):
    """``labels/mAP``: uninterpolated average precision, over the classes that occur."""

    default_prefix = "labels"
    field = "pred_label_scores"

    def score(self, predictions: Tensor, counts: Tensor) -> dict[str, float]:
        precisions = []
        for scores, present in zip(predictions.T, counts.T > 0, strict=True):
            if present.any():
                hits = scores[present]
                # Counting the scores at or above each hit's treats ties as one threshold.
                true, every = (
                    len(some) - torch.searchsorted(some.sort().values, hits)
                    for some in (hits, scores)
                )
                precisions.append((true / every).mean())
        return {"mAP": torch.stack(precisions).mean().item() if precisions else -1.0}


@METRICS.register_module()
class EmbeddingMetric(_TaskMetric):
    """``embedding/nDCG@10``: each image retrieves the others; ``content_similarity`` is gain."""

    default_prefix = "embedding"
    field = "pred_embedding"

    def score(self, predictions: Tensor, counts: Tensor) -> dict[str, float]:
        depth = min(10, len(counts) - 1)
        discount = 1 / torch.arange(2, depth + 2).log2()
        ratios = []
        for queries in torch.arange(len(counts)).split(256):  # to bound the memory
            own = queries[:, None]
            gains = content_similarity(counts[queries], counts).scatter(1, own, 0.0)
            cosines = (predictions[queries] @ predictions.T).scatter(1, own, -2.0)
            found = gains.gather(1, cosines.topk(depth).indices) @ discount
            ideal = gains.topk(depth).values @ discount
            ratios.append((found / ideal)[ideal > 0])
        return {"nDCG@10": torch.cat(ratios).mean().nan_to_num(-1).item()}
