"""`mmunified convert`: official weights as a self-contained checkpoint and its config."""

import re
from collections.abc import Sequence
from pathlib import Path

from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.registry import DefaultScope

from mmunified.data.dataset import class_colour
from mmunified.errors import UserError
from mmunified.host.configs import components
from mmunified.unit import published_tasks, use_tasks
from mmunified.unit.official.authors import import_authors, is_authors_file
from mmunified.unit.official.detr import import_detr
from mmunified.unit.official.renaming import COCO_CLASSES, ImportedUniT
from mmunified.unit.published import COCO_IDS
from mmunified.workflows.settings import drop_pretrained
from mmunified.workflows.storing import new_checkpoint_path, write_checkpoint
from mmunified.workflows.zoo import list_models, load_config
from mmunified.yolor.official.importing import ImportedModel, import_official

_RECIPES = {3: "yolor-csp", 4: "yolor-p6"}  # by levels, for an architecture with no config
_HUB_NAME = re.compile(r"\w[\w-]*/\w[\w-]*")  # With a dot, it is more likely a mistyped path.
_PUBLISHED_STEPS = 500_000


def convert(
    source: str | Path,
    out: str | Path,
    cfg: str | Path | None = None,
    names: str | Path | None = None,
) -> dict:
    """Writes ``out``, a ``.pth`` file, and a config of the same name. Neither may exist.

    Args:
        source: A file that either branch of YOLOR saved, a file or archive of UniT's authors, or
            a DETR by its Hugging Face name or folder.
        out: The checkpoint to write.
        cfg: The darknet ``.cfg`` of a main-branch file, for its anchors.
        names: For YOLOR, a file with one class name per line. For UniT, a folder with
            ``answers_vqa.txt``, ``objects_vocab.txt`` and ``attributes_vocab.txt``.

    Returns:
        The two paths, what was found, and the ``model`` to fine-tune the checkpoint as.
    """
    out, path, lists = new_checkpoint_path(out), Path(source), Path(names) if names else None
    is_detr = path.is_dir() or (not path.exists() and _HUB_NAME.fullmatch(str(source)))
    if not is_detr and not is_authors_file(path):
        return _write_yolor(import_official(path, Path(cfg) if cfg else None, lists), out)
    if cfg or (lists and (is_detr or not lists.is_dir())):
        raise UserError("--cfg is for YOLOR, and --names for YOLOR or, as a folder, for UniT")
    try:
        imported = import_detr(str(source)) if is_detr else import_authors(path, lists)
        config = _unit_config(imported)
    except (LookupError, AttributeError, RuntimeError) as error:
        raise UserError(
            f"{source} does not have the published layout: {str(error)[:400]}"
        ) from error
    return _write_unit(imported, config, out)


def _described(classes: Sequence[str]) -> dict:
    return {"classes": classes, "palette": [*map(class_colour, range(len(classes)))]}


def _name_classes(config: Config, classes: Sequence[str]) -> None:
    """So that the config knows its classes with no data."""
    for part in components(config):
        if part.get("type") == "FolderDataset":
            part["metainfo"] = {"classes": classes}


def _unit_config(imported: ImportedUniT) -> Config:
    """Raises RuntimeError unless the weights fill its model exactly."""
    config = load_config(imported.recipe)
    if imported.tasks:
        tasks = published_tasks()
        use_tasks(config, _PUBLISHED_STEPS, **{name: tasks[name] for name in imported.tasks})
    config.merge_from_dict({"model": imported.model})
    drop_pretrained(config)
    _name_classes(config, next(iter(config.model.tasks.values())).classes)
    with DefaultScope.overwrite_default_scope("mmdet"):
        model = MODELS.build(config.model)
    model.load_state_dict(imported.state_dict)
    imported.state_dict = model.state_dict()  # with BatchNorm's counters
    return config


def _write_unit(imported: ImportedUniT, config: Config, out: Path) -> dict:
    metas = {name: _described(task.classes) for name, task in config.model.tasks.items()}
    first = next(iter(metas.values()))
    ids = {"category_ids": COCO_IDS} if first["classes"] == COCO_CLASSES else {}
    meta = {"dataset_meta": {**first, **ids, "tasks": metas}}
    paths = write_checkpoint(out, config, imported.state_dict, meta)
    shipped = load_config(imported.recipe).model
    parts = ("image_encoder", "decoder", "task_vectors", "shared_decoder")
    fits_shipped = (
        not imported.tasks
        and all(config.model[part] == shipped[part] for part in parts)
        and config.model.backbone == {**shipped.backbone, "init_cfg": None}
        and config.model.tasks.detection.queries == shipped.tasks.detection.queries
    )
    return {
        **paths,
        "model": imported.recipe if fits_shipped else paths["config"],
        "variant": imported.recipe,
        "tasks": list(metas),
        "classes": len(first["classes"]),
        "tensors": {"used": len(imported.state_dict)},
        "assumptions": imported.assumptions,
    }


def _write_yolor(imported: ImportedModel, out: Path) -> dict:
    architecture, classes = imported.architecture, imported.classes
    is_shipped = architecture.name in (model["name"] for model in list_models()["models"])
    config = _yolor_config(
        architecture.name if is_shipped else _RECIPES[architecture.levels], imported
    )
    paths = write_checkpoint(
        out, config, imported.state_dict, {"dataset_meta": _described(classes)}
    )
    fits_shipped = (
        is_shipped
        and load_config(architecture.name).model.variant == architecture.variant
        and "anchors" not in config.model.bbox_head
    )
    return {
        **paths,
        "model": architecture.name if fits_shipped else paths["config"],
        "variant": architecture.variant,
        "form": architecture.form,
        "implicit": architecture.implicit,
        "classes": len(classes),
        "anchors": imported.state_dict["bbox_head.anchors"].tolist(),
        "tensors": {"used": imported.used, "ignored": imported.ignored},
        "assumptions": imported.assumptions,
    }


def _yolor_config(recipe: str, imported: ImportedModel) -> Config:
    config = load_config(recipe)
    config.model.variant = imported.architecture.variant
    head = config.model.bbox_head
    head.num_classes = len(imported.classes)
    if not imported.architecture.implicit:
        head.update(align=None, refine=None)
    anchors = imported.state_dict["bbox_head.anchors"]
    if anchors.shape[1] != 3:  # Otherwise the checkpoint sets them, and fine-tuning may refit them.
        head.anchors = anchors.tolist()
    _name_classes(config, imported.classes)
    return config
