"""A figure of the implicit knowledge that a checkpoint has learned."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from mmdet.models import BBoxHead
from torch import Tensor, nn

from mmunified.deploy.stored import StoredModel
from mmunified.errors import UserError
from mmunified.implicit import ImplicitKnowledge
from mmunified.workflows.lettering import drawable, font_families
from mmunified.yolor.head import YOLORHead
from mmunified.yolor.priors import FIRST_CLASS

_ROW_INCHES, _MARGIN_INCHES, _LINES_INCHES = 0.22, 1.6, 2.4
_MOST_NUMBERED_COLUMNS = 8
_MOST_NAMED_COLUMNS = 120


@dataclass(frozen=True)
class _Table:
    """Refining values, (rows, columns), which share a colour scale."""

    title: str
    rows: list[str]
    columns: list[str]
    values: Tensor
    knowledge: ImplicitKnowledge

    @property
    def inches(self) -> float:
        count = min(len(self.columns), _MOST_NAMED_COLUMNS)
        return 1.2 + count * (0.55 if count <= _MOST_NUMBERED_COLUMNS else 0.15)


@torch.no_grad()
def plot_implicit(checkpoint: str | Path, out: str | Path) -> dict:
    """Draws to the picture file ``out``, or to ``implicit.png`` in the folder ``out``.

    Returns the ``figure``'s path and what it shows: ``refinement``, tables of ``rows``, ``columns``
    and ``values`` by title; and every other g, by its module's name, as ``alignment``.
    """
    stored = StoredModel.read(checkpoint)
    model = stored.build()
    tables = list(_refinement_tables(model, list(stored.classes)))
    tabled = {g for head in model.modules() for g in _refining_modules(head)}
    vectors = {
        name: module.value()
        for name, module in model.named_modules()
        if isinstance(module, ImplicitKnowledge) and module not in tabled
    }
    if not tables and not vectors:
        raise UserError(
            f"{checkpoint} has no implicit knowledge: train a model that has, such as yolor-tiny "
            "or rtmdet-tiny-implicit"
        )
    path = Path(out) if Path(out).suffix and not Path(out).is_dir() else Path(out, "implicit.png")
    figure = _draw(tables, vectors)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=110)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot write {path}: {error}. Choose another --out") from error
    return {
        "figure": str(path),
        "refinement": {
            t.title: {"rows": t.rows, "columns": t.columns, "values": t.values.tolist()}
            for t in tables
        },
        "alignment": {name: g.tolist() for name, g in vectors.items()},
    }


def _refining_modules(head: Any) -> list[nn.Module]:
    if isinstance(head, YOLORHead):
        return [g for name, g in head.named_modules() if name.endswith(".refine")]
    if not isinstance(getattr(head, "implicit", None), nn.ModuleDict):  # A neck's is a list.
        return []
    return [g for levels in head.implicit.values() for g in levels]


def _refinement_tables(model: nn.Module, classes: list[str]) -> Iterator[_Table]:
    for name, head in model.named_modules():
        if _refining_modules(head):
            if isinstance(head, YOLORHead):
                yield from _yolor_tables(head, classes)
            else:
                yield from _stock_tables(name, head, classes)


def _anchor_name(stride: int, size: Sequence[float]) -> str:
    return f"stride {stride}, {size[0]:.0f}×{size[1]:.0f}"


def _yolor_tables(head: Any, classes: list[str]) -> Iterator[_Table]:
    levels = zip(head.strides, head.anchors.tolist(), strict=True)
    rows = [_anchor_name(stride, size) for stride, sizes in levels for size in sizes]
    values = torch.cat([predictor.refinement() for predictor in head.predictors])
    first = head.predictors[0]
    box = ["x", "y", "w", "h", "objectness"]
    yield _Table("box and objectness", rows, box, values[:, :FIRST_CLASS], first.refine)
    if max(first.refined_outputs) >= FIRST_CLASS:
        yield _Table("classes", rows, classes, values[:, FIRST_CLASS:], first.refine)


def _stock_tables(name: str, head: Any, classes: list[str]) -> Iterator[_Table]:
    rows = ["RoI"] if isinstance(head, BBoxHead) else _prior_names(head.prior_generator)
    by_distance = "Distance" in type(getattr(head, "bbox_coder", None)).__name__
    box = ["left", "top", "right", "bottom"] if by_distance else ["x", "y", "w", "h"]
    classes = ["object"] if name == "rpn_head" else classes
    for layer, knowledge in head.implicit.items():
        title, kind = f"{name}.{layer}", layer.rpartition("_")[2]
        values = torch.cat([g.value() for g in knowledge])
        if isinstance(head, BBoxHead) and kind == "reg" and len(values) == 4 * len(classes):
            yield _Table(title, box, classes, values.view(-1, 4).T, knowledge[0])
            continue
        own_rows = rows
        if len(values) % len(rows):  # The layer does not predict per anchor.
            own_rows = [f"level {level}" for level in range(len(knowledge))]
        values = values.view(len(own_rows), -1)
        width = values.shape[1]
        known = {"cls": [classes, [*classes, "background"]], "reg": [box]}.get(kind, [[kind]])
        columns = next((c for c in known if len(c) == width), list(map(str, range(width))))
        yield _Table(title, own_rows, columns, values, knowledge[0])


def _prior_names(generator: Any) -> list[str]:
    strides = [stride[0] for stride in generator.strides]
    if not hasattr(generator, "base_anchors"):
        return [f"stride {stride}" for stride in strides]
    return [
        _anchor_name(stride, size)
        for stride, boxes in zip(strides, generator.base_anchors, strict=True)
        for size in (boxes[:, 2:] - boxes[:, :2]).tolist()
    ]


def _draw(tables: list[_Table], vectors: dict[str, Tensor]) -> Figure:
    """Tables with the same rows side by side, and below them the vectors."""
    bands = [list(band) for _, band in groupby(tables, lambda table: table.rows)]
    heights = [_MARGIN_INCHES + _ROW_INCHES * len(band[0].rows) for band in bands]
    heights += [_LINES_INCHES] if vectors else []
    width = max([8.0] + [1.5 + sum(table.inches for table in band) for band in bands])
    figure = Figure(figsize=(width, sum(heights)), layout="constrained")
    panels = figure.subfigures(len(heights), 1, height_ratios=heights, squeeze=False)[:, 0]
    for panel, band in zip(panels, bands, strict=False):
        ratios = [table.inches - 0.9 for table in band]
        all_axes = panel.subplots(1, len(band), width_ratios=ratios, sharey=True, squeeze=False)
        for axes, table in zip(all_axes[0], band, strict=True):
            _draw_table(axes, table)
    if vectors:
        axes = panels[-1].subplots()
        for name, g in vectors.items():
            axes.plot(g.detach().numpy(), linewidth=0.8, label=name)
        tasks = " and tasks" if any(name.startswith("task_heads") for name in vectors) else ""
        axes.set(title=f"feature alignment{tasks}", xlabel="channel", ylabel="g")
        axes.grid(alpha=0.3)
        axes.legend(fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def _draw_table(axes: Any, table: _Table) -> None:
    values, neutral = table.values.numpy(), table.knowledge.neutral
    reach = max(float(abs(values - neutral).max()), 1e-3)
    limits = {"vmin": neutral - reach, "vmax": neutral + reach}
    picture = axes.imshow(values, cmap="RdBu_r", aspect="auto", interpolation="none", **limits)
    axes.figure.colorbar(picture, cax=axes.inset_axes(_beside(table))).ax.tick_params(labelsize=7)
    axes.set_title(f"{table.title}\n({table.knowledge.operator})", fontsize=10)
    axes.set_yticks(range(len(table.rows)), table.rows, fontsize=8)
    step = -(-len(table.columns) // _MOST_NAMED_COLUMNS)
    numbered = len(table.columns) <= _MOST_NUMBERED_COLUMNS
    slant = {"rotation": 30, "ha": "right"} if numbered else {"rotation": 90}
    ticks = range(0, len(table.columns), step)
    names = list(map(drawable, table.columns[::step]))
    families = font_families("".join(names))
    axes.set_xticks(ticks, names, fontsize=8, fontfamily=families, parse_math=False, **slant)
    for row, line in enumerate(values if numbered else []):
        for column, value in enumerate(line):
            colour = "white" if abs(value - neutral) > 0.6 * reach else "black"
            axes.text(column, row, f"{value:.2f}", ha="center", va="center", size=8, color=colour)


def _beside(table: _Table) -> list[float]:
    """A colour bar's place, in fractions of the table, so that all bars are equally wide."""
    tenth_inch = 0.1 / (table.inches - 0.9)
    return [1 + tenth_inch / 2, 0, tenth_inch, 1]
