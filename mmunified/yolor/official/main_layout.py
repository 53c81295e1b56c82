"""Our network as the main branch lays it out: the numbered layers of a darknet ``.cfg``.

A feature map is written as an expression over the layers that have weights, such as
``[117, upsample2(114)]``, so two networks compute the same thing if their expressions are equal.
"""

from dataclasses import dataclass

from torch import nn

from mmunified.yolor.blocks import Bottleneck, CrossStage, PyramidPool, ReOrg

Settings = dict[str, int | str]


@dataclass(frozen=True)
class Layer:
    """A layer that has weights or marks an output.

    Attributes:
        kind: The name of its section.
        reads: The expression of its input; empty for an implicit vector.
        settings: The keys that affect its result.
    """

    kind: str
    reads: str
    settings: Settings


def joined(*maps: str) -> str:
    return maps[0] if len(maps) == 1 else f"[{', '.join(maps)}]"


def combined(x: str, operator: str, y: str) -> str:
    return f"({x} {operator} {y})"


def applied(operation: str, x: str) -> str:
    return f"{operation}({x})"


class MainLayout:
    """Walks a backbone, neck and head in the order of the released files.

    Attributes:
        layers: By their number.
        prefixes: The official name of each of our modules and vectors.
    """

    def __init__(self, network: nn.Module) -> None:
        self.layers: dict[int, Layer] = {}
        self.prefixes: dict[str, str] = {}
        self._names = {module: name for name, module in network.named_modules()}
        self._count = 0

        backbone, neck, head = map(network.get_submodule, ("backbone", "neck", "bbox_head"))
        maps = [self._module(backbone.get_submodule("stem"), "image")]
        for stage in backbone.get_submodule("stages").children():
            maps.append(self._module(stage, maps[-1]))
        self._head(neck, head, self._neck(neck, maps[2:]))

    def _neck(self, neck: nn.Module, maps: list[str]) -> list[str]:
        def part(name: str, level: int, x: str) -> str:
            return self._module(neck.get_submodule(f"{name}.{level}"), x)

        maps[-1] = self._module(neck.get_submodule("spp"), maps[-1])
        for level in reversed(range(len(maps) - 1)):
            coarse = self._weightless(applied("upsample2", part("reduce", level, maps[level + 1])))
            lateral = part("lateral", level, self._weightless(maps[level]))
            maps[level] = part("top_down", level, self._weightless(joined(lateral, coarse)))
        for level in range(len(maps) - 1):
            both = joined(part("down", level, maps[level]), maps[level + 1])
            maps[level + 1] = part("bottom_up", level, self._weightless(both))
        return maps

    def _head(self, neck: nn.Module, head: nn.Module, maps: list[str]) -> None:
        predictors = list(head.get_submodule("predictors").children())
        implicit = predictors[0].align is not None
        if implicit:
            adds = [self._implicit("implicit_add", one, "align") for one in predictors]
            gains = [self._implicit("implicit_mul", one, "refine") for one in predictors]
        for level, predictor in enumerate(predictors):
            x = self._module(neck.get_submodule(f"expand.{level}"), self._weightless(maps[level]))
            if implicit:
                x = self._weightless(combined(x, "+", adds[level]))
            x = self._convolution(predictor, x)
            if implicit:
                x = self._weightless(combined(x, "*", gains[level]))
            self._add(Layer("yolo", x, {}))

    def _module(self, module: nn.Module, x: str) -> str:
        if isinstance(module, ReOrg):
            return self._weightless(applied("reorg", x))
        if isinstance(module, PyramidPool):
            pools = [applied(f"maxpool{size}/1", x) for size in (13, 9, 5)]
            return self._weightless(joined(*pools, x), layers=6)  # three pools and three routes
        if isinstance(module, CrossStage):
            if module.bypass_entry:
                entered = self._module(module.entry, x)
                side = self._module(module.bypass, entered)
                entered = self._weightless(entered)
            else:
                side = self._module(module.bypass, x)
                entered = self._module(module.entry, self._weightless(x))
            both = joined(self._module(module.main, entered), side)
            return self._module(module.fuse, self._weightless(both))
        if hasattr(module, "conv"):
            return self._convolution(module, x)
        y = x
        for child in module.children():
            y = self._module(child, y)
        if isinstance(module, Bottleneck) and module.residual:
            return self._weightless(combined(y, "+", x))
        return y

    def _convolution(self, module: nn.Module, x: str) -> str:
        conv, name = module.conv, self._names[module]
        assert isinstance(conv, nn.Conv2d)
        is_unit = hasattr(module, "bn")
        self.prefixes[f"{name}.conv"] = f"module_list.{self._count}.Conv2d"
        self.prefixes[f"{name}.bn"] = f"module_list.{self._count}.BatchNorm2d"
        settings: Settings = {
            "filters": conv.out_channels,
            "size": conv.kernel_size[0],
            "stride": conv.stride[0],
            "pad": int(conv.kernel_size[0] > 1),
            "groups": 1,
            "batch_normalize": int(is_unit),
            "activation": "silu" if is_unit else "linear",
        }
        return self._add(Layer("convolutional", x, settings))

    def _implicit(self, kind: str, predictor: nn.Module, position: str) -> str:
        vector = f"{position}.model.prior"
        self.prefixes[f"{self._names[predictor]}.{vector}"] = f"module_list.{self._count}.implicit"
        return self._add(Layer(kind, "", {"filters": len(predictor.get_parameter(vector))}))

    def _add(self, layer: Layer) -> str:
        self.layers[self._count] = layer
        self._count += 1
        return str(self._count - 1)

    def _weightless(self, x: str, layers: int = 1) -> str:
        """Routes, shortcuts and the like have no keys, but take up numbers."""
        self._count += layers
        return x
