"""Times RoI max pooling and multipath-vgg16 beside stock operations, interleaved.

    python tools/benchmark_rcnn.py [--only pooling|prediction] [--image FILE]

Uses a GPU if there is one. The weights are seeded, and the proposals are random: their sides run
from 24 to 600 pixels, evenly on a log scale.
"""

import argparse
import copy
from collections.abc import Iterator
from functools import partial

import cv2
import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from benchmark_step import compare
from mmdet.models.layers import multiclass_nms
from mmdet.registry import MODELS
from mmengine.device import get_device
from mmengine.registry import init_default_scope
from torch import Tensor

from mmunified.data.images import read_image
from mmunified.deploy import Predictor
from mmunified.deploy.stored import StoredModel
from mmunified.ops.roi_pool import roi_max_pool
from mmunified.workflows.compress import truncate
from mmunified.workflows.zoo import load_config

WIDTHS = {4: 256, 8: 512, 16: 512}
TOWERS = [(1, (16, 8, 4)), (1.5, (16, 8)), (2, (16, 8)), (4, (16,)), (1.5, (16, 8, 4))]
BLOCKS = sorted({(region, stride) for region, strides in TOWERS for stride in strides})


def random_proposals(count: int, height: int, width: int) -> Tensor:
    generator, limits = torch.Generator().manual_seed(0), torch.tensor([width, height])
    size = 24 * 25 ** torch.rand(count, 1, generator=generator)
    aspect = 2 ** (torch.rand(count, 1, generator=generator) - 0.5)
    sides = torch.cat([size * aspect, size / aspect], 1).minimum(limits)
    low = (limits - sides) * torch.rand(count, 2, generator=generator)
    return torch.cat([low, low + sides], 1)


def enlarged(boxes: Tensor, region: float) -> Tensor:
    centre, half = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2 * region
    return F.pad(torch.cat([centre - half, centre + half], 1), (1, 0))


def pooling_rows(count: int, rounds: int) -> Iterator[str]:
    """Each side gets its own layout: channels first for torchvision, and last for ours."""
    boxes = random_proposals(count, 800, 1000).to(get_device())
    sides, last = [], {}
    for pool, layout in (
        (torchvision.ops.roi_pool, torch.contiguous_format),
        (roi_max_pool, torch.channels_last),
    ):
        torch.manual_seed(0)
        like = {"device": get_device(), "memory_format": layout}
        maps = {s: torch.randn(1, c, 800 // s, 1000 // s).to(**like) for s, c in WIDTHS.items()}
        upstream = {s: torch.randn(count, c, 7, 7).to(**like) for s, c in WIDTHS.items()}
        sides.append((pool, {s: x.relu().requires_grad_() for s, x in maps.items()}, upstream))

    def run(pool: object, maps: dict, upstream: dict, backward: bool) -> None:
        last[pool] = []
        for region, stride in BLOCKS:
            with torch.set_grad_enabled(backward):
                result = pool(maps[stride], enlarged(boxes, region), 7, 1 / stride)
            if backward:
                (result,) = torch.autograd.grad(result, maps[stride], upstream[stride])
            last[pool].append(result)

    for backward in (False, True):
        name = f"RoI max pooling, {count} proposals, forward{' and backward' * backward}, float32"
        works = [partial(run, *side, backward) for side in sides]
        row = compare(name, "torchvision", *works, rounds)
        yield f"{row} {'identical' if all(map(torch.equal, *last.values())) else 'not identical'} |"


@torch.no_grad()
def plainly(model: torch.nn.Module, image: np.ndarray, boxes: Tensor) -> Tensor:
    """The same network from stock operations, in float32, tower by tower. Returns the scores."""
    pixels = torch.from_numpy(image).permute(2, 0, 1)
    x = model.data_preprocessor({"inputs": [pixels]})["inputs"].contiguous()
    boxes, maps = boxes.to(x.device), dict(zip(WIDTHS, model.backbone(x), strict=True))
    head, hidden = model.roi_head.bbox_head, []
    layers = zip(TOWERS, model.roi_head.bbox_roi_extractor.reductions, head.towers, strict=True)
    for (region, strides), reduction, tower in layers:
        rois = enlarged(boxes, region)
        blocks = [torchvision.ops.roi_pool(maps[s], rois, 7, 1 / s) for s in strides]
        blocks = [F.normalize(block.flatten(1)).view_as(block) for block in blocks]
        hidden.append(tower(reduction(1000 * torch.cat(blocks, 1))))
    scores = head.probabilities(head.fc_cls(torch.cat(hidden[:-1], 1)))
    moved = head.bbox_coder.decode(boxes, head.fc_reg(hidden[-1]), image.shape[:2])
    return multiclass_nms(moved, scores, 0, model.test_cfg.rcnn.nms, 100)[0][:, 4]


def prediction_rows(image: np.ndarray, rounds: int) -> Iterator[str]:
    cfg = load_config("multipath-vgg16")
    cfg.model.backbone.init_cfg = cfg.model.roi_head.bbox_head.init_cfg = None
    cfg.test_dataloader.dataset.pipeline[2].max_proposals = None
    torch.manual_seed(0)
    plain = MODELS.build(cfg.model).to(memory_format=torch.contiguous_format).eval()
    plain.init_weights()
    state = plain.state_dict()
    plain.to(get_device())
    boxes, wanted = random_proposals(400, *image.shape[:2]), []

    def variant(dtype: str, svd: bool) -> Predictor:
        own = copy.deepcopy(cfg)
        own.model.test_dtype = dtype
        stored = StoredModel(None, own, tuple(map(str, range(80))), state, set(), {})
        return Predictor(truncate(stored, factors=seeded)[0] if svd else stored)

    for dtype, svd in (("float32", False), ("auto", False), ("auto", True)):
        ours, found = variant(dtype, svd), []
        row = compare(
            f"multipath-vgg16, 400 proposals, {dtype}{', SVD' * svd}",
            "stock operations, float32",
            lambda: wanted.append(plainly(plain, image, boxes).cpu()),
            lambda: found.append(ours(image, 0, proposals=boxes.numpy())["detections"]),  # noqa: B023
            rounds,
        )
        scores = torch.tensor([one["score"] for one in found[-1]])
        gap = ((scores - wanted[-1]) / wanted[-1]).abs().max()
        yield f"{row} {'not compared' if svd else f'scores within {gap:.2%}'} |"


def seeded(layer: torch.nn.Linear, rank: int) -> dict[str, Tensor]:
    """Factors of the right shapes. Random weights have no useful SVD, and it takes minutes."""
    weight = layer.weight.data
    return {"0.weight": weight[:rank], "1.weight": weight[:, :rank], "1.bias": layer.bias.data}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=("pooling", "prediction"))
    parser.add_argument("--image", help="resized to 1000×800; by default noise")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    init_default_scope("mmdet")
    print(
        "| Work | Beside | Theirs, ms | Ours, ms | Ratio (range) | Results |\n" + "|---" * 6 + "|"
    )
    rows: list[Iterator[str]] = []
    if arguments.only != "prediction":
        rows += [pooling_rows(count, arguments.rounds) for count in (64, 400)]
    if arguments.only != "pooling":
        image = np.random.default_rng(0).integers(256, size=(800, 1000, 3), dtype=np.uint8)
        if arguments.image:
            image = cv2.resize(read_image(arguments.image), (1000, 800))
        rows.append(prediction_rows(image, arguments.rounds))
    for table in rows:
        for row in table:
            print(row, flush=True)


if __name__ == "__main__":
    main()
