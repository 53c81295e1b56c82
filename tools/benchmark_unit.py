"""Times UniT beside transformers' DETR, mmdet's DETR and a loop over questions, interleaved.

    python tools/benchmark_unit.py --coco FOLDER [--images 4] [--rounds 3]

Detection uses facebook/detr-resnet-50 on the first validation images, and gives both APs on them.
The other rows use seeded weights. Uses a GPU if there is one.
"""

import argparse
import copy
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from benchmark_step import compare
from mmdet.registry import DATASETS, MODELS
from mmengine.dataset import pseudo_collate
from mmengine.device import get_device
from mmengine.hub import get_config
from mmengine.logging import MMLogger
from mmengine.optim import build_optim_wrapper
from mmengine.registry import init_default_scope
from PIL import Image

from mmunified import load
from mmunified.engine import FastCocoMetric
from mmunified.host.precision import autocast, fastest_dtype
from mmunified.unit import table_task, use_tasks
from mmunified.unit.published import COCO_IDS
from mmunified.workflows.convert import convert
from mmunified.workflows.own_data import use_data
from mmunified.workflows.zoo import load_config

DETR = "facebook/detr-resnet-50"
DEVICE = torch.device(get_device())
OURS = fastest_dtype(DEVICE)
PEERS = {str(dtype).removeprefix("torch."): dtype for dtype in (torch.float32, OURS)}
# VQAv2 has 5.4 for each image.
QUESTIONS = ("What is this?", "How many people are there?", "Is it sunny?", "Where is it?", "Why?")


def average_precision(infos: list[dict], detections: list[list[tuple]]) -> float:
    metric = FastCocoMetric()
    metric.dataset_meta = {"classes": [*map(str, COCO_IDS)]}
    for info, rows in zip(infos, detections, strict=True):
        columns = map(torch.tensor, zip(*rows, strict=True))
        found = dict(zip(("bboxes", "scores", "labels"), columns, strict=True))
        metric.process({}, [{**info, "pred_instances": found}])
    return metric.evaluate(len(infos))["coco/bbox_mAP"]


def detection_rows(infos: list[dict], folder: Path, rounds: int) -> Iterator[str]:
    from transformers import AutoImageProcessor, DetrForObjectDetection

    predictor = load(convert(DETR, folder / "detr.pth")["checkpoint"])
    processor = AutoImageProcessor.from_pretrained(DETR)
    model = DetrForObjectDetection.from_pretrained(DETR).to(DEVICE).eval()
    paths, found = [info["img_path"] for info in infos], {}

    def ours() -> None:
        label = predictor.classes.index
        results = (predictor(path, score=0)["detections"] for path in paths)
        found["ours"] = [[(d["box"], d["score"], label(d["label"])) for d in r] for r in results]

    @torch.no_grad()
    def theirs(dtype: torch.dtype) -> None:
        found["theirs"] = []
        for path in paths:
            image = Image.open(path).convert("RGB")
            with autocast(DEVICE, dtype):
                outputs = model(**processor(image, return_tensors="pt").to(DEVICE))
            outputs.logits, outputs.pred_boxes = outputs.logits.float(), outputs.pred_boxes.float()
            (one,) = processor.post_process_object_detection(outputs, 0, [image.size[::-1]])
            rows = zip(*(one[key].tolist() for key in ("boxes", "scores", "labels")), strict=True)
            found["theirs"].append([(b, s, COCO_IDS.index(n)) for b, s, n in rows if n in COCO_IDS])

    for name, dtype in PEERS.items():
        work, peer = f"DETR, {len(paths)} files to boxes", f"transformers, {name}"
        row = compare(work, peer, lambda dtype=dtype: theirs(dtype), ours, rounds)
        scores = (average_precision(infos, found[side]) for side in ("theirs", "ours"))
        yield row + " AP {:.3f} and {:.3f} |".format(*scores)


def training_rows(coco: Path, rounds: int) -> Iterator[str]:
    cfg, stock = load_config("unit-detr"), get_config("mmdet::detr/detr_r50_8xb2-150e_coco.py")
    use_data(cfg, coco)
    pipeline = cfg.train_dataloader.dataset.pipeline
    pipeline[4] = {"type": "UniTResize", "scale": (480, 1333)}
    dataset = DATASETS.build(cfg.train_dataloader.dataset)
    batch = pseudo_collate([dataset[0], dataset[1]])
    ours, theirs = (MODELS.build(one.model).to(DEVICE).train() for one in (cfg, stock))
    our_wrapper = build_optim_wrapper(ours, load_config("unit").optim_wrapper)  # AdamW, as theirs
    for name in PEERS:
        settings = {**stock.optim_wrapper, "type": "MixedPrecisionOptimWrapper", "dtype": name}
        wrapper = build_optim_wrapper(theirs, settings)
        row = compare(
            "DETR training step, 2 images at 480",
            f"mmdet, {name}",
            lambda wrapper=wrapper: theirs.train_step(batch, wrapper),
            lambda: ours.train_step(batch, our_wrapper),
            rounds,
        )
        yield row + " |"


def question_row(image: str, folder: Path, rounds: int) -> str:
    table = folder / "questions.tsv"
    rows = [f"{image}\t{question}\t{n}\n" for n, question in enumerate(QUESTIONS)]
    table.write_text("image\tquestion\tlabel\n" + "".join(rows))
    cfg = load_config("unit")
    use_tasks(cfg, 1, vqa=table_task(table, table, text="question", image="image"))
    model = MODELS.build(cfg.model).to(DEVICE).eval()
    unread, answers = DATASETS.build(cfg.test_dataloader.dataset), {}

    @torch.no_grad()
    def ask(batches: list[range]) -> None:
        samples = []
        for indices in batches:
            dataset = copy.deepcopy(unread)  # with no image in memory
            samples += model.test_step(pseudo_collate([dataset[index] for index in indices]))
        answers[len(batches)] = torch.stack([sample.pred_scores for sample in samples])

    each, together = [range(n, n + 1) for n in range(len(QUESTIONS))], [range(len(QUESTIONS))]
    work = f"VQA, {len(QUESTIONS)} questions on an image at 800"
    row = compare(work, "A loop, our precision", lambda: ask(each), lambda: ask(together), rounds)
    return row + f" Scores within {(answers[1] - answers[len(each)]).abs().max():.4f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--coco", type=Path, required=True)
    parser.add_argument("--images", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    works = ["detection", "training", "vqa"]
    parser.add_argument("--work", nargs="+", choices=works, default=works)
    given = parser.parse_args()
    init_default_scope("mmdet")
    MMLogger.get_instance("benchmark", log_level="ERROR")
    torch.manual_seed(0)
    dataset = DATASETS.build({"type": "FolderDataset", "source": str(given.coco), "split": "val"})
    infos = [dataset.get_data_info(index) for index in range(min(given.images, len(dataset)))]
    print(f"Ours runs in {list(PEERS)[-1]}.\n")
    print(f"| Work | Beside | Theirs, ms | Ours, ms | Ratio (range) | Accuracy |\n{'|---' * 6}|")
    with tempfile.TemporaryDirectory() as folder:
        if "detection" in given.work:
            print(*detection_rows(infos, Path(folder), given.rounds), sep="\n", flush=True)
        if "training" in given.work:
            print(*training_rows(given.coco, given.rounds), sep="\n", flush=True)
        if "vqa" in given.work:
            print(question_row(infos[0]["img_path"], Path(folder), min(given.rounds, 2)))


if __name__ == "__main__":
    main()
