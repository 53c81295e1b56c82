"""`mmunified probe`: what an encoder's pretraining is worth on labelled data."""

import json
from collections.abc import Sequence
from pathlib import Path

from mmunified.cpc.few_labels import balanced_subset
from mmunified.cpc.folder import read_images
from mmunified.deploy.stored import StoredModel
from mmunified.engine.progress import say
from mmunified.errors import UserError
from mmunified.workflows.label_curve import ARMS, plot_label_curve
from mmunified.workflows.probe_classes import ClassificationTrial
from mmunified.workflows.probe_detection import DetectionTrial
from mmunified.workflows.writing import writing_to


def probe(
    checkpoint: str | Path,
    data: str | Path,
    out: str | Path = "probe-output",
    shares: Sequence[float] | None = None,
    repeats: int = 3,
    steps: int | None = None,
    model: str | Path | None = None,
    split: str | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    cfg_options: dict | None = None,
) -> dict:
    """Scores the encoder beside the same network without pretraining.

    Args:
        data: A folder for each class, which gives ``probes`` (linear and kNN), or detection data.
        shares: Gives ``curve`` and its ``figure``: ``repeats`` trainings on each share of the
            labels, with and without the encoder. Detection data has 0.1, 0.3 and 1 by default.
        steps: The length of each of those trainings.
        model: For detection data, the detector whose backbone the encoder is.
        split: The one to score on: by default test, else val.
    """
    stored = StoredModel.read(checkpoint)
    if stored.cfg.model.type != "CPC":
        raise UserError(
            f"{checkpoint} is not an encoder: give the best.pth of a CPC model, or the encoder.pth "
            "of CPCPretrainHook"
        )
    if not all(0 < share <= 1 for share in shares or ()):
        raise UserError("--shares are above 0 and at most 1, as in --shares 0.01 0.1 1")
    folder, report = read_images(data), Path(out, "probe.json").absolute()
    say(folder.report())
    figure = report.with_suffix(".png")
    split = split or folder.scored_split
    shares = sorted(set(shares or ((0.1, 0.3, 1.0) if folder.has_boxes else ())))
    if shares:
        with writing_to(report):  # before the work, in case it cannot be written
            if report.exists():
                raise UserError(f"{out} holds an earlier probe's results: choose another --out")
    trial: ClassificationTrial | DetectionTrial
    if folder.has_boxes:
        trial = DetectionTrial(stored, data, split, model, steps, batch_size, cfg_options)
    elif model:
        raise UserError(f"--model is for detection data, and {data} has no boxes: leave it out")
    else:
        trial = ClassificationTrial(stored, folder, split, steps, batch_size, cfg_options)

    scored = [picture.fingerprint for picture in folder.split(split)]
    result: dict = {
        "split": split,
        "images": len(scored),
        "pretrained_on": sum(key in stored.trained_on for key in scored),
        "metric": trial.metric,
        "probes": trial.probes(seed),
        "curve": [],
    }
    for share in shares:
        result["curve"].append(_point(trial, share, range(seed, seed + repeats)))
        with writing_to(report):  # An interrupted probe leaves what it has measured.
            report.write_text(json.dumps(result, indent=1), "utf-8")
            plot_label_curve(result["curve"], trial.metric, figure)
    return result | {"figure": str(figure), "results": str(report)} if shares else result


def _point(trial: ClassificationTrial | DetectionTrial, share: float, seeds: range) -> dict:
    """Under each arm, each metric's value for each seed."""
    point: dict = {"share": share, **{arm: {} for arm in ARMS}}
    for seed in seeds:
        subset = balanced_subset(trial.labels, share, seed)
        point["labelled"] = len(subset)
        for arm in ARMS:
            scores = trial.score(subset, arm == "pretrained", seed)
            for name, value in scores.items():
                point[arm].setdefault(name, []).append(value)
            figure = f"{trial.metric} {scores[trial.metric]:.3f}"
            say(f"{len(subset)} labelled images, seed {seed}, {arm}: {figure}")
    return point
