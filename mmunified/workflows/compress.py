"""`mmunified compress`: truncated SVD of a RoI head, and what it costs."""

import copy
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmengine.config import Config
from torch import nn

from mmunified.data import read_data
from mmunified.data.images import read_image
from mmunified.data.synthetic import generated_picture, random_boxes
from mmunified.deploy import load
from mmunified.deploy.stored import StoredModel
from mmunified.engine.coco_metric import headlines
from mmunified.errors import UserError
from mmunified.rcnn.low_rank import factorise, hidden_layers
from mmunified.workflows.bench import PROPOSALS
from mmunified.workflows.evaluate import evaluate
from mmunified.workflows.storing import new_checkpoint_path, write_checkpoint

_SHARES = 1024 / 4096, 256 / 4096  # the published ranks of fc6 and fc7, by their outputs
_SMALLEST_DEFAULT_RANK = 64
_TIMED_PASSES = 5


def compress(
    checkpoint: str | Path,
    out: str | Path,
    data: str | Path | None = None,
    split: str | None = None,
    ranks: Sequence[int] | None = None,
    proposals: str | Path | None = None,
) -> dict:
    """Writes ``out``, and returns the size, speed and, with ``data``, AP ``before`` and ``after``.

    Args:
        ranks: For the layers that read pooled features, and for the later ones.
    """
    out = new_checkpoint_path(out)
    if data:
        read_data(data).split(split or "all")  # A mistake shows before the long part.
    stored, chosen, counts = truncate(StoredModel.read(checkpoint), ranks)
    paths = write_checkpoint(out, stored.cfg, stored.state_dict, stored.meta)
    del stored  # It may be gigabytes.
    result: dict[str, Any] = {**paths, "ranks": chosen}
    for name, file, count in zip(("before", "after"), (Path(checkpoint), out), counts, strict=True):
        result[name] = {"parameters": count, "weights_MB": round(4 * count / 1e6)}
        result[name]["ms_per_image"] = round(1000 * _seconds(file, data), 1)
        if data:
            with tempfile.TemporaryDirectory() as report:
                metrics = evaluate(file, data, split, out=report, proposals=proposals)["metrics"]
            result[name] |= headlines(metrics)
    return result


def truncate(
    stored: StoredModel, ranks: Sequence[int] | None = None, factors: Callable = factorise
) -> tuple[StoredModel, dict[str, int], list[int]]:
    """The smaller model, the rank of each layer, and the parameter counts before and after."""
    checkpoint, cfg = stored.path, copy.deepcopy(stored.cfg)
    model, state, chosen = stored.build(), dict(stored.state_dict), {}
    before = after = sum(parameter.numel() for parameter in model.parameters())
    for prefix, settings in _box_heads(cfg.model):
        if settings["type"] == "LowRankHead":
            raise UserError(f"{checkpoint} is compressed already: start from the original")
        own, layers = {}, hidden_layers(model.get_submodule(prefix))
        for name, layer in layers.items():
            is_later = any(
                x.out_features == layer.in_features for x in layers.values() if x is not layer
            )
            rank, key = _rank(layer, ranks, is_later), f"{prefix}.{name}"
            saved = layer.weight.numel() - rank * sum(layer.weight.shape)
            if saved > 0:
                own[name] = chosen[key] = rank
                after -= saved
                for part in layer.state_dict():
                    del state[f"{key}.{part}"]
                state |= {f"{key}.{part}": x for part, x in factors(layer, rank).items()}
        wrapped = dict(settings)
        settings.clear()
        settings.update(type="LowRankHead", wraps=wrapped, ranks=own)
    if not chosen:
        raise UserError(
            f"{checkpoint} has no fully connected layer in a RoI head that these ranks would "
            "shrink. Give a two-stage detector, or lower --ranks"
        )
    return replace(stored, cfg=cfg, state_dict=state), chosen, [before, after]


def _box_heads(model: Config, prefix: str = "") -> Iterator[tuple[str, dict]]:
    """The name and settings of each box head: a cascade and an ensemble have several."""
    roi_head = model.get("roi_head") or {}
    if "num_stages" in roi_head and isinstance(roi_head["bbox_head"], dict):  # one for all stages
        roi_head["bbox_head"] = [dict(roi_head["bbox_head"]) for _ in range(roi_head["num_stages"])]
    heads = roi_head.get("bbox_head") or []
    if isinstance(heads, dict):
        yield f"{prefix}roi_head.bbox_head", heads
    else:
        yield from ((f"{prefix}roi_head.bbox_head.{n}", head) for n, head in enumerate(heads))
    for index, member in enumerate(model.get("ensemble", ())):
        yield from _box_heads(member, f"{prefix}ensemble.{index}.")


def _rank(layer: nn.Linear, ranks: Sequence[int] | None, is_later: bool) -> int:
    if ranks:
        return ranks[is_later]
    return max(_SMALLEST_DEFAULT_RANK, round(layer.out_features * _SHARES[is_later]))


def _seconds(checkpoint: Path, data: str | Path | None) -> float:
    """The median time to predict on one image, from the data or generated."""
    predictor = load(checkpoint)
    image = read_image(read_data(data).everything[0].path) if data else generated_picture(0)
    given = random_boxes(image, PROPOSALS) if predictor.needs_proposals else None
    times = []
    for _ in range(1 + _TIMED_PASSES):
        start = time.perf_counter()
        predictor(image, tile=0, proposals=given)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])
