"""Changes to a UniT config for the commands that take one folder of labelled images."""

from typing import Any

from mmunified.errors import UserError
from mmunified.host.safe_config import parse_config


def detection_tasks(model: dict) -> dict[str, dict]:
    """The settings of the tasks that detect, by name. A model that is no UniT has none."""
    tasks = model.get("tasks", {})
    return {name: task for name, task in tasks.items() if "num_classes" in task["head"]}


def keep_detection(cfg: Any) -> None:
    """Reduces a stored config to its first detection task, so that it can be tested on a folder."""
    tasks = detection_tasks(cfg.model)
    if not tasks:
        raise UserError("This UniT has no detection task: use it with `mim train` and `mim test`")
    cfg.model.tasks = dict(list(tasks.items())[:1])
    cfg.test_evaluator = {"type": "FastCocoMetric"}


def adopt_network(cfg: Any, meta: dict) -> bool:
    """Gives ``cfg`` the network and optimiser of a UniT checkpoint with another ResNet.

    Its pipelines and schedule stay. Returns whether anything changed.
    """
    if cfg.model.get("type") != "UniT":
        return False
    stored = parse_config(meta.get("cfg", ""), only=("model", "optim_wrapper"))
    models = [cfg.model, stored.get("model", {})]
    if models[1].get("type") != "UniT" or "optim_wrapper" not in stored:
        return False
    if len({model.get("backbone", {}).get("depth") for model in models}) == 1:
        return False
    keep_detection(stored)
    cfg.model, cfg.optim_wrapper = stored.model, stored.optim_wrapper
    return True
