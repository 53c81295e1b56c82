"""Each command's result, as text for people."""

import statistics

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
    unit = "epoch" if "epochs" in result else "step"
    best, planned = result[f"best_{unit}"], result[f"{unit}s"]
    return (
        f"{test(result['validation'])}\n"
        f"Best at {unit} {best} of {planned}; {result['seconds']:.0f} s\n"
        + _paths(result, "checkpoint", "config", "curves", "samples")
    )


def demo(result: dict) -> str:
    paths = _paths(result, "checkpoint", "curves", "samples", "pictures")
    return f"{test(result['test'])}\n{paths}"


def predict(result: dict) -> str:
    answers = [_answer(one) for one in result.get("answers", ())]
    counts = [_counts(result)] if "images" in result else []
    return "\n".join([*answers, *counts, _paths(result, "predictions", "pictures", "coco", "yolo")])


def _answer(entry: dict) -> str:
    score = "".join(f" ({best['score']:.2f})" for best in entry["labels"][:1])
    return f"{entry['file']}: " * bool(entry["file"]) + entry["answer"] + score


def _counts(result: dict) -> str:
    failed = f"; {len(result['failed'])} could not be read" if result["failed"] else ""
    seen = [f"{result['images']} images"] if result["images"] else []
    if result["tiled"]:
        seen.append(f"({result['tiled']} in tiles)")
    if result["videos"]:
        seen += ["and"] * bool(seen) + [f"{result['frames']} frames of {result['videos']} videos"]
    found = "Answers for" if "answers" in result else f"{result['detections']} detections in"
    return f"{found} {' '.join(seen)}{failed}"


def export(result: dict) -> str:
    lines = []
    for check in result["checks"]:
        counted = (
            "{matched} of {detections} detections, ".format(**check) if "matched" in check else ""
        )
        lines.append(f"Agrees with PyTorch: {counted}{check['case']}")
    if scores := result.get("AP"):
        lines.append("AP {int8:.3f} in int8 and {float32:.3f} in float32".format(**scores))
    lines += result["notes"]
    return "\n".join([*lines, f"{_paths(result, 'export')} ({result['megabytes']:.1f} MB)"])


def bench(result: dict) -> str:
    rows = [{"stage": stage, "ms_per_input": ms} for stage, ms in result["milliseconds"].items()]
    return (
        "{input} in batches of {batch_size}, by {runtime} on {device} with {threads} threads\n"
        "{table}\n{per_second:.1f} a second. Medians of {passes} passes; the middle half of the "
        "totals is {quartiles[0]:.1f} to {quartiles[1]:.1f} ms"
    ).format(**result, table=_table(rows))


def probe(result: dict) -> str:
    lines = [f"{result['metric']} on {result['images']} images of split {result['split']}"]
    if result["pretrained_on"]:
        lines.append(f"{result['pretrained_on']} of them were seen in pretraining, without labels")
    rows = [(f"{name} probe", *scores.values()) for name, scores in result["probes"].items()]
    for point in result["curve"]:
        arms = (point[arm][result["metric"]] for arm in ("pretrained", "baseline"))
        name = f"{100 * point['share']:g}%: {point['labelled']:,} images"
        rows.append((name, *map(statistics.fmean, arms)))
    lines.append(f"{'':<24}{'with CPC':>10}{'without':>10}")
    lines += [f"{name:<24}{ours:>10.3f}{plain:>10.3f}" for name, ours, plain in rows]
    return "\n".join(lines + ([_paths(result, "figure", "results")] if result["curve"] else []))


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
