"""A report's charts and pictures, as data addresses that go inside the page."""

import io
from base64 import b64encode
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import cv2
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mmunified.data.images import read_image
from mmunified.data.transforms import resize_long_side
from mmunified.workflows.drawing import Mark, draw_marks
from mmunified.workflows.report.analysis import THRESHOLDS, Analysis
from mmunified.workflows.report.matching import NOTHING, MatchedImage

# RGB, from Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = {
    "correct": (0, 158, 115),
    "missed": (0, 114, 178),
    "false": (213, 94, 0),
    "wrong class": (240, 228, 66),
}
_PICTURE_SIDE = 640
_MOST_TAGS = 30  # More would hide the image.


def chart(draw: Callable[[Axes], None]) -> str:
    figure, text = Figure(figsize=(4, 3), layout="constrained"), io.BytesIO()
    draw(figure.subplots())
    with rc_context({"svg.hashsalt": "report"}):  # The same figures give the same file.
        figure.savefig(text, format="svg", metadata={"Date": None})
    return _address("image/svg+xml", text.getvalue())


def draw_thresholds(analysis: Analysis, axes: Axes) -> None:
    for name, values in analysis.overall.items():
        axes.plot(THRESHOLDS, values, label=name.replace("f1", "F1"))
    axes.axvline(analysis.threshold, color="grey", linestyle=":")
    axes.set(xlabel="score threshold", xlim=(0, 1), ylim=(0, 1.02))
    axes.grid(alpha=0.3)
    axes.legend()


def draw_precision_recall(analysis: Analysis, axes: Axes) -> None:
    recall, precision = analysis.overall["recall"], analysis.overall["precision"]
    axes.plot(recall, precision)
    best = f"score {analysis.threshold:g}"
    axes.plot(recall[analysis.best], precision[analysis.best], "o", label=best)
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1.02), ylim=(0, 1.02))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left")


def error_picture(analysis: Analysis, image: MatchedImage) -> dict:
    """The image's ``path``, the ``counts`` of each outcome, and its ``picture``."""
    canvas, factors = resize_long_side(read_image(image.path), _PICTURE_SIDE)
    names, (objects, missed) = analysis.classes, image.pairs(analysis.threshold)
    outcomes = [("missed", image.truth_boxes[i], names[image.truth_labels[i]]) for i in missed]
    for index, box, label, score in zip(
        objects, image.boxes, image.labels, image.scores, strict=False
    ):
        if index == NOTHING:
            outcomes.append(("false", box, f"{names[label]} {score:.2f}"))
        elif (truth := image.truth_labels[index]) != label:
            outcomes.append(("wrong class", box, f"{names[truth]} as {names[label]} {score:.2f}"))
        else:
            outcomes.insert(0, ("correct", box, ""))  # beneath the errors
    tagged = sum(bool(text) for *_, text in outcomes) <= _MOST_TAGS
    marks = [
        Mark(box * (factors * 2), text * tagged, COLOURS[kind]) for kind, box, text in outcomes
    ]
    draw_marks(canvas, marks, 1.15)
    encoded = cv2.imencode(".jpg", canvas, [cv2.IMWRITE_JPEG_QUALITY, 80])[1]
    return {
        "path": Path(image.path),
        "counts": Counter(kind for kind, *_ in outcomes),
        "picture": _address("image/jpeg", encoded.tobytes()),
    }


def _address(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{b64encode(content).decode()}"
