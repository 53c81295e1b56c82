"""`mmunified convert`: an official YOLOR file as a self-contained checkpoint and its config."""

import os
from pathlib import Path

import torch
from mmengine.config import Config

from mmunified.data.dataset import class_colour
from mmunified.engine.checkpoint_hook import FORMAT_KEY, FORMAT_VERSION
from mmunified.errors import UserError
from mmunified.host.safe_config import config_text
from mmunified.workflows.settings import components
from mmunified.workflows.zoo import list_models, load_config
from mmunified.yolor.official.importing import ImportedModel, import_official

_RECIPES = {3: "yolor-csp", 4: "yolor-p6"}  # by levels, for an architecture with no config


def convert(
    source: str | Path,
    out: str | Path,
    cfg: str | Path | None = None,
    names: str | Path | None = None,
) -> dict:
    """Writes ``out``, a ``.pth`` file, and a config of the same name. Neither may exist.

    Args:
        source: A file that either branch of YOLOR saved.
        out: The checkpoint to write.
        cfg: The darknet ``.cfg`` of a main-branch file, for its anchors.
        names: A file with one class name per line.

    Returns:
        The two paths, what was found, and the ``model`` to fine-tune the checkpoint as.
    """
    out = Path(out).absolute()
    if out.suffix != ".pth":
        raise UserError(f"{out} must end in .pth")
    config_path = out.with_suffix(".py")
    for path in (out, config_path):
        if os.path.lexists(path):
            raise UserError(f"{path} exists. Remove it, or choose another name for the output")
    imported = import_official(
        Path(source), Path(cfg) if cfg else None, Path(names) if names else None
    )
    architecture, classes = imported.architecture, imported.classes
    is_shipped = architecture.name in (model["name"] for model in list_models()["models"])
    config = _config(architecture.name if is_shipped else _RECIPES[architecture.levels], imported)
    meta = {
        "cfg": config_text(config),
        "dataset_meta": {"classes": classes, "palette": [*map(class_colour, range(len(classes)))]},
        FORMAT_KEY: FORMAT_VERSION,
    }
    _write({"meta": meta, "state_dict": imported.state_dict}, out, config_path)
    fits_shipped = (
        is_shipped
        and load_config(architecture.name).model.variant == architecture.variant
        and "anchors" not in config.model.bbox_head
    )
    return {
        "checkpoint": str(out),
        "config": str(config_path),
        "model": architecture.name if fits_shipped else str(config_path),
        "variant": architecture.variant,
        "form": architecture.form,
        "implicit": architecture.implicit,
        "classes": len(classes),
        "anchors": imported.state_dict["bbox_head.anchors"].tolist(),
        "tensors": {"used": imported.used, "ignored": imported.ignored},
        "assumptions": imported.assumptions,
    }


def _config(recipe: str, imported: ImportedModel) -> Config:
    config = load_config(recipe)
    config.model.variant = imported.architecture.variant
    head = config.model.bbox_head
    head.num_classes = len(imported.classes)
    if not imported.architecture.implicit:
        head.update(align=None, refine=None)
    anchors = imported.state_dict["bbox_head.anchors"]
    if anchors.shape[1] != 3:  # Otherwise the checkpoint sets them, and fine-tuning may refit them.
        head.anchors = anchors.tolist()
    for part in components(config):
        if part.get("type") == "FolderDataset":  # so that it knows its classes with no data
            part["metainfo"] = {"classes": imported.classes}
    return config


def _write(checkpoint: dict, path: Path, config_path: Path) -> None:
    """The checkpoint appears last, and only when it is complete."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                torch.save(checkpoint, file)
            config_path.write_text(checkpoint["meta"]["cfg"], "utf-8")
            os.replace(partial, path)
        except BaseException:
            partial.unlink(missing_ok=True)
            config_path.unlink(missing_ok=True)
            raise
    except (OSError, RuntimeError) as error:  # torch reports a full disk as the latter.
        raise UserError(f"Cannot write {path}: {error}. Choose another place") from error
