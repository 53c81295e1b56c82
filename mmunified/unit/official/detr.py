"""Hugging Face's DETR as a UniT: one width, no task vector, and no skip around the encoder."""

import re

from mmunified.errors import UserError
from mmunified.unit.backbone import DETR_BACKBONE
from mmunified.unit.data.files import reading_json
from mmunified.unit.hub import hub_file, hub_tensors
from mmunified.unit.official.renaming import (
    BOX_LAYERS,
    COCO_CLASSES,
    COCO_ROWS,
    ImportedUniT,
    keep_rows,
    renamed,
    resnet_depth,
    stack_settings,
)

_TASK = "tasks.detection"
_RULES: dict[str, str | None] = {
    f"^{re.escape(DETR_BACKBONE)}": "backbone.",
    r"^model\.input_projection": "image_encoder.projection",
    r"^model\.query_position_embeddings": f"{_TASK}.queries",
    r"^model\.encoder": "image_encoder",
    r"^model\.decoder\.layernorm": "decoder.norm",
    r"^model\.decoder": "decoder",
    "self_attn_layer_norm": "attention_norm",
    "encoder_attn_layer_norm": "cross_norm",
    "final_layer_norm": "output_norm",
    "self_attn": "attention",
    "encoder_attn": "cross",
    **{"q_proj": "query", "k_proj": "key", "v_proj": "value", "out_proj": "out"},
    **{"fc1": "expand", "fc2": "reduce"},
    "^class_labels_classifier": f"{_TASK}.head.fc_cls",
    **{rf"^bbox_predictor\.layers\.{n}": f"{_TASK}.head.{new}" for n, new in BOX_LAYERS.items()},
}


def import_detr(name: str) -> ImportedUniT:
    """From a name on the hub, or a folder with its config.json and model.safetensors."""
    with reading_json(hub_file(name, "config.json"), "a model's config") as config:
        kind = (config.get(key) for key in ("model_type", "position_embedding_type"))
        if tuple(kind) != ("detr", "sine") or config["activation_function"] != "relu":
            raise UserError(f"{name} is not a DETR like facebook/detr-resnet-50: give one")
        heads = [config[f"{part}_attention_heads"] for part in ("encoder", "decoder")]
        labels, dilated = config["id2label"], bool(config["dilation"])
        classes = [str(labels[str(number)]) for number in range(len(labels))]
    state = renamed(hub_tensors(name), _RULES)
    if len(classes) == 91 and classes[1] == "person":
        classes = COCO_CLASSES
        keep_rows(state, f"{_TASK}.head.fc_cls", COCO_ROWS)
    task = {
        "queries": len(state[f"{_TASK}.queries.weight"]),
        "head": {"num_classes": len(classes)},
        "classes": classes,
    }
    model = {
        "backbone": {"depth": resnet_depth(state), "dilated": dilated},
        "image_encoder": {**stack_settings(state, "image_encoder"), "heads": heads[0]},
        "decoder": {**stack_settings(state, "decoder"), "heads": heads[1]},
        "tasks": {"detection": task},
    }
    return ImportedUniT("unit-detr", model, state)
