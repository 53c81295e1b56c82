"""Loading weights that were trained on other classes."""

from collections.abc import Sequence

from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor, nn

from mmunified.errors import UserError
from mmunified.host.runner import bare_model, is_resuming, is_training


def _class_layouts(model: nn.Module) -> dict[str, tuple[int, int]]:
    """Heads declare, by ``class_layout()``, tensors whose rows are (groups, others + classes)."""
    return {
        f"{prefix}.{name}": layout
        for prefix, module in model.named_modules()
        for name, layout in getattr(module, "class_layout", dict)().items()
    }


def _carry_rows(
    old: Tensor, fresh: Tensor, layout: tuple[int, int], rows: dict[int, int], num_old: int
) -> Tensor | None:
    """``fresh`` with the other outputs and the classes ``rows`` (new: old) taken from ``old``."""
    groups, others = layout
    if old.shape != (groups * (others + num_old), *fresh.shape[1:]):
        return None
    pairs = {row: row for row in range(others)} | {others + a: others + b for a, b in rows.items()}
    merged = fresh.clone().unflatten(0, (groups, -1))
    merged[:, list(pairs)] = old.unflatten(0, (groups, -1))[:, list(pairs.values())].to(fresh)
    return merged.flatten(0, 1)


def _class_rows(classes: Sequence[str], old_classes: Sequence[str]) -> dict[int, int]:
    """The old index of each class, by name: as spelt or, failing that, in any case."""
    index = {name.casefold(): row for row, name in enumerate(old_classes)}
    index |= {name: row for row, name in enumerate(old_classes)}
    found = {row: index.get(name, index.get(name.casefold())) for row, name in enumerate(classes)}
    return {row: old for row, old in found.items() if old is not None}


@HOOKS.register_module()
class FineTuneHook(Hook):
    """Fits a checkpoint to the model's classes, and logs which tensors were reset.

    Box and objectness outputs are kept, and so is each class that the checkpoint knows by name.
    Testing or resuming with weights that do not fit is refused.
    """

    priority = "HIGHEST"  # before the EMA hook reads the checkpoint

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        training = is_training(runner)
        loader = runner.train_dataloader if training else runner.test_dataloader
        classes = list(loader.dataset.metainfo["classes"])
        old_classes = list(
            checkpoint.get("meta", {}).get("dataset_meta", {}).get("classes", classes)
        )
        if training and is_resuming(runner):
            if classes != old_classes:
                raise UserError(
                    f"The run was trained on {old_classes} and the data now has {classes}: "
                    "start a new run from its weights"
                )
            return

        model = bare_model(runner)
        state = checkpoint.get("state_dict", checkpoint)
        rows = _class_rows(classes, old_classes)
        layouts = _class_layouts(model) if classes != old_classes else {}
        own, reset, partly_reset = model.state_dict(), [], []
        for name, fresh in own.items():
            old = state.get(name)
            if old is not None and name in layouts:
                old = _carry_rows(old, fresh, layouts[name], rows, len(old_classes))
                if old is not None and len(rows) < len(classes):
                    partly_reset.append(name)
            if old is None or old.shape != fresh.shape:
                reset.append(name)
                old = fresh
            state[name] = old

        unknown = [name for row, name in enumerate(classes) if row not in rows]
        moved = any(new != old for new, old in rows.items()) and not layouts
        if not training and (unknown or moved):
            raise UserError(
                f"The checkpoint predicts {old_classes} and the data has {classes}: set the data "
                "set's metainfo.classes to the checkpoint's"
            )
        if len(reset) > len(own) / 2:
            raise UserError(
                f"{len(reset)} of the model's {len(own)} tensors are missing from the checkpoint "
                "or have another shape there: choose the model that it was trained as"
            )
        log = runner.logger.warning
        if partly_reset:
            log(f"Reset the rows of the new classes {unknown} in: {', '.join(partly_reset)}")
        if reset:
            log(f"Reset, as the checkpoint has nothing of their shape: {', '.join(reset)}")
