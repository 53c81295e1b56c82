"""Imported weights give the outputs of a plain UniT, and of transformers' DETR."""

import shutil
import tarfile

import pytest
import torch
from mmdet.apis import inference_detector, init_detector
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from PIL import Image

from commands import result
from mmunified.deploy.stored import StoredModel
from mmunified.errors import UserError
from mmunified.unit.official.renaming import COCO_ROWS
from mmunified.workflows.convert import convert
from unit_parts import ANSWERS, question
from unit_reference import TASKS, Reference

TEXTS = [("what colour is the circle ?", "red films"), ("good", "a bad shape is there")]
DETR = "facebook/detr-resnet-50"


@pytest.fixture(scope="module")
def lists(root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lists")
    for file in ("bert/vocab.txt", "vqa/answers_vqa.txt", *root.glob("visual_genome/1600*/*")):
        shutil.copy(root / file, folder)
    return folder


def check_detection(model, reference, task, name, image):
    logits, boxes, states = reference(task, image, None)
    rows = COCO_ROWS if task == "coco" else [1, 2, 3, 4]
    scores, labels = logits[:, rows].softmax(1)[:, :-1].max(1)
    order = scores.argsort(descending=True)
    found = model.predict(image[None], [question(name, shape=(48, 64))])[0].pred_instances
    corners = bbox_cxcywh_to_xyxy(boxes).clamp(0, 1) * torch.tensor([64, 48, 64, 48])
    torch.testing.assert_close(found.scores, scores[order], rtol=1e-4, atol=0)
    torch.testing.assert_close(found.bboxes, corners[order], rtol=0, atol=1e-3)
    assert found.labels.equal(labels[order])
    if task == "vg":
        head = reference.det_losses[TASKS["vg"][1]].attribute_head
        hidden = head.attr_linear1(torch.cat([states, head.cls_embed(labels + 1)], dim=1))
        expected = head.attr_linear2(hidden).relu()[order, 1:].softmax(1)
        torch.testing.assert_close(found.attribute_scores, expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    "shared, vectors", [pytest.param(True, True, marks=pytest.mark.legacy), (False, False)]
)
@torch.no_grad()
def test_every_task_of_the_authors_layout(root, lists, tmp_path, shared, vectors):
    from transformers import BertTokenizer

    reference = Reference(root / "bert", list(TASKS), shared, vectors)
    torch.save({"model": reference.state_dict()}, tmp_path / "model.ckpt")
    with tarfile.open(tmp_path / "unit.tar.gz", "w:gz", compresslevel=0) as archive:
        archive.add(tmp_path / "model.ckpt", "unit/model.ckpt")
    made = convert(tmp_path / "unit.tar.gz", tmp_path / "out.pth", names=lists)
    model = StoredModel.read(made["checkpoint"]).build()
    assert sorted(made["tasks"]) == sorted(TASKS) and made["model"] == made["config"]
    assert model.tasks["vqa"].classes == tuple(ANSWERS)
    assert model.tasks["vg"].attributes == ("red", "gray", "large", "black and white")
    assert model.tasks["mnli"].classes == ("entailment", "neutral", "contradiction")

    tokenise, images = BertTokenizer.from_pretrained(root / "bert"), torch.randn(2, 3, 48, 64)
    for name, task in model.tasks.items():
        if task.detects:
            check_detection(model, reference, name, name, images[0])
            continue
        texts = [pair[: task.texts] for pair in TEXTS]  # of two lengths, so one is padded
        logits = model(images, [question(name, *one, shape=(48, 64)) for one in texts])[0]
        for ours, image, one in zip(logits, images, texts, strict=True):
            expected = reference(name, image, tokenise(*one, return_tensors="pt"))
            torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4)


@torch.no_grad()
def test_the_coco_model_under_its_older_names_has_no_bert(root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reference = Reference(root / "bert", ["coco"], shared=False, vectors=True)
    state = {
        "module." + key.replace("unit_base_model", "detr_model"): value
        for key, value in reference.state_dict().items()
    }
    torch.save(state, "coco.pth")
    made = convert("coco.pth", "out.pth")
    model = init_detector(made["config"], made["checkpoint"], device="cpu")
    assert not hasattr(model, "text_encoder") and model.dataset_meta["classes"][0] == "person"
    check_detection(model, reference, "coco", "detection", torch.randn(3, 48, 64))

    del state["module.bbox_embeds.detection_coco.layers.2.bias"]
    torch.save(state, "coco.pth")
    with pytest.raises(UserError, match=r"(?s)published layout.*fc_reg\.bias"):
        convert("coco.pth", "other.pth")


def test_what_is_not_a_model_is_refused(root, tmp_path):
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.add(root / "bert/vocab.txt", "config.yaml")
    for source, message in [
        (tmp_path / "a.tar.gz", "holds no checkpoint"),
        (root / "bert", "is not a DETR"),
        (root / "glue", "Cannot read .*config.json"),
        ("weights/missing.pt", "Cannot read"),
    ]:
        with pytest.raises(UserError, match=message):
            convert(source, tmp_path / "out.pth")


@pytest.fixture(scope="module")
def detr(tmp_path_factory):
    return result("convert", DETR, tmp_path_factory.mktemp("detr") / "detr.pth")


@pytest.mark.slow
@torch.no_grad()
def test_detr_finds_what_transformers_finds(detr, shared):
    from transformers import AutoImageProcessor, DetrForObjectDetection

    path = sorted((shared / "data/coco-mini/val2017").iterdir())[0]
    processor, image = AutoImageProcessor.from_pretrained(DETR), Image.open(path)
    outputs = DetrForObjectDetection.from_pretrained(DETR)(**processor(image, return_tensors="pt"))
    (theirs,) = processor.post_process_object_detection(outputs, 0.8, [image.size[::-1]])
    options = {"model.test_dtype": "float32"}
    model = init_detector(detr["config"], detr["checkpoint"], device="cpu", cfg_options=options)
    ours, order = inference_detector(model, str(path)).pred_instances, (-theirs["scores"]).argsort()
    ours = ours[ours.scores > 0.8]
    assert len(ours) == len(order) > 0 and detr["model"] == "unit-detr"
    assert [COCO_ROWS[label] for label in ours.labels] == theirs["labels"][order].tolist()
    torch.testing.assert_close(ours.bboxes, theirs["boxes"][order], rtol=0, atol=1.5)


@pytest.mark.slow
def test_detr_scores_as_in_transformers(detr, shared):
    metrics = result("test", detr["checkpoint"], "--data", shared / "data/coco-mini")["metrics"]
    assert metrics["coco/bbox_mAP"] == pytest.approx(0.441, abs=0.003)
