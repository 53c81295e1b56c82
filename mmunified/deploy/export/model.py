"""An export in the place of a model, so that prediction and testing treat both alike."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.datasets.transforms import PackDetInputs
from mmdet.registry import MODELS, TRANSFORMS
from mmdet.structures import DetDataSample, SampleList
from mmengine.config import Config
from mmengine.structures import InstanceData
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from mmunified.data.transforms import loading_steps
from mmunified.deploy.export import formats
from mmunified.deploy.export.description import Description
from mmunified.deploy.export.formats import Arrays
from mmunified.deploy.stored import StoredModel
from mmunified.errors import UserError
from mmunified.unit.tokeniser import Tokeniser

_MOST_IMAGES, _MOST_PIXELS = 8, 2**24  # in one run, which resizes in float32


@TRANSFORMS.register_module()
class PackExportInputs(PackDetInputs):
    """Leaves the image as it was read, (H, W, 3)."""

    def transform(self, results: dict) -> dict:
        image = results.pop("img")
        return {**super().transform(results), "inputs": image}


def describe_file(path: Path) -> Description:
    with formats.naming_damage(path):
        return Description.from_json(_module_for(path).described(path), path)


def _module_for(path: Path) -> Any:
    return formats.format_module(str(formats.format_of(path)))


def read_model(path: str | Path, cfg_options: dict | None = None) -> StoredModel:
    """A checkpoint, or an export in the same form. An export refuses options for its model."""
    file = formats.find_export(path)
    if file is None:
        return StoredModel.read(path)
    if fixed := [key for key in cfg_options or {} if key.partition(".")[0] == "model"]:
        raise UserError(f"{fixed[0]} is fixed in an export: give it to `mmunified export`")
    about = describe_file(file)
    cfg = export_config("proposals" in about.inputs)
    cfg.model = {"type": ExportedModel.__name__, "path": str(file)}
    cfg.test_dataloader.dataset.split_seed, cfg.test_evaluator = about.split_seed, about.evaluator
    meta = {"dataset_meta": about.dataset_meta}
    return StoredModel(file, cfg, about.task.classes, {}, set(about.trained_on), meta)


def export_config(takes_proposals: bool) -> Config:
    """A test pipeline that only reads."""
    keys = "img_id", "img_path", "ori_shape", "img_shape", "instances", "proposal_masks"
    pipeline = [
        *loading_steps(),
        *[{"type": "WithProposals", "transforms": []}] * takes_proposals,
        {"type": "LoadAnnotations"},
        {"type": PackExportInputs.__name__, "meta_keys": keys},
    ]
    loader = {"dataset": {"pipeline": pipeline}}
    return Config({"test_dataloader": loader}, format_python_code=False)


class Feeder:
    """Turns images and their data samples into an export's inputs."""

    def __init__(self, description: Description) -> None:
        self.description = description

    @cached_property
    def _tokeniser(self) -> Tokeniser:
        settings = self.description.tokeniser
        return Tokeniser(**{key: settings[key] for key in settings.keys() - {"max_tokens"}})

    def __call__(self, images: Sequence[np.ndarray], samples: SampleList) -> Arrays:
        wanted, inputs = self.description.inputs, {}
        if "images" in wanted:
            inputs["images"] = np.stack(images)
        if "score" in wanted:
            lowest = min(sample.get("lowest_score", 0) for sample in samples)
            inputs["score"] = np.nextafter(np.array([lowest], np.float32), 0)  # It may be equalled.
        if "proposals" in wanted:
            inputs["proposals"] = pad_sequence(list(map(_proposals, samples)), True).numpy()
        if "ids" in wanted:
            longest = self.description.tokeniser["max_tokens"]
            tokens = self._tokeniser([sample.text for sample in samples], longest)
            inputs |= {name: part.numpy() for name, part in tokens._asdict().items()}
        return inputs


def _proposals(sample: DetDataSample) -> Tensor:
    if "proposals" not in sample:
        raise UserError("This export scores given proposals: give it --proposals")
    if "proposal_masks" in sample:
        raise UserError("An export gives no masks: use the checkpoint, or proposals without them")
    return sample.proposals.bboxes if len(sample.proposals) else torch.zeros(1, 4)


@MODELS.register_module()
class ExportedModel(nn.Module):
    """A sample's metainfo may give its ``text`` and the ``lowest_score`` of interest."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.path, self.description = Path(path), describe_file(Path(path))
        self.feeder, self.on_gpu = Feeder(self.description), torch.cuda.is_available()

    def to(self, device: Any) -> "ExportedModel":  # type: ignore[override]
        self.on_gpu = torch.device(device).type == "cuda"
        return self

    @cached_property
    def session(self) -> formats.Session:
        with formats.naming_damage(self.path):
            return _module_for(self.path).start(self.path, self.on_gpu)

    def forward(self, inputs: Arrays) -> Arrays:
        return self.session.run(inputs)

    def test_step(self, data: dict) -> SampleList:
        samples = data["data_samples"]
        images = data.get("inputs") or [np.zeros(1)] * len(samples)
        by_shape = defaultdict(list)
        for index, image in enumerate(images):
            by_shape[image.shape].append(index)
        for shape, indices in by_shape.items():
            count = int(np.clip(_MOST_PIXELS // np.prod(shape[:2]), 1, _MOST_IMAGES))
            for batch in (indices[at : at + count] for at in range(0, len(indices), count)):
                outputs = self(self.feeder(*([x[i] for i in batch] for x in (images, samples))))
                for row, index in enumerate(batch):
                    _add_results(samples[index], {k: x[row, ...] for k, x in outputs.items()})
        return samples


def _add_results(sample: DetDataSample, arrays: Arrays) -> None:
    """Under the names that the model itself uses."""
    outputs = {name: torch.from_numpy(array) for name, array in arrays.items()}
    if "answer" in outputs:
        sample.pred_label = int(outputs.pop("answer"))
        sample.pred_scores = outputs.pop("label_scores")
    for name in outputs.keys() & {"label_scores", "embedding"}:
        sample.set_data({f"pred_{name}": outputs.pop(name)})
    if "boxes" in outputs:
        outputs["bboxes"], is_found = outputs.pop("boxes"), outputs["scores"] > 0
        sample.pred_instances = InstanceData(**{k: x[is_found] for k, x in outputs.items()})
