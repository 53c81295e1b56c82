"""The second stage: sampling, and the scores and boxes of proposals."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from mmdet.models import StandardRoIHead
from mmdet.models.task_modules import SamplingResult
from mmdet.registry import MODELS, TASK_UTILS
from mmdet.structures import SampleList
from mmdet.utils import ConfigType, InstanceList
from mmengine.structures import InstanceData
from torch import Tensor

from mmunified.ops.cuda_graphs import wants_graphs

_CHUNK = 512  # RoIs in one pass at test time, which bounds the memory
_GPU_MULTIPLE = 32


@MODELS.register_module()
class RegionRoIHead(StandardRoIHead):
    """mmdet's RoI head, for our extractors and box heads. The head's widths follow the extractor.

    With ``train_cfg.one_threshold_per_batch``, each batch is sampled for one of an integral head's
    thresholds, as published. Otherwise it is sampled for the lowest, and trains all classifiers.
    """

    def init_bbox_head(self, bbox_roi_extractor: ConfigType, bbox_head: ConfigType) -> None:
        self.bbox_roi_extractor = MODELS.build(bbox_roi_extractor)
        derived = getattr(self.bbox_roi_extractor, "head_settings", {})
        self.bbox_head = MODELS.build({**derived, **bbox_head})

    def loss(
        self, x: Sequence[Tensor], rpn_results_list: InstanceList, batch_data_samples: SampleList
    ) -> dict[str, Tensor]:
        sampled = self._sample(rpn_results_list, batch_data_samples)
        result = self.bbox_loss(x, sampled)
        losses = result["loss_bbox"]
        if self.with_mask:
            truth = [sample.gt_instances for sample in batch_data_samples]
            losses |= self.mask_loss(x, sampled, result["bbox_feats"], truth)["loss_mask"]
        return losses

    def _sample(self, proposals: InstanceList, samples: SampleList) -> list[SamplingResult]:
        assigner, threshold = self.bbox_assigner, None
        thresholds = getattr(self.bbox_head, "thresholds", None)
        if thresholds and self.train_cfg.get("one_threshold_per_batch"):
            threshold = thresholds[torch.randint(len(thresholds), ())]
            background = assigner.neg_iou_thr
            lowest = background[0] if isinstance(background, tuple) else 0
            limits = {"pos_iou_thr": threshold, "neg_iou_thr": (lowest, threshold)}
            assigner = TASK_UTILS.build({**self.train_cfg.assigner, **limits})
        results = []
        for boxes, sample in zip(proposals, samples, strict=True):
            candidates, truth = InstanceData(priors=boxes.bboxes), sample.gt_instances
            assigned = assigner.assign(candidates, truth, sample.get("ignored_instances"))
            results.append(self.bbox_sampler.sample(assigned, candidates, truth))
            results[-1].threshold = threshold
        return results

    def score(self, x: Sequence[Tensor], boxes: Tensor) -> tuple[Tensor, Tensor]:
        """For R boxes in one image: probabilities, (R, K+1), and moved boxes, (R, K or 1, 4)."""
        rois = torch.cat([torch.zeros_like(boxes[:, :1]), boxes], dim=1)
        if wants_graphs(rois.device):  # Fewer shapes need fewer graphs.
            rois = F.pad(rois, (0, 0, 0, -len(rois) % _GPU_MULTIPLE))
        chunks = [self.region_outputs(x, chunk) for chunk in rois.split(_CHUNK)]
        logits, offsets = (
            torch.cat(parts)[: boxes.shape[0]] for parts in zip(*chunks, strict=True)
        )
        moved = self.bbox_head.bbox_coder.decode(boxes, offsets)
        return self.bbox_head.probabilities(logits), moved.unflatten(1, (-1, 4))

    def region_outputs(self, x: Sequence[Tensor], rois: Tensor) -> tuple[Tensor, Tensor]:
        """The box head's logits and offsets."""
        result = self._bbox_forward(x, rois)
        return result["cls_score"], result["bbox_pred"]
