"""The paper's headline figure: a score against the share of labels."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

ARMS = {"pretrained": "With CPC pretraining", "baseline": "Without"}


def plot_label_curve(curve: list[dict], metric: str, path: Path) -> None:
    """A line through each arm's means, with bars from the lowest seed to the highest."""
    figure = Figure(figsize=(6.4, 4.2), layout="constrained")
    axes = figure.subplots()
    shares = [point["share"] for point in curve]
    for arm, label in ARMS.items():
        values = np.array([point[arm][metric] for point in curve])  # (shares, seeds)
        means = values.mean(1)
        bars = np.abs([values.min(1), values.max(1)] - means)
        axes.errorbar(shares, means, bars, marker="o", capsize=3, label=label)
    axes.set(xscale="log", xlabel="share of the labels (labelled images)", ylabel=metric)
    axes.set_xticks(shares, [f"{100 * p['share']:g}%\n({p['labelled']:,})" for p in curve])
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)
