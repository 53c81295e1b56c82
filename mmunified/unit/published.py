"""The paper's eight tasks, and where their official files lie under a data folder."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from mmunified.errors import check_choice
from mmunified.unit.data.tables import GLUE
from mmunified.unit.tasks import TaskSetup

_UNUSED_COCO_IDS = (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
COCO_IDS = [number for number in range(1, 91) if number not in _UNUSED_COCO_IDS]
RATIOS = dict(coco=0.2, vg=0.07, vqa=0.26, snli_ve=0.12, qnli=0.1, mnli=0.1, qqp=0.1, sst2=0.05)

# A task's settings, and its data sets: train, val, and the test split that is submitted.
_Parts = tuple[dict, list[dict]]


def _coco(root: str) -> _Parts:
    sets: list[dict] = [
        {"type": "FolderDataset", "source": f"{root}/coco", "split": split}
        for split in ("train", "val")
    ]
    test = {
        "type": "CocoDataset",
        "ann_file": f"{root}/coco/annotations/image_info_test-dev2017.json",
        "data_prefix": {"img": f"{root}/coco/test2017"},
        "metainfo": {"category_ids": COCO_IDS},
    }
    return {"head": {"num_classes": 80}}, [*sets, test]


def _visual_genome(root: str) -> _Parts:
    folder = f"{root}/visual_genome"
    sets = [
        {
            "type": "VisualGenomeDataset",
            "ann_file": f"{folder}/instances_{split}_split_by_coco_2017.json",
            "images": folder,
            "attributes": f"{folder}/1600-400-20/attributes_vocab.txt",
        }
        for split in ("train", "val", "val")
    ]
    return {"head": {"num_classes": 1600, "num_attributes": 400}}, sets


def _vqa(root: str) -> _Parts:
    def questions(split: str) -> str:
        return f"{root}/vqa/v2_OpenEnded_mscoco_{split}_questions.json"

    def annotations(split: str) -> str:
        return f"{root}/vqa/v2_mscoco_{split}_annotations.json"

    common = {"type": "VQADataset", "answers": f"{root}/vqa/answers_vqa.txt"}
    labelled = {**common, "held_out": f"{root}/coco/annotations/instances_val2017.json"}
    splits, extra = ("train2014", "val2014"), f"{root}/visual_genome/vqa"
    train = {
        **labelled,
        "questions": [*map(questions, splits), f"{extra}_questions.json"],
        "annotations": [*map(annotations, splits), f"{extra}_annotations.json"],
        "images": f"{root}/coco/train2017",
    }
    val = {
        **labelled,
        "questions": questions("val2014"),
        "annotations": annotations("val2014"),
        "images": f"{root}/coco/val2017",
        "split": "val",
    }
    test = {**common, "questions": questions("test2015"), "images": f"{root}/coco/test2015"}
    head = {"num_answers": 3129, "soft": True}
    return {"texts": 1, "max_tokens": 25, "every_token": True, "head": head}, [train, val, test]


def _snli_ve(root: str) -> _Parts:
    sets = [
        {
            "type": "SnliVeDataset",
            "ann_file": f"{root}/snli-ve/snli_ve_{split}.jsonl",
            "images": f"{root}/snli-ve/flickr30k_images",
        }
        for split in ("train", "dev", "test")
    ]
    return {"texts": 1, "max_tokens": 25, "head": {"num_answers": 3}}, sets


def _glue(name: str, root: str) -> _Parts:
    genres = "_mismatched" if name == "MNLI" else ""
    sets = [
        {"type": "GlueDataset", "root": f"{root}/glue", "name": name, "split": split}
        for split in ("train", f"dev{genres}", f"test{genres}")
    ]
    head = {"num_answers": len(GLUE[name].answers)}
    return {"image": False, "texts": len(GLUE[name].text), "head": head}, sets


_TASKS: dict[str, Callable[[str], _Parts]] = {
    "coco": _coco,
    "vg": _visual_genome,
    "vqa": _vqa,
    "snli_ve": _snli_ve,
    "qnli": partial(_glue, "QNLI"),
    "mnli": partial(_glue, "MNLI"),
    "qqp": partial(_glue, "QQP"),
    "sst2": partial(_glue, "SST-2"),
}


def published_tasks(
    root: str | Path = "data", submit: bool = False, **ratios: float
) -> dict[str, TaskSetup]:
    """The named tasks at their ratios, or all eight at the paper's, for ``use_tasks``.

    Args:
        root: The folder that holds ``coco``, ``visual_genome``, ``vqa``, ``snli-ve`` and ``glue``.
        submit: Tests on the test splits, in place of the validation splits.
    """
    setups = {}
    for name, ratio in (ratios or RATIOS).items():
        check_choice("task", name, _TASKS)
        settings, (train, val, test) = _TASKS[name](str(root))
        setups[name] = TaskSetup(settings, [train, val, test if submit else val], ratio)
    return setups
