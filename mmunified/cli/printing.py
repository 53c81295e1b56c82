"""Each command's result, as text for people."""

import yaml
from terminaltables import AsciiTable

from mmunified.engine.coco_metric import class_table, headline


def fields(result: dict) -> str:
    return yaml.safe_dump(
        result, sort_keys=False, allow_unicode=True, width=200, default_flow_style=None
    ).rstrip()


def _paths(result: dict, *keys: str) -> str:
    return "\n".join(f"{key:<12}{result[key]}" for key in keys if key in result)


def models(result: dict) -> str:
    width = max(len(model["name"]) for model in result["models"]) + 2
    return "\n".join(f"{m['name']:<{width}}{m['description']}" for m in result["models"])


def check(result: dict) -> str:
    return f"{result['report']}\n{_paths(result, 'picture')}"


def test(result: dict) -> str:
    summary = f"{result['images']} images of split {result['split']}: {headline(result['metrics'])}"
    for fate, count in result["trained_on"].items():
        if count:
            summary += f"\n{count} images that it was trained on were {fate.replace('_', ' ')}"
    if best := result.get("best_threshold"):
        summary += (
            "\nBest F1 at --score {score:g}: precision {precision:.3f}  recall {recall:.3f}  "
            "F1 {f1:.3f}"
        ).format(**best)
    summary += f"\n{_paths(result, 'report')}"
    return f"{class_table(result['per_class'])}\n{summary}" if result["per_class"] else summary


def train(result: dict) -> str:
    return (
        f"{test(result['validation'])}\n"
        f"Best at epoch {result['best_epoch']} of {result['epochs']}; {result['seconds']:.0f} s\n"
        + _paths(result, "checkpoint", "config", "curves", "samples")
    )


def demo(result: dict) -> str:
    paths = _paths(result, "checkpoint", "curves", "samples", "pictures")
    return f"{test(result['test'])}\n{paths}"


def predict(result: dict) -> str:
    failed = f"; {len(result['failed'])} could not be read" if result["failed"] else ""
    seen = [f"{result['images']} images"] if result["images"] else []
    if result["tiled"]:
        seen.append(f"({result['tiled']} in tiles)")
    if result["videos"]:
        seen += ["and"] * bool(seen) + [f"{result['frames']} frames of {result['videos']} videos"]
    counts = f"{result['detections']} detections in {' '.join(seen)}{failed}"
    return f"{counts}\n{_paths(result, 'predictions', 'pictures', 'coco', 'yolo')}"


def _table(rows: list[dict]) -> str:
    cells = [[f"{v:.3f}" if isinstance(v, float) else str(v) for v in row.values()] for row in rows]
    return AsciiTable([[key.replace("_", " ") for key in rows[0]], *cells]).table


def proposals(result: dict) -> str:
    lines = [_table(result["scores"])] if result["scores"] else []
    lines.append(f"{result['proposals']} proposals in {result['images']} images")
    return "\n".join([*lines, _paths(result, "file")]).rstrip()


def compress(result: dict) -> str:
    rows = [{"model": name, **result[name]} for name in ("before", "after")]
    return f"{_table(rows)}\n{_paths(result, 'checkpoint')}"


def figure(result: dict) -> str:
    return _paths(result, "figure")
