"""The YOLOR detector."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from mmdet.models import SingleStageDetector
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample, SampleList
from mmdet.utils import ConfigType, OptConfigType, OptMultiConfig
from mmengine.structures import BaseDataElement, InstanceData
from torch import Tensor, nn

from mmunified.data.transforms import GREY
from mmunified.errors import UserError
from mmunified.host.precision import MixedPrecisionModel, autocast
from mmunified.yolor.variants import VariantSetting

_PLAIN_VIEW = ((1.0, False),)
_WITH_VARIANT = ("YOLORBackbone", "YOLORNeck")


class _View(NamedTuple):
    """One pass over images that were scaled, perhaps flipped, and padded."""

    boxes: Tensor  # (N, P, 4), in the pixels of the images as they came
    scores: Tensor  # (N, P, K)
    features: tuple[Tensor, ...]
    maps: list[Tensor]
    origin: Tensor  # (4,): x and y, twice, of the image within its padding


@MODELS.register_module()
class YOLOR(SingleStageDetector, MixedPrecisionModel):
    """A backbone, a neck, a ``YOLORHead``, and optional heads for whole-image tasks.

    Each part's input widths follow from the part before it. At test time each image is padded by
    itself, so its detections do not depend on the rest of the batch.

    Args:
        variant: The default of a ``YOLORBackbone`` and a ``YOLORNeck``.
        task_heads: Heads by name, which read the neck's features.
        test_cfg: The head's settings, and two more. ``pad_to``: each side is padded evenly with
            grey to a multiple of it, by at least half of it. ``views``: pairs of (scale, flip)
            whose candidates are pooled before NMS.
        test_dtype: "auto" is bfloat16 where the hardware has it. Also "bfloat16" or "float32".
    """

    def __init__(
        self,
        backbone: ConfigType,
        neck: ConfigType,
        bbox_head: ConfigType,
        variant: VariantSetting = "csp",
        task_heads: OptConfigType = None,
        train_cfg: OptConfigType = None,
        test_cfg: OptConfigType = None,
        test_dtype: str = "auto",
        data_preprocessor: OptConfigType = None,
        init_cfg: OptMultiConfig = None,
    ) -> None:
        # The parent builds all parts at once, and here each needs the one before it.
        super(SingleStageDetector, self).__init__(data_preprocessor, init_cfg)
        self.train_cfg, self.test_cfg, self.test_dtype = train_cfg, test_cfg or {}, test_dtype
        backbone, neck = (
            {"variant": variant, **part}
            if part.get("wraps", part)["type"] in _WITH_VARIANT
            else part
            for part in (backbone, neck)
        )
        self.backbone = MODELS.build(backbone)
        self.neck = MODELS.build({"in_channels": _output_widths(self.backbone), **neck})
        self.widths = widths = _output_widths(self.backbone, self.neck)
        self.bbox_head = MODELS.build(
            {"in_channels": widths, "train_cfg": train_cfg, "test_cfg": test_cfg, **bbox_head}
        )
        if untyped := [name for name, head in (task_heads or {}).items() if "type" not in head]:
            raise UserError(f"model.task_heads.{untyped[0]} has no type: check the task's name")
        shared = {"in_channels": widths, "num_classes": self.bbox_head.num_classes}
        self.task_heads: Any = nn.ModuleDict(
            {name: MODELS.build({**shared, **head}) for name, head in (task_heads or {}).items()}
        )
        self.to(memory_format=torch.channels_last)

    def extract_feat(self, batch_inputs: Tensor) -> tuple[Tensor, ...]:
        multiple = self.bbox_head.strides[-1]
        height, width = batch_inputs.shape[-2:]
        if torch.jit.is_tracing() or height % multiple or width % multiple:
            batch_inputs = self._pad(batch_inputs, (0, -width % multiple, 0, -height % multiple))
        images = batch_inputs.contiguous(memory_format=torch.channels_last)
        features = self.neck(self.backbone(images))
        strides = [images.shape[-1] // x.shape[-1] for x in features]
        if strides != self.bbox_head.strides:  # The boxes would be wrong, with no other sign.
            raise UserError(
                f"The head needs strides {self.bbox_head.strides} and gets {strides}: change the "
                "backbone's out_indices"
            )
        return features

    def _pad(self, images: Tensor, padding: Sequence[int]) -> Tensor:
        """Pads with grey, as the data preprocessor normalises it."""
        mean, std = (getattr(self.data_preprocessor, *pair) for pair in (("mean", 0), ("std", 1)))
        grey = (GREY - mean) / std
        return F.pad(images - grey, padding) + grey

    def padded(self, images: Tensor) -> tuple[Tensor, int, int]:
        """The images as ``pad_to`` has them at test time, and the padding's left and top."""
        step = self.test_cfg.get("pad_to", 64)
        half = (step + 1) // 2
        rows, columns = (half + -(side + half) % step for side in images.shape[-2:])
        left, top = columns // 2, rows // 2
        return self._pad(images, (left, columns - left, top, rows - top)), left, top

    def loss(self, batch_inputs: Tensor, batch_data_samples: SampleList) -> dict[str, Tensor]:
        features = self.extract_feat(batch_inputs)
        losses = self._losses(features, batch_data_samples)
        for head in self.task_heads.values():
            losses.update(head.loss(head(features), batch_data_samples))
        return losses

    def _losses(self, features: Sequence[Tensor], samples: SampleList) -> dict[str, Tensor]:
        return self.bbox_head.loss(features, samples)

    def steady_part(self) -> tuple[str, list[nn.Module]]:
        """For ``ReplayedStepsHook``."""
        return "extract_feat", [self.backbone, self.neck]

    def dense_outputs(self, images: Tensor) -> tuple:
        """The features, the head's maps, and its candidates' boxes and scores."""
        features = self.extract_feat(images)
        (maps,) = self.bbox_head(features)
        return features, maps, *self.bbox_head.candidates(maps)

    def _refined(
        self, features: Sequence[Tensor], boxes: Tensor, scores: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Boxes and scores before NMS. A second stage overrides this and ``_losses``."""
        return boxes, scores

    def predict(
        self, batch_inputs: Tensor, batch_data_samples: SampleList, rescale: bool = True
    ) -> SampleList:
        for images, samples in _same_size_groups(batch_inputs, batch_data_samples):
            self._predict_group(images, samples, rescale)
        return batch_data_samples

    def val_step(self, data: dict) -> list:
        """The predictions and then, in the form that ``ValLoop`` averages, the losses."""
        with autocast(*self.test_setting()):
            return self._validate(self.data_preprocessor(data, False))

    def _validate(self, data: dict) -> list:
        if any("labels" not in sample.get("gt_instances", ()) for sample in data["data_samples"]):
            return self.predict(data["inputs"], data["data_samples"])
        losses: dict[str, list[Tensor]] = defaultdict(list)
        ordered, task_outputs = [], []
        for images, samples in _same_size_groups(data["inputs"], data["data_samples"]):
            view, outputs = self._predict_group(images, samples, rescale=True)
            truth = [_in_input_pixels(sample, view.origin) for sample in samples]
            for name, value in self.bbox_head.loss_by_feat(view.maps, truth).items():
                losses[name] += [value] * len(samples)
            ordered += samples
            task_outputs.append(outputs)
        for head, *outputs in zip(self.task_heads.values(), *task_outputs, strict=True):
            for name, value in head.loss(torch.cat(outputs), ordered).items():
                losses[name] = [value] * len(ordered)
        return [*data["data_samples"], BaseDataElement(loss=dict(losses))]

    def _predict_group(
        self, images: Tensor, samples: SampleList, rescale: bool
    ) -> tuple[_View, list[Tensor]]:
        """Adds predictions to the samples. Returns the first view, and its task heads' outputs."""
        views = [self._view(images, *view) for view in self.test_cfg.get("views", _PLAIN_VIEW)]
        boxes = torch.cat([view.boxes for view in views], dim=1)
        scores = torch.cat([view.scores for view in views], dim=1)
        for sample, *pooled in zip(samples, boxes, scores, strict=True):
            sample.pred_instances = self.bbox_head.select(*pooled, sample.metainfo, rescale)
        outputs = [head(views[0].features) for head in self.task_heads.values()]
        for head, output in zip(self.task_heads.values(), outputs, strict=True):
            head.predict(output, samples)
        return views[0], outputs

    def _view(self, images: Tensor, scale: float, flip: bool) -> _View:
        height, width = images.shape[-2:]
        if scale != 1:
            size = max(1, round(height * scale)), max(1, round(width * scale))
            images = F.interpolate(images, size, mode="bilinear")
        if flip:
            images = images.flip(-1)
        padded, left, top = self.padded(images)
        origin = padded.new_tensor([left, top] * 2)
        zoom = padded.new_tensor([images.shape[-1] / width, images.shape[-2] / height] * 2)
        features, maps, *candidates = self.dense_outputs(padded)
        boxes, scores = self._refined(features, *candidates)
        boxes = (boxes - origin) / zoom
        if flip:
            boxes[..., [0, 2]] = width - boxes[..., [2, 0]]
        return _View(boxes, scores, features, maps, origin)


@MODELS.register_module("YOLORTestAugmentation")
def with_views(module: ConfigType, views: Sequence[tuple[float, bool]]) -> nn.Module:
    """The ``tta_model`` of mmdet's ``--tta``: the same detector, with more views."""
    return MODELS.build({**module, "test_cfg": {**module.get("test_cfg", {}), "views": views}})


@torch.no_grad()
def _output_widths(*parts: nn.Module) -> list[int]:
    """The channels of each map that the last of ``parts`` returns."""
    declared = getattr(parts[-1], "out_channels", None)
    if isinstance(declared, tuple):
        return list(declared)
    network = nn.Sequential(*parts).eval()
    maps = network(torch.zeros(1, 3, 128, 128))
    network.train()
    if any(a.shape[-1] != 2 * b.shape[-1] for a, b in zip(maps, maps[1:], strict=False)):
        raise UserError(
            f"YOLOR needs maps that halve from level to level, and {type(parts[-1]).__name__} "
            f"gives strides {[128 // m.shape[-1] for m in maps]}"
        )
    return [m.shape[1] for m in maps]


def _same_size_groups(inputs: Tensor, samples: SampleList) -> list[tuple[Tensor, SampleList]]:
    """The batch split by image size, without the padding that stacked it."""
    groups = defaultdict(list)
    for index, sample in enumerate(samples):
        groups[tuple(sample.img_shape[:2])].append(index)
    return [
        (inputs[indices, :, :height, :width], [samples[i] for i in indices])
        for (height, width), indices in groups.items()
    ]


def _in_input_pixels(sample: DetDataSample, origin: Tensor) -> InstanceData:
    """Test pipelines leave the ground truth in the original image's pixels."""
    truth = sample.gt_instances
    boxes = truth.bboxes * origin.new_tensor(sample.scale_factor).repeat(2) + origin
    return InstanceData(bboxes=boxes, labels=truth.labels)
