"""`mmunified demo`: generates data, trains, tests and draws, with no download."""

from itertools import count
from pathlib import Path

from mmunified.data.synthetic import write_shapes
from mmunified.workflows.evaluate import evaluate
from mmunified.workflows.predict import predict
from mmunified.workflows.train import train
from mmunified.workflows.writing import writing_to


def demo(out: str | Path = "demo-output", seed: int = 0) -> dict:
    """Works in ``out`` or, if that holds anything, in a numbered folder beside it."""
    names = (Path(f"{out}-{number}" if number > 1 else out) for number in count(1))
    folder = next(name for name in names if not name.is_file() and not any(name.glob("*")))
    with writing_to(folder):
        write_shapes(folder / "data", {"train": 320, "val": 40, "test": 40}, seed=seed)
    run = train("yolor-tiny", folder / "data", folder / "run", epochs=12, size=160, seed=seed)
    predict(run["checkpoint"], [folder / "data" / "test"], folder / "predictions")
    return {
        **{key: run[key] for key in ("checkpoint", "curves", "samples")},
        "pictures": str((folder / "predictions").absolute()),
        "test": evaluate(run["checkpoint"], folder / "data"),
    }
