"""unit-lite learns: detection, the fusion of image and text, and all eight sets at once."""

import shutil

import cv2
import numpy as np
import pytest

from commands import result
from mmunified.host.runner import quiet_runner
from mmunified.unit import published_tasks, table_task, use_tasks
from mmunified.unit.data.visual_genome_files import convert_visual_genome
from mmunified.unit.data.vqa import read_annotations
from mmunified.unit.data.vqa_answers import make_vocabulary
from mmunified.unit.published import RATIOS
from mmunified.workflows.settings import limit_workers, set_size
from models import config

pytestmark = pytest.mark.slow

COLOURS = {"red": (0, 0, 255), "green": (0, 200, 0), "blue": (255, 0, 0), "yellow": (0, 230, 230)}


def trained_scores(folder, size, steps, tasks):
    cfg = config("unit/unit-lite_coco", randomness__seed=0, work_dir=str(folder))
    set_size(cfg, size)
    use_tasks(cfg, steps, **tasks)
    limit_workers(cfg)
    cfg.train_cfg.val_interval = steps
    with quiet_runner(cfg) as runner:
        runner.train()
        history = runner.message_hub.get_info("history")
        assert all(f"train/loss_{name}" in history for name in tasks) or len(tasks) == 1
        scores = {key[4:]: points[-1][1] for key, points in history.items() if key[:4] == "val/"}
        print({key: round(value, 3) for key, value in scores.items()})
        return scores, runner.test() if cfg.test_dataloader != cfg.val_dataloader else None


def write_questions(folder, name, count, rng):
    """Each image has a circle and a square, each of any colour, and is asked about both."""
    rows = []
    for number in range(count):
        image, file = rng.integers(0, 60, (64, 64, 3), dtype=np.uint8), f"{name}{number}.png"
        for shape, cell in zip(("circle", "square"), rng.permutation(4), strict=False):
            colour = rng.choice(list(COLOURS))
            x, y = (32 * np.array(divmod(cell, 2)) + rng.integers(13, 20, 2)).tolist()
            if shape == "circle":
                cv2.circle(image, (x, y), 11, COLOURS[colour], -1)
            else:
                cv2.rectangle(image, (x - 10, y - 10), (x + 10, y + 10), COLOURS[colour], -1)
            rows.append((file, f"What colour is the {shape}?", colour))
        cv2.imwrite(str(folder / file), image)
    return rows


def test_answers_need_both_the_image_and_the_question(tmp_path):
    """Chance is 0.25, and the image without the question gives 0.625."""
    rng = np.random.default_rng(0)
    tables = {
        name: write_questions(tmp_path, name, n, rng) for name, n in (("a", 1000), ("b", 200))
    }
    files = rng.permutation([row[0] for row in tables["b"]])
    tables["shuffled"] = [(file, *row[1:]) for file, row in zip(files, tables["b"], strict=True)]
    for name, rows in tables.items():
        lines = map(",".join, [("image", "question", "label"), *rows])
        (tmp_path / f"{name}.csv").write_text("\n".join(lines))
    paths = [tmp_path / f"{name}.csv" for name in tables]
    task = table_task(*paths, text="question", image="image", batch_size=16)
    held_out, shuffled = trained_scores(tmp_path / "run", 64, 350, {"colour": task})
    print(shuffled)
    assert held_out["colour/accuracy"] > 0.9 and shuffled["colour/accuracy"] < 0.33


def test_one_run_takes_all_eight_real_sets_and_fits_the_smallest(shared, tmp_path):
    """VQA, SNLI-VE and Visual Genome are scored on their training rows."""
    data, tasks = shared / "data", published_tasks(shared / "data", **dict.fromkeys(RATIOS, 1))
    genome = shutil.copytree(data / "visual-genome", tmp_path / "genome")
    convert_visual_genome(genome, genome / "1600-400-20", genome)
    annotations = data / "vqa/v2_mscoco_minival_annotations.json"
    answers = make_vocabulary((one["best"] for one in read_annotations(annotations).values()), 1)
    (tmp_path / "answers.txt").write_text("\n".join(answers))
    tasks["vqa"].settings["head"]["num_answers"] = len(answers)
    changes = {
        "vg": dict(
            ann_file=str(genome / "instances_val.json"),
            images=str(genome),
            attributes=str(genome / "1600-400-20/attributes_vocab.txt"),
        ),
        "vqa": dict(
            questions=str(data / "vqa/v2_OpenEnded_mscoco_minival_questions.json"),
            annotations=str(annotations),
            images=str(data / "vqa/train2014"),
            answers=str(tmp_path / "answers.txt"),
            held_out=None,
        ),
        "snli_ve": dict(ann_file=str(data / "snli-ve/snli_ve_dev.jsonl")),
        "coco": dict(source=str(data / "coco-mini")),
    }
    for name, change in changes.items():
        for dataset in tasks[name].data:
            dataset.update(change)
    for dataset in (*tasks["qnli"].data[1:], *tasks["coco"].data[1:]):
        dataset["indices"] = 32
    tasks["vg"].ratio, tasks["vqa"].ratio, tasks["snli_ve"].ratio = 25, 16, 10
    tasks["vg"].batch_size = 1
    scores, _ = trained_scores(tmp_path / "run", 192, 600, tasks)
    assert {key.partition("/")[0] for key in scores} == {*RATIOS, "tasks"}
    assert min(scores["vqa/accuracy"], scores["snli_ve/accuracy"]) > 0.85
    assert scores["vg/bbox_mAP_50"] > 0.35


def test_bccd(shared, tmp_path):
    data = shared / "data/bccd"
    run = result("train", "unit-lite", "--data", data, "--out", tmp_path, "--epochs", 10)
    assert run["validation"]["metrics"]["coco/bbox_mAP_50"] > 0.7
