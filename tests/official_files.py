"""Files in the layouts of YOLOR's two branches, written without the importer's help."""

import csv
import math
import sys
import types
import zlib
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

BN_KEYS = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
P6_ANCHORS = [19, 27, 44, 40, 38, 94, 96, 68, 86, 152, 180, 137]
P6_ANCHORS += [140, 301, 303, 264, 238, 542, 436, 615, 739, 380, 925, 792]


def uniform(name, shape):
    return np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, tuple(shape))


def golden_image(width=128):
    return torch.from_numpy((uniform("image", (1, 3, 128, width)) + 1) / 2).float()


def golden_tensor(key, shape):
    """The value that the golden outputs were computed with."""
    if key.endswith("num_batches_tracked"):
        return torch.tensor(0)
    u = uniform(key, shape)
    if key.endswith("implicit"):
        value = (shape[1] == 255) + 0.3 * u
    elif len(shape) == 4:
        value = 2 * (u - u.mean(1, keepdims=True)) / math.sqrt(math.prod(shape[1:]))
    elif key.endswith("running_var"):
        value = 1 + 0.5 * u
    elif key.endswith("running_mean"):
        value = 0.1 * u
    else:
        value = (tuple(shape) != (255,)) + 0.2 * u
    return torch.from_numpy(value).float()


def golden_state(shapes):
    return {key: golden_tensor(key, shape) for key, shape in shapes.items()}


def _convolution_shapes(prefix, shape, normalised):
    shapes = {f"{prefix}.Conv2d.weight": shape}
    if not normalised:
        return shapes | {f"{prefix}.Conv2d.bias": shape[:1]}
    return shapes | {
        f"{prefix}.BatchNorm2d.{name}": () if name == BN_KEYS[-1] else shape[:1] for name in BN_KEYS
    }


def table_shapes(path):
    """The keys and shapes of a released main-branch file, from its table."""
    shapes = {}
    for row in csv.DictReader(path.read_text().splitlines(), delimiter="\t"):
        shape = tuple(map(int, row["shape"].split("x")))
        if row["kind"] == "implicit":
            shapes[f"{row['prefix']}.implicit"] = shape
        else:
            shapes |= _convolution_shapes(row["prefix"], shape, row["kind"] == "conv_bn")
    return shapes


class Darknet:
    """A main-branch network: the ``text`` of its .cfg and the ``shapes`` of its state dict.

    The defaults are those of yolor-tiny.
    """

    def __init__(
        self,
        widths=(16, 32, 64, 128, 192),
        depths=(1, 2, 2, 1),
        neck_depth=1,
        stem="strided",
        classes=2,
        masks=((0, 1, 2), (3, 4, 5), (6, 7, 8)),
        implicit=True,
    ):
        self.text = "[net]\nwidth=640\nlearning_rate=0.00261\npolicy=steps\nscales=.1,.1\n"
        self.shapes, self.channels = {}, []
        if stem == "strided":
            self.conv(widths[0], 3, 2)
        elif stem == "reorg":
            self.add("reorg", 12)
            self.conv(widths[0], 3)
        else:
            self.conv(32, 3)
            self.conv(widths[0], 3, 2)
            self.bottleneck(widths[0], widths[0] // 2)
        stages = [
            self.stage(*pair, stem == "full") for pair in zip(widths[1:], depths, strict=True)
        ]
        maps = self.neck(stages[1:], neck_depth)
        self.head(maps, classes, masks, implicit)

    def add(self, kind, channels=None, **keys):
        self.text += f"\n# {len(self.channels)}\n[{kind}]\n"
        self.text += "".join(f"{key.rstrip('_')}={value}\n" for key, value in keys.items())
        self.channels.append(channels or self.channels[-1])
        return len(self.channels) - 1

    def conv(self, filters, size=1, stride=1, normalised=True):
        shape = (filters, self.channels[-1] if self.channels else 3, size, size)
        keys = dict(batch_normalize=1) if normalised else {}
        keys.update(filters=filters, size=size, stride=stride, pad=1)
        keys.update(activation="silu" if normalised else "linear")
        number = self.add("convolutional", filters, **keys)
        self.shapes |= _convolution_shapes(f"module_list.{number}", shape, normalised)
        return number

    def route(self, *layers):
        channels = sum(self.channels[layer] for layer in layers)
        return self.add("route", channels, layers=", ".join(map(str, layers)))

    def bottleneck(self, width, hidden):
        self.conv(hidden)
        self.conv(width, 3)
        self.add("shortcut", from_=-3, activation="linear")

    def stage(self, width, depth, transition):
        self.conv(width, 3, 2)
        side = self.conv(width // 2)
        self.route(-2)
        self.conv(width // 2)
        for _ in range(depth):
            self.bottleneck(width // 2, width // 2)
        if transition:
            self.conv(width // 2)
        self.route(-1, side)
        return self.conv(width)

    def merge(self, width, depth):
        self.conv(width)
        side = self.conv(width)
        self.route(-2)
        for size in (1, 3) * depth:
            self.conv(width, size)
        self.route(-1, side)
        return self.conv(width)

    def neck(self, maps, depth):
        widths = [self.channels[layer] // 2 for layer in maps]
        side = self.conv(widths[-1])
        self.route(-2)
        for size in (1, 3, 1):
            self.conv(widths[-1], size)
        for size, layers in ((5, [-2]), (9, [-4]), (13, [-1, -3, -5, -6])):
            self.add("maxpool", stride=1, size=size)
            self.route(*layers)
        for size in (1, 3):
            self.conv(widths[-1], size)
        self.route(-1, side)
        maps[-1] = self.conv(widths[-1])
        for level in reversed(range(len(maps) - 1)):
            self.conv(widths[level])
            self.add("upsample", stride=2)
            self.route(maps[level])
            self.conv(widths[level])
            self.route(-1, -3)
            maps[level] = self.merge(widths[level], depth)
        for level in range(1, len(maps)):
            self.conv(widths[level], 3, 2)
            self.route(-1, maps[level])
            maps[level] = self.merge(widths[level], depth)
        return maps

    def vector(self, kind, filters):
        number = self.add(kind, filters, filters=filters)
        self.shapes[f"module_list.{number}.implicit"] = (1, filters, 1, 1)
        return number

    def head(self, maps, classes, masks, implicit):
        """Anchor i is 10·(i + 1) wide, and one more high."""
        outputs = len(masks[0]) * (5 + classes)
        count = len(masks) * len(masks[0])
        anchors = ",  ".join(f"{10 * i},{10 * i + 1}" for i in range(1, count + 1))
        if implicit:
            adds = [self.vector("implicit_add", 2 * self.channels[layer]) for layer in maps]
            gains = [self.vector("implicit_mul", outputs) for _ in maps]
        for level, layer in enumerate(maps):
            self.route(layer)
            self.conv(2 * self.channels[layer], 3)
            if implicit:
                self.add("shift_channels", from_=adds[level])
            self.conv(outputs, normalised=False)
            if implicit:
                self.add("control_channels", from_=gains[level])
            mask = ",".join(map(str, masks[level]))
            self.add("yolo", mask=mask, anchors=anchors, classes=classes, num=count, scale_x_y=1.05)


# The paper branch's classes exist only while a file is being written.
_Block = type("Block", (nn.Module,), {"__module__": "models.common"})
_Model = type("Model", (nn.Module,), {"__module__": "models.yolo"})


def _block(kind=_Block, **members):
    block = kind()
    for name, member in members.items():
        setattr(block, name, member)
    return block


def _unit(in_channels, channels, size=1):
    conv = nn.Conv2d(in_channels, channels, size, bias=False)
    return _block(conv=conv, bn=nn.BatchNorm2d(channels, 1e-3), act=nn.SiLU())


def _cross_stage(in_channels, bypassed, hidden, depth=0, **members):
    bottlenecks = [
        _block(cv1=_unit(hidden, hidden), cv2=_unit(hidden, hidden, 3)) for _ in range(depth)
    ]
    return _block(
        cv1=_unit(in_channels, hidden),
        cv2=nn.Conv2d(bypassed, hidden, 1, bias=False),
        bn=nn.BatchNorm2d(2 * hidden, 1e-3),
        m=nn.Sequential(*bottlenecks),
        **members,
    )


def _paper_blocks(widths, depths, pooled_down, outputs):
    def down(a, b):
        if pooled_down:
            return _block(cv1=_unit(a, a), cv2=_unit(a, b // 2, 3), cv3=_unit(a, b // 2))
        return _unit(a, b, 3)

    def merge(w):
        return [_block(d=1), _cross_stage(2 * w, w, w, 3, cv3=_unit(2 * w, w))]

    def vectors(sizes):
        return nn.ModuleList(_block(implicit=nn.Parameter(torch.ones(1, c, 1, 1))) for c in sizes)

    blocks = [_block(), _unit(12, widths[0], 3)]
    for previous, c, depth in zip(widths, widths[1:], depths, strict=False):
        blocks += [down(previous, c), _cross_stage(c, c, c // 2, depth, cv4=_unit(c, c))]
    halves = [c // 2 for c in widths[2:]]
    pairs, w = list(zip(halves, halves[1:], strict=False)), halves[-1]
    spp = dict(cv3=_unit(w, w, 3), cv4=_unit(w, w), cv5=_unit(4 * w, w), cv6=_unit(w, w, 3))
    blocks.append(_cross_stage(2 * w, 2 * w, w, **spp, cv7=_unit(2 * w, w)))
    for fine, coarse in reversed(pairs):
        blocks += [_unit(coarse, fine), nn.Upsample(None, 2), _unit(2 * fine, fine), *merge(fine)]
    blocks.append(_unit(halves[0], widths[2], 3))
    for fine, coarse in pairs:
        blocks += [down(fine, coarse), *merge(coarse), _unit(coarse, 2 * coarse, 3)]
    predict = nn.ModuleList(nn.Conv2d(c, outputs, 1) for c in widths[2:])
    return [*blocks, _block(m=predict, ia=vectors(widths[2:]), im=vectors([outputs] * 4))]


def paper_model(widths, depths, pooled_down=True, classes=80, anchors=P6_ANCHORS):
    """The module that a paper-branch file holds, with golden values and no forward pass."""
    with torch.device("meta"):
        blocks = _paper_blocks(widths, depths, pooled_down, len(anchors) // 8 * (5 + classes))
    model = _block(_Model, model=nn.Sequential(*blocks), stride=torch.tensor([8.0, 16, 32, 64]))
    shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
    model.load_state_dict(golden_state(shapes), assign=True)
    pixels = torch.tensor(anchors).float().view(4, -1, 2)
    blocks[-1].register_buffer("anchors", pixels / model.stride.view(4, 1, 1))
    blocks[-1].register_buffer("anchor_grid", pixels.view(4, 1, -1, 1, 1, 2))
    return model


def save_official(path, model, **options):
    """Saves a state dict or a ``paper_model`` as the reference's training does."""
    modules = {name: types.ModuleType(name) for name in ("models", "models.common", "models.yolo")}
    modules["models.common"].Block, modules["models.yolo"].Model = _Block, _Model
    entries = dict(epoch=-1, optimizer=None, training_results=None, wandb_id=None)
    entries.update(best_fitness=np.array([0.5]), best_fitness_ap=np.float64(0.4))
    with patch.dict(sys.modules, modules):
        torch.save({"model": model, **entries}, path, **options)
    return path
