"""What `mmunified train` does differently for each kind of model."""

from collections.abc import Callable, Sized
from pathlib import Path
from typing import NamedTuple, Protocol

from mmdet.registry import DATASETS
from mmengine.config import Config

from mmunified.cpc.folder import read_images
from mmunified.data import read_data
from mmunified.data.images import read_image
from mmunified.deploy import load
from mmunified.workflows import pretraining, settings
from mmunified.workflows.drawing import contact_sheet, draw_result, fit_to_cell, write_image
from mmunified.workflows.own_data import use_data

_PICTURED_IMAGES = 8


class Data(Protocol):
    @property
    def source(self) -> Path: ...

    def split(self, name: str) -> Sized: ...

    def report(self) -> str: ...


class Job(NamedTuple):
    read: Callable[[str | Path], Data]
    use_data: Callable[[Config, str | Path], Data]
    set_size: Callable[[Config, int], None]
    draw_samples: Callable[[Path, Config, Path], None]  # checkpoint, its config, the picture


def _draw_detections(checkpoint: Path, cfg: Config, path: Path) -> None:
    dataset = DATASETS.build({**cfg.val_dataloader.dataset, "pipeline": []})
    predictor = load(checkpoint)
    cells, step = [], max(1, len(dataset) // _PICTURED_IMAGES)
    for index in range(0, len(dataset), step)[:_PICTURED_IMAGES]:
        info = dataset.get_data_info(index)
        image = read_image(info["img_path"])
        cell = fit_to_cell(image)  # before drawing, so that the tags stay sharp
        result = predictor(image, tile=0, proposals=info.get("proposals"))
        for one in result["detections"]:
            one["box"] = [value * cell.shape[1] / image.shape[1] for value in one["box"]]
        cells.append(draw_result(cell, result, predictor.classes))
    write_image(path, contact_sheet(cells))


DETECTION = Job(read_data, use_data, settings.set_size, _draw_detections)
PRETRAINING = Job(
    read_images,
    pretraining.use_images,
    pretraining.set_size,
    pretraining.draw_neighbours,
)


def job_for(cfg: Config) -> Job:
    return PRETRAINING if cfg.model.type == "CPC" else DETECTION
