"""Loading weights that were trained on other classes."""

from collections.abc import Sequence

from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor, nn

from mmunified.errors import UserError, listing
from mmunified.host.runner import bare_model, is_resuming, is_training


def _class_layouts(model: nn.Module) -> dict[str, tuple[int, int]]:
    """Heads declare, by ``class_layout()``, tensors whose rows are (groups, others + classes)."""
    return {
        f"{prefix}.{name}": layout
        for prefix, module in model.named_modules()
        for name, layout in getattr(module, "class_layout", dict)().items()
    }


def _has_layout(tensor: Tensor | None, layout: tuple[int, int], classes: Sequence[str]) -> bool:
    groups, others = layout
    return tensor is not None and len(tensor) == groups * (others + len(classes))


def _carry_rows(
    old: Tensor, fresh: Tensor, layout: tuple[int, int], rows: dict[int, int]
) -> Tensor:
    """``fresh`` with the other outputs and the classes ``rows`` (new: old) taken from ``old``."""
    if old.shape[1:] != fresh.shape[1:]:
        return old
    groups, others = layout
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
    Another model's backbone is refused, and so is testing or resuming with other classes.
    """

    priority = "HIGHEST"  # before the EMA hook reads the checkpoint

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        training = is_training(runner)
        loader = runner.train_dataloader if training else runner.test_dataloader
        classes = list(loader.dataset.metainfo["classes"])
        old_classes = list(
            checkpoint.get("meta", {}).get("dataset_meta", {}).get("classes", classes)
        )
        change = f"The checkpoint has classes {listing(old_classes)}, the data {listing(classes)}"
        if training and is_resuming(runner):
            if classes != old_classes:
                raise UserError(f"{change}: start a new run from its weights")
            return

        model = bare_model(runner)
        own, state = model.state_dict(), checkpoint.get("state_dict", checkpoint)
        rows = _class_rows(classes, old_classes)
        new_classes = [name for row, name in enumerate(classes) if row not in rows]
        layouts = _class_layouts(model) if classes != old_classes else {}
        same_rows = list(rows.values()) == list(range(len(old_classes)))
        if not training and (new_classes or not (layouts or same_rows)):
            raise UserError(f"{change}: set the data set's metainfo.classes to the checkpoint's")

        carried = [
            name for name in layouts if _has_layout(state.get(name), layouts[name], old_classes)
        ]
        for name in carried:
            state[name] = _carry_rows(state[name], own[name], layouts[name], rows)
        misshapen = [name for name in own if name in state and state[name].shape != own[name].shape]
        # Older checkpoints have no BatchNorm counters, which change no output.
        missing = [name for name in own if name not in state and "num_batches" not in name]
        reset = misshapen + missing
        unfit = [name for name in reset if name.startswith("backbone.")]
        if unfit := unfit or ([] if training else misshapen):
            raise UserError(
                f"{len(unfit)} tensors, such as {unfit[0]}, are missing from the checkpoint or "
                "have another shape there: choose the model that it was trained as, or set "
                "default_hooks.fine_tune=None to load what fits"
            )
        state.update({name: own[name] for name in reset})

        carried = [name for name in carried if name not in reset]
        if carried and new_classes:
            tensors = ", ".join(carried)
            runner.logger.warning(f"Reset the new classes ({listing(new_classes)}) in: {tensors}")
        if reset:
            runner.logger.warning(
                f"Reset, as the checkpoint has none that fits: {', '.join(reset)}"
            )
