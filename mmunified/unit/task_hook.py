"""Keeps a UniT's tasks, its data and its checkpoints in step."""

import copy

from mmdet.registry import HOOKS
from mmengine.runner import Runner
from torch import Tensor

from mmunified.engine import FineTuneHook
from mmunified.engine.fine_tune import carry_classes, in_old_spelling
from mmunified.errors import UserError, listing
from mmunified.host.runner import bare_model, is_resuming, is_training
from mmunified.host.safe_config import config_text
from mmunified.unit.model import UniT

State = dict[str, Tensor]


@HOOKS.register_module()
class UniTTaskHook(FineTuneHook):
    """``FineTuneHook`` for each task. It also makes checkpoints self-contained.

    Weights go to the task of the same name. Any other detection task starts from the checkpoint's
    first. A lone task's decoder fills a shared one, or only that task's own.
    """

    def before_train(self, runner: Runner) -> None:
        model = bare_model(runner)
        for name, meta in self._data_metas(runner).items():
            head = model.tasks[name].head
            count = "num_classes" if model.tasks[name].detects else "num_answers"
            for setting, key in ((count, "classes"), ("num_attributes", "attributes")):
                own = getattr(head, setting, 0)
                if own and key in meta and own != len(meta[key]):
                    raise UserError(
                        f"The data of {name} has {len(meta[key])} {key} and the model {own}: set "
                        f"model.tasks.{name}.head.{setting}={len(meta[key])}"
                    )

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        cfg, model = copy.deepcopy(runner.cfg.to_dict()), bare_model(runner)
        for name, meta in self._data_metas(runner).items():
            names = {key: list(meta[key]) for key in ("classes", "attributes") if key in meta}
            cfg["model"]["tasks"][name].update(names)
        if hasattr(model, "text_encoder"):
            settings = cfg["model"].setdefault("text_encoder", {})
            settings.update(architecture=model.text_encoder.architecture, pretrained=False)
        checkpoint["meta"]["cfg"] = config_text(cfg)

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        model, metas = bare_model(runner), self._data_metas(runner)
        state = checkpoint.get("state_dict", checkpoint)
        old_names = list(dict.fromkeys(k.split(".")[1] for k in state if k.startswith("tasks.")))
        if not old_names:  # Another kind of model can give its backbone.
            return super().after_load_checkpoint(runner, checkpoint)
        old_meta = checkpoint.get("meta", {}).get("dataset_meta", {})
        old_metas = old_meta.get("tasks") or {old_names[0]: old_meta}
        training, own = is_training(runner), model.state_dict()
        starting = training and not is_resuming(runner)
        sources = _rearrange(state, model, old_names) if starting else {n: n for n in metas}
        if not starting:
            _refuse_another_network(state, own, old_names, list(metas))
        for key in state.keys() - own.keys():
            del state[key]
        if starting and not any(key.startswith("backbone.") for key in state):  # from text alone
            state.update({key: own[key] for key in own if key.startswith("backbone.")})
        for name, meta in metas.items():
            old = list(old_metas.get(sources.get(name), {}).get("classes", meta["classes"]))
            new = in_old_spelling(meta["classes"], old)
            if new != old and not starting and (training or not set(new) <= set(old)):
                raise UserError(
                    f"The checkpoint's {name} has classes {listing(old)}, the data {listing(new)}: "
                    "give the data set the checkpoint's, or start a new run from its weights"
                )
            if new != old:
                carry_classes(state, model, old, new, f"tasks.{name}.")
        # The classes are settled. The parent resets, or refuses, whatever still does not fit.
        super().after_load_checkpoint(runner, {"state_dict": state})

    @staticmethod
    def _data_metas(runner: Runner) -> dict[str, dict]:
        model = bare_model(runner)
        loader = runner.train_dataloader if is_training(runner) else runner.test_dataloader
        metas = loader.dataset.metainfo.get("tasks") or {model.task_of(): loader.dataset.metainfo}
        if unknown := [name for name in metas if name not in model.tasks]:
            raise UserError(f"The data has the task {unknown[0]}: add it to model.tasks")
        return metas


def _refuse_another_network(
    state: State, own: State, old_names: list[str], names: list[str]
) -> None:
    """To test or resume, the two may differ only in whole tasks and encoders that are not used."""
    if lacking := [name for name in names if name not in old_names]:
        raise UserError(f"The checkpoint has the tasks {listing(old_names)}, not {lacking[0]}")

    def part(key: str) -> str:
        return ".".join(key.split(".")[: 1 + key.startswith("tasks.")])

    used = {"decoder", *(f"tasks.{name}" for name in names)}
    used |= {part(key) for key in own if not key.startswith("tasks.")}
    if differing := sorted(key for key in state.keys() ^ own.keys() if part(key) in used):
        raise UserError(
            f"The checkpoint and the model differ in {len(differing)} tensors, such as "
            f"{differing[0]}: use the config and the options that it was trained with"
        )


def _rearrange(state: State, model: UniT, old_names: list[str]) -> dict[str, str]:
    """Moves ``state`` to the model's tasks and decoders. Returns the old task behind each."""
    detecting = [name for name in old_names if f"tasks.{name}.head.fc_cls.weight" in state]
    sources = {
        name: name if name in old_names else detecting[0]
        for name, task in model.tasks.items()
        if name in old_names or (task.detects and detecting)
    }
    parts = {f"tasks.{name}.": f"tasks.{old}." for name, old in sources.items()}
    if any(key.startswith("decoder.") for key in state):
        # A task that only borrows a head has a fresh decoder, as in the published "COCO init".
        owners = [name for name in sources if name in old_names] or list(sources)[:1]
        parts |= {f"tasks.{name}.decoder.": "decoder." for name in owners}
    else:
        parts["decoder."] = f"tasks.{(detecting or old_names)[0]}.decoder."
    moved = {
        new + key.removeprefix(old): value
        for new, old in parts.items()
        for key, value in state.items()
        if key.startswith(old)
    }
    state.update(moved)
    return sources
