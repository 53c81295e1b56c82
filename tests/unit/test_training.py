"""Runs of a tiny UniT on generated sets."""

import json
import shutil

import pytest
from mmdet.registry import DATASETS
from mmengine.hooks import Hook
from safetensors.torch import load_file

from commands import mim
from mmunified.deploy.stored import StoredModel
from mmunified.errors import UserError
from mmunified.host.checkpoints import read_checkpoint
from mmunified.host.runner import quiet_runner
from mmunified.unit import published_tasks, use_tasks
from mmunified.unit.published import RATIOS
from mmunified.workflows.own_data import use_data
from models import config
from unit_parts import question, shrink, tiny_config, write_json


class Watch(Hook):
    """Keeps each step's task, and the weights before it."""

    priority = "LOWEST"

    def __init__(self):
        self.tasks, self.states = [], []

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.tasks.append(data_batch["data_samples"][0].get("task"))
        self.states.append({k: v.clone() for k, v in runner.model.state_dict().items()})


def train(cfg, folder):
    cfg.work_dir, watch = str(folder), Watch()
    cfg.default_hooks.pop("curves", None)
    with quiet_runner(cfg) as runner:
        runner.register_hook(watch)
        runner.train()
    return watch


def scores(cfg, checkpoint, folder):
    cfg.update(work_dir=str(folder), load_from=str(checkpoint))
    with quiet_runner(cfg) as runner:
        return runner.test()


@pytest.fixture(scope="module")
def eight(root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("eight")
    watch = train(tiny_config(root, 24, **dict.fromkeys(RATIOS, 1)), folder)
    assert set(watch.tasks) == set(RATIOS)
    return folder / "best.pth"


@pytest.mark.legacy
def test_a_checkpoint_answers_with_no_data_and_no_bert(root, tmp_path):
    own = shutil.copytree(root, tmp_path / "data")
    cfg = tiny_config(own, 60, "unit-lite", sst2=1)
    cfg.optim_wrapper.paramwise_cfg.custom_keys.bert.lr_mult = 2  # This one is not pretrained.
    cfg.train_dataloader.batch_sampler.batch_sizes.sst2 = 6
    train(cfg, tmp_path)
    shutil.rmtree(own)
    model = StoredModel.read(tmp_path / "last.pth").build()
    asked = [question(None, "A good film"), question(None, 'a "bad film')]
    found = model.test_step({"data_samples": asked})
    assert [model.tasks["sst2"].classes[one.pred_label] for one in found] == [
        "positive",
        "negative",
    ]
    assert not hasattr(model, "backbone")


def test_every_task_is_scored_and_submitted(root, eight, tmp_path):
    cfg = tiny_config(root)
    cfg.test_evaluator.outfile_dir = str(tmp_path / "out")
    cfg.default_hooks.visualization.update(draw=True, test_out_dir=str(tmp_path / "drawn"))
    found = scores(cfg, eight, tmp_path)
    drawn = sorted(path.name for path in (tmp_path / "drawn").iterdir())
    assert drawn == ["000000000007.jpg", "000000000008.jpg", "107.jpg"]
    firsts = [
        found[f"{name}/bbox_mAP" if name in ("coco", "vg") else f"{name}/accuracy"]
        for name in RATIOS
    ]
    assert found["tasks/mean"] == pytest.approx(sum(firsts) / 8)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        *("MNLI-mm.tsv", "QNLI.tsv", "QQP.tsv", "SST-2.tsv"),
        *("coco.bbox.json", "snli_ve.tsv", "vg.bbox.json", "vqa.json"),
    ]
    answers = json.loads((tmp_path / "out/vqa.json").read_text())
    assert [one["question_id"] for one in answers] == [70, 71, 80, 81]
    worth = {"red": 1, "blue": 0.6, "green": 0}
    assert found["vqa/accuracy"] == pytest.approx(sum(worth[one["answer"]] for one in answers) / 4)
    header, *lines = (tmp_path / "out/QQP.tsv").read_text().splitlines()
    right = [line == f"{n}\t{1 - n % 2}" for n, line in enumerate(lines)]
    assert header == "index\tprediction" and found["qqp/accuracy"] == pytest.approx(sum(right) / 6)


def test_unlabelled_test_splits_are_submitted(root, eight, tmp_path):
    own = shutil.copytree(root, tmp_path / "data")
    shutil.copytree(own / "coco/val2017", own / "coco/test2015")
    shutil.copytree(own / "coco/val2017", own / "coco/test2017")
    listed = json.loads((own / "coco/annotations/instances_val2017.json").read_text())
    del listed["annotations"]
    write_json(own / "coco/annotations/image_info_test-dev2017.json", listed)
    questions = {"questions": [{"image_id": 8, "question_id": 5, "question": "what"}]}
    write_json(own / "vqa/v2_OpenEnded_mscoco_test2015_questions.json", questions)
    cfg = config("unit/unit_coco")
    use_tasks(cfg, 1, **published_tasks(own, submit=True, coco=1, vqa=1, qnli=1))
    cfg.test_dataloader.dataset.tasks.coco.metainfo.classes = ("circle", "square", "triangle")
    cfg.test_evaluator.outfile_dir = str(tmp_path)
    assert not any("accuracy" in key for key in scores(shrink(cfg, own), eight, tmp_path))
    assert json.loads((tmp_path / "vqa.json").read_text())[0]["question_id"] == 5
    assert {one["image_id"] for one in json.loads((tmp_path / "coco.bbox.json").read_text())} == {
        7,
        8,
    }
    assert (tmp_path / "QNLI.tsv").read_text().count("entailment\n") == 2


@pytest.mark.parametrize("idle", ["skip", "step"])
def test_idle_parameters(root, tmp_path, idle):
    cfg = tiny_config(root, 10, coco=1, sst2=1)
    cfg.train_cfg.idle = idle
    whole = train(cfg, tmp_path / "whole")
    step = next(n for n in range(2, 9) if whole.tasks[n] == "sst2" and "coco" in whole.tasks[1:n])
    before, after = whole.states[step : step + 2]
    moved = {key for key in before if not before[key].equal(after[key])}
    assert {"decoder.norm.weight", "tasks.sst2.text_vector"} < moved
    idlers = {"tasks.coco.image_vector", "image_encoder.projection.weight"}
    assert idlers & moved == (idlers if idle == "step" else set())


@pytest.mark.parametrize("shared", [True, False])
def test_coco_initialisation(root, tmp_path, shared):
    alone = shrink(config("unit/unit_coco", train_cfg__max_epochs=1), root)
    use_data(alone, root / "coco", ["triangle", "circle", "square"])
    train(alone, tmp_path / "alone")
    old = read_checkpoint(tmp_path / "alone/last.pth")["state_dict"]
    cfg = tiny_config(root, 1, coco=1, vg=1, sst2=1)
    cfg.update(load_from=str(tmp_path / "alone/last.pth"))
    cfg.model.shared_decoder = shared
    (new,) = train(cfg, tmp_path / "joint").states
    assert new["tasks.coco.queries.weight"].equal(old["tasks.detection.queries.weight"])
    assert new["tasks.coco.head.fc_cls.bias"].equal(
        old["tasks.detection.head.fc_cls.bias"][[1, 2, 0, 3]]
    )
    key = "decoder.layers.0.expand.weight"
    filled = [name for name in new if name.endswith(key) and new[name].equal(old[key])]
    assert filled == [key if shared else f"tasks.coco.{key}"]
    bert = "embeddings.word_embeddings.weight"
    assert new[f"text_encoder.bert.{bert}"].equal(load_file(root / "bert/model.safetensors")[bert])


def test_mmdet_is_given_the_names_of_the_task_that_detects(root):
    dataset = DATASETS.build(tiny_config(root, sst2=1, coco=1).val_dataloader.dataset)
    assert dataset.metainfo["classes"] == ("circle", "square", "triangle")


def test_mismatches_are_refused(root, eight, tmp_path):
    cfg = tiny_config(root, vqa=1)
    cfg.model.tasks.vqa.head.num_answers = 9
    with pytest.raises(UserError, match="set model.tasks.vqa.head.num_answers=4"):
        train(cfg, tmp_path)
    for change in ({"task_vectors": False}, {"decoder.layers": 1}, {"shared_decoder": False}):
        cfg = tiny_config(root, sst2=1)
        cfg.merge_from_dict({f"model.{key}": value for key, value in change.items()})
        with pytest.raises(UserError, match="The checkpoint and the model differ"):
            scores(cfg, eight, tmp_path)
    (tmp_path / "answers.txt").write_text("red\ngreen\npink")
    cfg = tiny_config(root, vqa=1)
    cfg.test_dataloader.dataset.tasks.vqa.answers = str(tmp_path / "answers.txt")
    with pytest.raises(UserError, match="checkpoint's vqa has classes <unk>, red, green, blue"):
        scores(cfg, eight, tmp_path)


def test_a_users_tasks_in_a_few_lines_through_mim(root, tmp_path):
    (tmp_path / "reviews.csv").write_text("review,mood\ngood film,happy\nbad film,sad\n")
    photos = [{"photo": f"{n:012}.jpg", "claim": "a circle", "label": n == 7} for n in (7, 8)]
    (tmp_path / "claims.jsonl").write_text("\n".join(map(json.dumps, photos)))
    (tmp_path / "mine.py").write_text(f"""
_base_ = "mmunified::unit/unit-lite_coco.py"
from mmunified.unit import detection_task, table_task, use_tasks
reviews, claims = {str(tmp_path / "reviews.csv")!r}, {str(tmp_path / "claims.jsonl")!r}
photos = {str(root / "coco/val2017")!r}
use_tasks(
    _base_,
    steps=6,
    shapes=detection_task({str(root / "coco")!r}),
    mood=table_task(reviews, reviews, text="review", label="mood"),
    truth=table_task(claims, claims, text="claim", image="photo", images=photos),
)
model = dict(backbone=dict(init_cfg=None), text_encoder=dict(name={str(root / "bert")!r}))
train_cfg = dict(val_interval=6)
""")
    log = mim("train", "mmdet", tmp_path / "mine.py", "--work-dir", tmp_path / "run")
    assert all(name in log for name in ("shapes/bbox_mAP", "mood/accuracy", "truth/accuracy"))
    tasks = StoredModel.read(tmp_path / "run/best.pth").build().tasks
    assert (tasks["mood"].classes, tasks["truth"].classes) == (("happy", "sad"), ("False", "True"))
