"""`mmunified bench`: where the time of a prediction goes, on this machine."""

import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.model import BaseDataPreprocessor
from torch import nn

from mmunified.data.images import read_image
from mmunified.data.synthetic import generated_picture, random_boxes
from mmunified.deploy.export.formats import format_of
from mmunified.deploy.predictor import DEFAULT_SCORE, load
from mmunified.ops.cuda_graphs import Replayed
from mmunified.workflows.drawing import write_image

PROPOSALS = 400  # for timing a model that makes none
_WARM_UPS, _FEWEST_PASSES = 2, 5
_TEXT = "What is on the table next to the window?"


def bench(
    checkpoint: str | Path,
    image: str | Path | None = None,
    batch_size: int = 1,
    seconds: float = 3,
    score: float = DEFAULT_SCORE,
    task: str | None = None,
    text: Sequence[str] = (),
    cfg_options: dict | None = None,
) -> dict:
    """The median ``milliseconds`` for one input of each stage, from its file to its results.

    "network" is the time in the model's layers. An export's also holds its resizing and NMS.
    """
    predictor = load(checkpoint, cfg_options=cfg_options, task=task)
    if text and not task:
        predictor = predictor.for_task(None, bool(image), True)
    wanted = predictor.task
    asked = [tuple(text) or (_TEXT,) * wanted.texts] * batch_size if text or wanted.texts else None
    clock = _Clock()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(image or Path(folder, "generated.jpg"))
        if not image:
            write_image(path, generated_picture(0))
        first = read_image(path)
        boxes = random_boxes(first, PROPOSALS)
        given = [boxes] * batch_size if predictor.needs_proposals else None
        read = clock.timing("reading", read_image)
        predictor.pipeline.steps = clock.timing("preparing", predictor.pipeline.steps)

        def predict() -> None:
            images = [read(path) for _ in range(batch_size)] if wanted.image else None
            predictor(images, score, batch_size, 0, given, wanted.name, asked)

        for module in _outermost_layers(predictor.model, predict):
            stage = "preparing" if isinstance(module, BaseDataPreprocessor) else "network"
            module.forward = clock.timing(stage, module.forward)  # type: ignore[method-assign]
        for module in predictor.model.modules():
            for name, method in list(vars(module).items()):
                if isinstance(method, Replayed):  # A graph does not call its layers.
                    setattr(module, name, clock.timing("network", method))
        for _ in range(_WARM_UPS):
            predict()
        passes = list(clock.passes(predict, seconds))

    stages = {
        name: np.array([one[name] for one in passes]) * 1000 / batch_size for name in passes[0]
    }
    total = stages.pop("total")
    stages |= {"post-processing": total - sum(stages.values()), "total": total}
    model = predictor.model
    return {
        "input": f"A {first.shape[1]}x{first.shape[0]} image" if wanted.image else "A text",
        "task": wanted.name,
        "batch_size": batch_size,
        "runtime": format_of(model.path) if predictor.is_export else "pytorch",
        "device": model.session.device if predictor.is_export else _device(model),
        "threads": torch.get_num_threads(),
        "passes": len(passes),
        "milliseconds": {name: float(np.median(times)) for name, times in stages.items()},
        "quartiles": np.percentile(total, [25, 75]).tolist(),
        "per_second": float(1000 / np.median(total)),
    }


def _device(model: nn.Module) -> str:
    return next(model.parameters()).device.type


def _outermost_layers(model: nn.Module, predict: Callable[[], None]) -> set[nn.Module]:
    """The parts that one prediction calls from outside any other. Timing all would slow it."""
    running: list[nn.Module] = []
    outermost = set()

    def enter(module: nn.Module, inputs: Any) -> None:
        if not running:
            outermost.add(module)
        running.append(module)

    def leave(*_: Any) -> None:
        running.pop()

    with ExitStack() as hooks:
        for module in list(model.modules())[1:] or [model]:
            hooks.enter_context(module.register_forward_pre_hook(enter))
            hooks.enter_context(module.register_forward_hook(leave))
        predict()
    return outermost


class _Clock:
    """Sums the seconds of each stage. A call inside a timed one is not counted again."""

    def __init__(self) -> None:
        self._spent: dict[str, float] = defaultdict(float)
        self._is_timing = False

    def timing(self, stage: str, function: Callable) -> Any:
        def timed(*args: Any, **options: Any) -> Any:
            if self._is_timing:
                return function(*args, **options)
            self._is_timing, start = True, _now()
            result = function(*args, **options)
            self._spent[stage] += _now() - start
            self._is_timing = False
            return result

        return timed

    def passes(self, predict: Callable[[], None], seconds: float) -> Iterator[dict[str, float]]:
        count, end = 0, _now() + seconds
        while count < _FEWEST_PASSES or _now() < end:
            self._spent.clear()
            count, start = count + 1, _now()
            predict()
            yield {**self._spent, "total": _now() - start}


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
