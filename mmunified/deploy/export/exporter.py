"""From a checkpoint's model to a checked file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from mmdet.structures import DetDataSample

from mmunified.cpc import CPC
from mmunified.data.synthetic import random_boxes
from mmunified.data.transforms import GREY
from mmunified.deploy.export import checking, onnx_format
from mmunified.deploy.export.description import Description
from mmunified.deploy.export.formats import last_line
from mmunified.deploy.export.graphs import (
    EncoderGraph,
    Graph,
    UniTGraph,
    YOLORGraph,
    spell_out_layer_norms,
)
from mmunified.deploy.export.model import ExportedModel, Feeder, export_config
from mmunified.deploy.export.region_graphs import GivenRegionGraph, RegionGraph, YOLORMultiPathGraph
from mmunified.deploy.fast import folded
from mmunified.deploy.pipeline import Pipeline
from mmunified.deploy.predictor import DEFAULT_SCORE, run
from mmunified.deploy.stored import StoredModel
from mmunified.deploy.tasks import Task, named_task, tasks_of
from mmunified.errors import UserError, listing
from mmunified.rcnn import RegionDetector
from mmunified.unified import ImplicitUniT, YOLORMultiPath
from mmunified.unit import UniT
from mmunified.yolor import YOLOR

# By exact class: a subclass may predict otherwise.
_GRAPHS: dict[type, type[Graph]] = {
    YOLOR: YOLORGraph,
    YOLORMultiPath: YOLORMultiPathGraph,
    RegionDetector: RegionGraph,
    UniT: UniTGraph,
    ImplicitUniT: UniTGraph,
    CPC: EncoderGraph,
}
# Heights and widths. Primes leave no half pixel that could be rounded either way.
_TRACED, _WIDE, _TALL, _BLANK = (251, 257), (389, 641), (157, 113), (211, 163)
_TEXTS = ("what is it", "Is the small red one left of the others, or not?", "A café. ", "no")
_PROPOSALS = 40  # and a few more, so that the number differs from image to image


class Case(NamedTuple):
    """A batch to compare on, and PyTorch's data samples for it that score above ``lowest``."""

    name: str
    images: list[Any]
    wanted: list[DetDataSample]
    lowest: float


class Exporter:
    """Asks the unfolded model for its answers first, in float32, then folds and traces it.

    Args:
        given_proposals: The export takes proposals, as it does anyway for a model with no RPN.
    """

    def __init__(self, stored: StoredModel, task: str | None, given_proposals: bool) -> None:
        model: Any = stored.build()
        if type(model) not in _GRAPHS:
            raise UserError(
                f"{type(model).__name__} cannot be exported, only "
                f"{listing([kind.__name__ for kind in _GRAPHS])}. MMDeploy exports mmdet's own"
            )
        kind = _GRAPHS[type(model)]
        if given_proposals and kind is not RegionGraph:
            raise UserError("--given-proposals is for Fast R-CNN and MultiPath: leave it out")
        if kind is RegionGraph and (given_proposals or not model.with_rpn):
            kind = GivenRegionGraph
        model.test_dtype = "float32"
        self.task: Task = named_task(tasks_of(model, stored.classes), task)
        self.pipeline = Pipeline(stored.cfg)
        self.graph = kind(model, self.task, self.pipeline.steps.transforms)
        self.inputs = self.graph.inputs
        self._plain = Pipeline(export_config("proposals" in self.inputs))

    def description(self, **more: Any) -> Description:
        model, task = self.graph.model, self.task
        if task.texts:
            encoder = model.text_encoder
            more["tokeniser"] = {
                "vocabulary": encoder.vocabulary_list(),
                **encoder.spelling,
                "max_tokens": min(model.tasks[task.name].max_tokens, encoder.max_tokens),
            }
        names = list(self.inputs), list(self.graph.outputs)
        return Description(type(model).__name__, task, *names, self.pipeline.side, **more)

    def cases(self, pictures: Sequence[np.ndarray]) -> list[Case]:
        """Other sizes and batches than the traced one, from three pictures, and a blank image."""
        if not self.task.image:
            return [self.case(f"{count} texts", [None] * count) for count in (4, 2)]
        wide = [_resized(picture, _WIDE) for picture in pictures[:2]]
        cases = [
            self.case(f"2 images of {_WIDE[1]}x{_WIDE[0]}", wide),
            self.case(f"an image of {_TALL[1]}x{_TALL[0]}", [_resized(pictures[2], _TALL)]),
        ]
        blank = self.case("a blank image", [np.full((*_BLANK, 3), GREY, np.uint8)])
        if self.task.detects:  # The threshold is one that leaves nothing.
            (sample,) = blank.wanted
            lowest = max([DEFAULT_SCORE, *(sample.pred_instances.scores + 0.05).tolist()])
            sample.pred_instances = sample.pred_instances[:0]
            blank = blank._replace(name="a blank image with no detections", lowest=lowest)
        return [*cases, blank]

    def case(self, name: str, images: list[Any], lowest: float = 0) -> Case:
        """If the graph resizes to within a grey level, PyTorch gets its pixels: proposals jump."""
        prepared = self._prepared(self.pipeline, images, lowest)
        for image, one in zip(images, prepared, strict=True):
            if image is not None:
                own = self.graph.pixels.resized(torch.from_numpy(image)[None])[0]
                if own.shape == one["inputs"].shape and (own - one["inputs"]).abs().max() <= 1:
                    one["inputs"] = own.byte()
        wanted = [run(self.graph.model, [one])[0] for one in prepared]
        for sample in wanted if self.task.detects else ():
            sample.pred_instances = sample.pred_instances[sample.pred_instances.scores > lowest]
        return Case(name, images, wanted, lowest)

    def write_onnx(self, path: Path, description: Description, picture: np.ndarray) -> None:
        """This uses the model up, so that its memory is free for the runtime."""
        (one,) = self._prepared(self._plain, [_resized(picture, _TRACED)], 0)
        example = Feeder(description)([one["inputs"]], [one["data_samples"]])
        graph = vars(self).pop("graph")
        folded(graph.model)
        spell_out_layer_norms(graph)
        try:
            onnx_format.write(graph, example, path, description)
        except RuntimeError as error:
            raise UserError(
                f"PyTorch cannot put this model into ONNX: {last_line(error)}. Use another backbone"
            ) from error

    def check(
        self, path: Path, cases: Sequence[Case], tolerance: checking.Tolerance
    ) -> list[dict[str, Any]]:
        """Runs the file as `predict` will. Raises ``checking.Mismatch``."""
        model, reports = ExportedModel(str(path)), []
        for name, images, wanted, lowest in cases:
            prepared = self._prepared(self._plain, images, lowest)
            try:
                found = run(model, prepared)
            except Exception as error:  # The runtimes' exceptions have no common base.
                cause = last_line(error.__cause__ or error)
                raise checking.Mismatch(f"on {name}, it fails: {cause}") from error
            counts = checking.compare(wanted, found, tolerance, f"on {name}", lowest)
            reports.append({"case": name} | (counts if counts["detections"] else {}))
        return reports

    def _prepared(self, pipeline: Pipeline, images: Sequence[Any], lowest: float) -> list[dict]:
        prepared = []
        for index, image in enumerate(images):
            one = {"data_samples": DetDataSample()}
            if image is not None:
                boxes = random_boxes(image, _PROPOSALS + index + len(image) % 7)
                given = iter([boxes]) if "proposals" in self.inputs else None
                one = pipeline(image, given)
            text = (_TEXTS * 2)[index % len(_TEXTS) :][: self.task.texts]
            meta = {"task": self.task.name, "lowest_score": lowest}
            one["data_samples"].set_metainfo(meta | ({"text": text} if text else {}))
            prepared.append(one)
        return prepared


def _resized(picture: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    return cv2.resize(picture, shape[::-1], interpolation=cv2.INTER_AREA)
