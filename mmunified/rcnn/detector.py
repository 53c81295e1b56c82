"""The detector of Fast R-CNN and MultiPath."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from mmdet.models import TwoStageDetector
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample, SampleList
from mmdet.utils import ConfigType, InstanceList
from mmengine.logging import MessageHub
from mmengine.structures import InstanceData
from torch import Tensor, nn

from mmunified.errors import UserError, check_choice
from mmunified.host.precision import MixedPrecisionModel
from mmunified.ops import masks
from mmunified.rcnn import views
from mmunified.rcnn.detections import localise, select

_TEST_SETTINGS = (
    *("score_thr", "nms", "max_per_img", "mask_thr_binary"),
    *("regress", "flip", "pyramid", "fractional_pooling", "localisations", "box_voting"),
)


@MODELS.register_module()
class RegionDetector(TwoStageDetector, MixedPrecisionModel):
    """Scores the proposals that a sample brings or, if it has none, those of a built-in RPN.

    Beside given proposals the RPN learns from detached features, so the rest trains as published
    and the checkpoint still predicts on any image. Each test image is seen by itself, unpadded.

    Args:
        ensemble: More detectors with the same classes and preprocessing, whose scores and boxes for
            this one's proposals are averaged with its own.
        test_dtype: "auto" is bfloat16 where the hardware has it. Also "bfloat16" or "float32".
        settings: Those of ``TwoStageDetector``. ``train_cfg.frozen_trunk_steps`` is the length of
            the first training phase, or if under 1 its share of the run. docs/rcnn.md lists the
            settings of ``test_cfg.rcnn``.
    """

    def __init__(
        self, ensemble: Sequence[ConfigType] = (), test_dtype: str = "auto", **settings: Any
    ) -> None:
        super().__init__(**settings)
        self.test_dtype = test_dtype
        self.ensemble: Any = nn.ModuleList(map(MODELS.build, ensemble))
        for key in self.test_cfg.rcnn:
            check_choice("test_cfg.rcnn's key", key, _TEST_SETTINGS)
        self.to(memory_format=torch.channels_last)

    def extract_feat(self, batch_inputs: Tensor) -> tuple[Tensor, ...]:
        images = batch_inputs.contiguous(memory_format=torch.channels_last)
        frozen = self.training and self._is_first_phase()
        with torch.set_grad_enabled(torch.is_grad_enabled() and not frozen):
            features = self.backbone(images)
        return self.neck(features) if self.with_neck else features

    def _is_first_phase(self) -> bool:
        run, steps = MessageHub.get_current_instance(), self.train_cfg.get("frozen_trunk_steps", 0)
        return run.get_info("iter", 0) < steps * (run.get_info("max_iters", 0) if steps < 1 else 1)

    def _forward(self, batch_inputs: Tensor, batch_data_samples: SampleList = None) -> tuple:
        features = self.extract_feat(batch_inputs)
        blank = [DetDataSample(metainfo={"img_shape": batch_inputs.shape[2:]})] * len(batch_inputs)
        samples = batch_data_samples or blank
        return (self.roi_head.forward(features, self._proposals(features, samples), samples),)

    def loss(self, batch_inputs: Tensor, batch_data_samples: SampleList) -> dict[str, Tensor]:
        features, samples = self.extract_feat(batch_inputs), batch_data_samples
        given = "proposals" in samples[0]
        losses, proposals = {}, None
        if self.with_rpn:
            maps = self._rpn_maps([x.detach() for x in features] if given else features)
            with torch.autocast(batch_inputs.device.type, enabled=False):
                losses = self._rpn_loss(maps, samples)
            if not given:
                proposals = self._rpn_proposals(maps, samples, self.train_cfg.rpn_proposal)
        proposals = proposals or self._proposals(features, samples)
        return losses | self.roi_head.loss(features, proposals, samples)

    def _rpn_maps(self, features: Sequence[Tensor]) -> list[list[Tensor]]:
        """The RPN reads the coarsest levels. Its outputs are widened for box arithmetic."""
        outputs = self.rpn_head(features[-self.rpn_head.prior_generator.num_levels :])
        return [[x.float() for x in levels] for levels in outputs]

    def _rpn_loss(self, maps: list[list[Tensor]], samples: SampleList) -> dict[str, Tensor]:
        objects = [
            InstanceData(bboxes=truth.bboxes, labels=torch.zeros_like(truth.labels))
            for truth in (sample.gt_instances for sample in samples)
        ]
        ignored = [sample.get("ignored_instances") for sample in samples]
        return self.rpn_head.loss_by_feat(*maps, objects, [s.metainfo for s in samples], ignored)

    @torch.no_grad()
    def _rpn_proposals(
        self, maps: list[list[Tensor]], samples: SampleList, cfg: ConfigType
    ) -> InstanceList:
        metas = [sample.metainfo for sample in samples]
        return self.rpn_head.predict_by_feat(*maps, batch_img_metas=metas, cfg=cfg)

    def _proposals(self, features: Sequence[Tensor], samples: SampleList) -> InstanceList:
        if "proposals" in samples[0]:
            return [sample.proposals for sample in samples]
        if not self.with_rpn:
            raise UserError("This model has no rpn_head: give it --proposals or a proposal_file")
        return self._rpn_proposals(self._rpn_maps(features), samples, self.test_cfg.rpn)

    def predict(
        self, batch_inputs: Tensor, batch_data_samples: SampleList, rescale: bool = True
    ) -> SampleList:
        for image, sample in zip(batch_inputs, batch_data_samples, strict=True):
            height, width = sample.img_shape[:2]
            sample.pred_instances = self._detect(image[None, :, :height, :width], sample, rescale)
        return batch_data_samples

    def _detect(self, image: Tensor, sample: DetDataSample, rescale: bool) -> InstanceData:
        cfg, features = self.test_cfg.rcnn, self.extract_feat(image)
        proposals = self._proposals(features, [sample])[0].bboxes
        scorers = self._scorers(image, cfg, features)
        scorers += [one for member in self.ensemble for one in member._scorers(image, cfg)]
        limits = proposals.new_tensor([image.shape[3], image.shape[2]] * 2)
        regress = cfg.get("regress", self.roi_head.bbox_head.loss_bbox.loss_weight > 0)
        passes = cfg.get("localisations", 1)
        scored = localise(views.averaged(scorers), proposals, limits, passes, regress)
        found, rows = select(*scored, cfg)
        wanted = found.scores >= sample.get("lowest_score", 0)  # A mask is as large as the image.
        found, rows = found[wanted], rows[wanted]
        if self.roi_head.with_mask:
            return self.roi_head.predict_mask(features, [sample.metainfo], [found], rescale)[0]
        if rescale:
            found.bboxes /= limits.new_tensor(sample.scale_factor).repeat(2)
            if "proposal_masks" in sample:
                found.masks = _masks_of(sample, rows % max(len(proposals), 1))
        return found

    def _scorers(
        self, image: Tensor, cfg: ConfigType, features: Sequence[Tensor] | None = None
    ) -> list[views.Scorer]:
        """This model's views of an image, whose plain ``features`` may be known already."""

        def look(seen: Tensor) -> views.Scorer:
            known = features if seen is image else None
            scorer = partial(self.roi_head.score, known or self.extract_feat(seen))
            bins = self.roi_head.bbox_roi_extractor.roi_layers[0].output_size[0]
            return views.fractional(scorer, cfg.get("fractional_pooling", 1), bins)

        view: Any = partial(views.pyramid, look, **cfg["pyramid"]) if cfg.get("pyramid") else look
        return [view(image), *([views.mirrored(view, image)] if cfg.get("flip") else [])]


def _masks_of(sample: DetDataSample, rows: Tensor) -> Tensor:
    """(D, H, W) bool: the masks of some proposals, in the original image."""
    shape = sample.ori_shape[:2]
    bitmaps = torch.zeros(len(rows), *shape, dtype=torch.bool)
    for bitmap, row in zip(bitmaps.numpy(), rows.tolist(), strict=True):
        bitmap[:] = masks.decode(masks.run_lengths(sample.proposal_masks[row], *shape))
    return bitmaps.to(rows.device)


@MODELS.register_module("RegionTestAugmentation")
def with_refinements(module: ConfigType, **refinements: Any) -> nn.Module:
    """The ``tta_model`` of mmdet's ``--tta``: the same detector, with more of ``test_cfg.rcnn``."""
    test_cfg = {**module["test_cfg"], "rcnn": {**module["test_cfg"]["rcnn"], **refinements}}
    return MODELS.build(type(module)({**module, "test_cfg": test_cfg}))
