"""The checkpoints of UniT's authors, as MMF saved them."""

import shutil
import tarfile
import tempfile
import zlib
from pathlib import Path

from mmunified.errors import UserError
from mmunified.host.checkpoints import read_checkpoint
from mmunified.unit.data.files import read_names
from mmunified.unit.data.tables import ENTAILMENT, GLUE, answer_names
from mmunified.unit.data.visual_genome import read_synonyms
from mmunified.unit.data.vqa_answers import UNKNOWN, with_unknown
from mmunified.unit.official.renaming import (
    BOX_LAYERS,
    COCO_CLASSES,
    COCO_ROWS,
    ImportedUniT,
    State,
    count,
    keep_rows,
    renamed,
    resnet_depth,
    stack_settings,
)
from mmunified.unit.text_encoder import BERT_BASE, read_bert, vocabulary_tensor

# Our name, then theirs and the row of the task tables.
_TASKS = {
    "coco": ("detection_coco", 0),
    "vg": ("detection_visual_genome", 1),
    "vqa": ("vqa2", 3),
    "snli_ve": ("visual_entailment", 9),
    "qnli": ("glue_qnli", 5),
    "mnli": ("glue_mnli_mismatched", 6),
    "qqp": ("glue_qqp", 8),
    "sst2": ("glue_sst2", 7),
}
_ANSWERS = {
    "snli_ve": ENTAILMENT,
    **{name.lower().replace("-", ""): answer_names(task.answers) for name, task in GLUE.items()},
}
_RULES: dict[str, str | None] = {
    r"^module\.": "",
    r"^(detr_model|unit_base_model)\.(transformer\.)?": "",
    r"pooler|position_ids|empty_weight|^bert_model\.embeddings": None,
    **{rf"\.((detection|vl|glue)\.)?{old}\.": f".{new}." for new, (old, _) in _TASKS.items()},
    r"^backbone\.0\.body": "backbone",
    r"^input_proj": "image_encoder.projection",
    r"^encoder": "image_encoder",
    r"^enc2dec_proj": "image_encoder.token_bridge",
    r"^pos_embed_proj": "image_encoder.position_bridge",
    r"^bert_model\.module": "text_encoder.bert",
    r"^bert_projection": "text_encoder.token_bridge",
    r"^bert_pos_projection": "text_encoder.position_bridge",
    r"^decoders\.(\w+)": r"tasks.\1.decoder",
    r"^query_embeds\.(\w+)": r"tasks.\1.queries",
    r"^class_embeds\.(\w+)": r"tasks.\1.head.fc_cls",
    **{
        rf"^bbox_embeds\.(\w+)\.layers\.{n}": rf"tasks.\1.head.{to}" for n, to in BOX_LAYERS.items()
    },
    r"^det_losses\.(\w+)": r"tasks.\1.head",
    **{"cls_embed": "classes", "attr_linear1": "hidden", "attr_linear2": "output"},
    r"^classifiers\.(\w+)\.0\.dense": r"tasks.\1.head.hidden",
    r"^classifiers\.(\w+)\.0\.LayerNorm": r"tasks.\1.head.norm",
    r"^classifiers\.(\w+)\.1": r"tasks.\1.head.output",
    **{"self_attn": "attention", "multihead_attn": "cross", "out_proj": "out"},
    **{"linear1": "expand", "linear2": "reduce", "norm1": "attention_norm", "norm3": "output_norm"},
    r"^(image_encoder.*)norm2": r"\1output_norm",
    "norm2": "cross_norm",
}


def is_authors_file(path: Path) -> bool:
    """An archive, or a checkpoint whose names, which come before its tensors, are UniT's."""
    try:
        with path.open("rb") as file:
            head = file.read(2**20)
    except OSError:  # Whoever reads it next says why.
        return False
    return head.startswith(b"\x1f\x8b") or b"unit_base_model." in head or b"detr_model." in head


def import_authors(path: Path, lists: Path | None = None) -> ImportedUniT:
    """``lists`` is a folder with the lists of names that the file lacks."""
    checkpoint = _read(path)
    state = renamed(checkpoint.get("model", checkpoint), _RULES)
    for key in [key for key in state if "in_proj_" in key]:
        for part, rows in zip(("query", "key", "value"), state.pop(key).chunk(3), strict=True):
            state[key.replace("in_proj_", f"{part}.")] = rows.clone()
    names = [name for name in _TASKS if f"tasks.{name}.queries.weight" in state]
    if len(names) == 1 and "decoder.norm.weight" not in state:
        state = renamed(state, {r"^tasks\.\w+\.decoder": "decoder"})
    shared = "decoder.norm.weight" in state
    if shared:
        state = renamed(state, {r"^tasks\.\w+\.decoder": None})  # copies of the shared one
    assumptions = ["8 attention heads, a dilated last stage, and a skip around the encoder"]
    model: dict = {
        "backbone": {"depth": resnet_depth(state)},
        "image_encoder": stack_settings(state, "image_encoder"),
        "decoder": stack_settings(state, "decoder" if shared else f"tasks.{names[0]}.decoder"),
        "shared_decoder": shared,
        "task_vectors": _split_task_tables(state, names),
        "tasks": {name: _task(state, name, lists, assumptions) for name in names},
    }
    if set(names) <= {"coco", "vg"}:  # Its BERT was never trained.
        state = renamed(state, {"^text_encoder": None})
    else:
        model["text_encoder"] = {"architecture": _bert(state, lists), "pretrained": False}
    if names != ["coco"]:
        return ImportedUniT("unit", model, state, names, assumptions)
    model["tasks"] = {"detection": model["tasks"]["coco"]}
    state = renamed(state, {r"^tasks\.coco": "tasks.detection"})
    return ImportedUniT("unit", model, state, [], assumptions)


def _read(path: Path) -> dict:
    """The one checkpoint in an archive is copied out under a name of ours."""
    if not path.name.endswith((".tar.gz", ".tgz")):
        return read_checkpoint(path)
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, path.name)
        try:
            with tarfile.open(path, "r|gz") as archive, copy.open("wb") as target:
                files = (one for one in archive if one.isfile() and "/._" not in f"/{one.name}")
                member = next(one for one in files if one.name.endswith((".pth", ".ckpt", ".pt")))
                shutil.copyfileobj(archive.extractfile(member), target)  # type: ignore[misc, arg-type]
        except (tarfile.TarError, zlib.error, OSError, EOFError, StopIteration) as error:
            raise UserError(
                f"{path} is damaged or holds no checkpoint: download it again"
            ) from error
        return read_checkpoint(copy)


def _split_task_tables(state: State, names: list[str]) -> bool:
    image, text = (state.pop(f"task_embeddings_{part}.weight", None) for part in ("enc", "lang"))
    for name in names:
        if image is not None and name in ("coco", "vg", "vqa", "snli_ve"):
            state[f"tasks.{name}.image_vector"] = image[_TASKS[name][1]].clone()
        if text is not None and name not in ("coco", "vg"):
            state[f"tasks.{name}.text_vector"] = text[_TASKS[name][1]].clone()
    return image is not None


def _task(state: State, name: str, lists: Path | None, assumptions: list[str]) -> dict:
    """A task's settings. Rows for ids that the data never has are dropped."""

    def named(file: str, size: int, first: int = 1) -> list[str]:
        if lists is None or not (lists / file).is_file():
            assumptions.append(f"{name}'s outputs are numbered: give --names a folder with {file}")
            return [str(number) for number in range(first, size + first)]
        if name == "vqa":
            found = with_unknown(read_names(lists / file))
        else:
            found = [synonyms[0] for synonyms in read_synonyms(lists / file)]
        if len(found) != size:
            raise UserError(
                f"{lists / file} has {len(found)} names and the model {size}: use its own"
            )
        return found

    head, task = f"tasks.{name}.head", {"queries": len(state[f"tasks.{name}.queries.weight"])}
    if name == "coco":
        keep_rows(state, f"{head}.fc_cls", COCO_ROWS)
        return {**task, "classes": COCO_CLASSES}
    if name == "vg":  # Ids start at 1.
        rows = list(range(1, len(state[f"{head}.fc_cls.bias"])))
        attributes = list(range(1, len(state[f"{head}.attribute_head.output.bias"])))
        keep_rows(state, f"{head}.fc_cls", rows)
        keep_rows(state, f"{head}.attribute_head.classes", rows[:-1])
        keep_rows(state, f"{head}.attribute_head.output", attributes)
        return task | {
            "head": {"num_classes": len(rows) - 1, "num_attributes": len(attributes)},
            "classes": named("objects_vocab.txt", len(rows) - 1),
            "attributes": named("attributes_vocab.txt", len(attributes)),
        }
    size = len(state[f"{head}.output.bias"])
    answers = _ANSWERS.get(name) or [UNKNOWN, *named("answers_vqa.txt", size, 0)[1:]]
    return {**task, "head": {"num_answers": size}, "classes": list(answers)}


def _bert(state: State, lists: Path | None) -> dict:
    """BERT's architecture. Its vocabulary is added to ``state``."""
    own = lists / "vocab.txt" if lists else None
    tokens = read_names(own) if own and own.is_file() else read_bert(BERT_BASE)[1]
    bert = "text_encoder.bert"
    vocab_size, width = state[f"{bert}.embeddings.word_embeddings.weight"].shape
    state["text_encoder.vocabulary"] = vocabulary_tensor(tokens, vocab_size)
    return {
        "vocab_size": vocab_size,
        "hidden_size": width,
        "num_hidden_layers": count(state, f"{bert}.encoder.layer"),
        "num_attention_heads": max(1, width // 64),
        "intermediate_size": len(state[f"{bert}.encoder.layer.0.intermediate.dense.bias"]),
        "max_position_embeddings": len(state[f"{bert}.embeddings.position_embeddings.weight"]),
        "lower_case": True,
    }
