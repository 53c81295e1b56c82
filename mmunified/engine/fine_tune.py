"""Loading weights that were trained on other classes, or on none."""

from collections.abc import Sequence

from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor, nn

from mmunified.engine.class_layout import class_tensors
from mmunified.errors import UserError, listing
from mmunified.host.runner import bare_model, is_resuming, is_training


def is_encoder(meta: dict) -> bool:
    """Whether a checkpoint's model was pretrained without labels: it has no classes."""
    return meta.get("dataset_meta", {}).get("classes") in ((), [])


def in_old_spelling(classes: Sequence[str], old_classes: Sequence[str]) -> list[str]:
    spellings = {name.casefold(): name for name in old_classes} | {n: n for n in old_classes}
    return [spellings.get(name, spellings.get(name.casefold(), name)) for name in classes]


def carry_classes(
    state: dict[str, Tensor],
    model: nn.Module,
    old_classes: list[str],
    classes: list[str],
    prefix: str = "",
) -> list[str]:
    """Rearranges for ``classes`` what it can of ``state`` under ``prefix``. Returns those keys."""
    own, carried = model.state_dict(), []
    for key, (layout, axis) in class_tensors(model).items():
        if key in state and key.startswith(prefix):
            merged = layout.carry(state[key], own[key], axis, old_classes, classes)
            if merged is not None:
                state[key] = merged
                carried.append(key)
    return carried


def _reset_unfit(state: dict[str, Tensor], model: nn.Module, training: bool) -> list[str]:
    """Gives ``state`` the model's tensors where it has none that fits, and returns their keys."""
    own = model.state_dict()
    misshapen = [key for key in own if key in state and state[key].shape != own[key].shape]
    # Older checkpoints have no BatchNorm counters, which change no output.
    reset = misshapen + [key for key in own if key not in state and "num_batches" not in key]
    if own.keys().isdisjoint(state):
        raise UserError(
            "The checkpoint has none of the model's tensors. For an official YOLOR file, run "
            "`mmunified convert` first"
        )
    needed = [key for key in reset if key.startswith("backbone.")] + ([] if training else misshapen)
    if needed:
        raise UserError(
            f"{len(set(needed))} tensors, such as {needed[0]}, are missing from the checkpoint or "
            "have another shape there: choose the model that it was trained as, or set "
            "default_hooks.fine_tune=None to load what fits"
        )
    state.update({key: own[key] for key in reset})
    return reset


def _keep_what_fits(state: dict[str, Tensor], model: nn.Module) -> None:
    """An encoder shares its backbone with a detector, and nothing else is expected to fit."""
    try:
        _reset_unfit(state, model, training=True)
    except UserError:
        raise UserError(
            "The checkpoint's backbone is not this model's: choose a model that has it, as "
            "faster-rcnn-cpc-lite has cpc-lite's, or pretrain this one's own with CPCPretrainHook"
        ) from None
    for key in state.keys() - model.state_dict().keys():
        del state[key]


@HOOKS.register_module()
class FineTuneHook(Hook):
    """Fits a checkpoint to the model's classes, and logs which tensors were reset.

    Outputs that belong to no class are kept, and so is each class that the checkpoint knows by
    name. Another model's backbone is refused, and so is testing or resuming with other classes.
    Between an encoder and a detector, only the backbone is carried.
    """

    priority = "HIGHEST"  # before the EMA hook reads the checkpoint

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        training, model, log = is_training(runner), bare_model(runner), runner.logger.warning
        loader = runner.train_dataloader if training else runner.test_dataloader
        classes = loader.dataset.metainfo["classes"]
        meta, resuming = checkpoint.get("meta", {}), training and is_resuming(runner)
        state = checkpoint.get("state_dict", checkpoint)
        for key in [key for key in state if key.startswith("module.")]:  # as saved from DDP
            state[key.removeprefix("module.")] = state.pop(key)
        if training and not resuming and (is_encoder(meta) or not classes):
            _keep_what_fits(state, model)
            runner.message_hub.update_info("loaded_encoder", True, resumed=False)
            runner.logger.info("Loaded every tensor of the backbone")
            return

        old_classes = list(meta.get("dataset_meta", {}).get("classes", classes))
        classes = in_old_spelling(classes, old_classes)
        changed, new_classes = classes != old_classes, [c for c in classes if c not in old_classes]
        change = f"The checkpoint has classes {listing(old_classes)}, the data {listing(classes)}"
        if resuming:
            if changed:
                raise UserError(f"{change}: start a new run from its weights")
            return

        carried = carry_classes(state, model, old_classes, classes) if changed else []
        if changed and not training and (new_classes or not carried):
            raise UserError(f"{change}: set the data set's metainfo.classes to the checkpoint's")
        if reset := _reset_unfit(state, model, training):
            log(f"Reset, as the checkpoint has none that fits: {', '.join(reset)}")
        if carried and new_classes:
            log(f"Reset the new classes ({listing(new_classes)}) in: {', '.join(carried)}")
        if changed and not carried and not reset:
            log(f"{change}. This head's classes cannot be moved, so they keep their positions")
