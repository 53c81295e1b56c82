"""`compress` and `proposals` on untrained models of unusual kinds."""

import json

import pytest
import torch
from mmdet.registry import MODELS
from mmengine.hub import get_config
from mmengine.registry import init_default_scope

import mmunified
from commands import result
from mmunified.deploy.stored import StoredModel
from mmunified.workflows.compress import truncate
from mmunified.workflows.settings import components, drop_pretrained, set_size
from mmunified.workflows.storing import write_checkpoint
from models import config
from regions import LITE

CLASSES = ("circle", "square", "triangle")


def saved(cfg, folder):
    init_default_scope("mmdet")
    drop_pretrained(cfg)
    set_size(cfg, 64)
    for settings in components(cfg.model):
        if "num_classes" in settings:
            settings["num_classes"] = 3
    torch.manual_seed(0)
    state, meta = MODELS.build(cfg.model).state_dict(), dict(dataset_meta=dict(classes=CLASSES))
    return write_checkpoint(folder / "model.pth", cfg, state, meta)["checkpoint"]


def narrow(name):
    cfg = get_config(name)
    cfg.model.backbone.update(depth=18, base_channels=8, stem_channels=8)
    cfg.model.neck.in_channels = [8, 16, 32, 64]
    sizes = {256: 16, 64: 4, 1024: 32, 2048: 32, 100: 10, 1000: 30}
    for settings in components(cfg.model):
        settings.update({k: sizes.get(v, v) for k, v in settings.items() if type(v) is int})
    return cfg


def lite(**overrides):
    return config(LITE, model__backbone__model_name="resnet10t", **overrides)


@pytest.mark.parametrize("kind", ["no RPN", "no biases", "one head for all stages"])
def test_compress(kind, shapes, tmp_path):
    if kind == "no RPN":
        cfg = config("unified/yolor-multipath-tiny_coco")
    elif kind == "no biases":
        cfg = narrow("mmdet::sparse_rcnn/sparse-rcnn_r50_fpn_1x_coco.py")
        result(
            "proposals",
            saved(cfg, tmp_path),
            "--data",
            shapes,
            "--split",
            "val",
            "--out",
            tmp_path / "p.pkl",
        )
    else:
        cfg = narrow("mmdet::cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py")
        cfg.model.roi_head.bbox_head = cfg.model.roi_head.bbox_head[0]
    out = tmp_path / "small.pth"
    report = result("compress", saved(cfg, tmp_path), "--out", out, "--ranks", 4, 2)
    count = sum(parameter.numel() for parameter in StoredModel.read(out).build().parameters())
    assert count == report["after"]["parameters"] < report["before"]["parameters"]


def test_a_first_layer_that_widens_takes_the_first_rank(tmp_path):
    cfg = lite(
        model__roi_head__bbox_roi_extractor__out_channels=1,
        model__roi_head__bbox_head__fc_out_channels=64,
    )
    ranks = truncate(StoredModel.read(saved(cfg, tmp_path)), (8, 4))[1]
    assert {(name[-3:], rank) for name, rank in ranks.items()} == {("fc6", 8), ("fc7", 4)}


def test_a_detector_is_given_more_proposals_than_its_own_limit(shapes, tmp_path):
    cfg = lite(model__test_cfg__rcnn__regress=False)
    cfg.test_dataloader.dataset.pipeline[2].max_proposals = 1
    truth = json.loads((shapes / "val/annotations.json").read_text())["annotations"]
    useless = [dict(image_id=image, bbox=[0, 0, 2, 2], score=1) for image in range(1, 17)]
    (tmp_path / "val.json").write_text(json.dumps(useless + truth))
    command = ["proposals", tmp_path / "{split}.json", "--data", shapes, "--split", "val"]
    (row,) = result(*command, "--detector", saved(cfg, tmp_path))["scores"]
    assert row["recall50"] == 1 and row["detector_AP"] > 0.05


def test_masks_are_made_only_for_the_scores_asked_for(shapes, tmp_path):
    cfg = config("multipath/multipath-lite-mask_coco", model__backbone__model_name="resnet10t")
    predictor, image, counts = mmunified.load(saved(cfg, tmp_path)), shapes / "val/0001.jpg", []
    predictor.model.roi_head.mask_head.register_forward_hook(
        lambda *call: counts.append(len(call[2]))
    )
    every = predictor(image, score=0)["detections"]
    best = predictor(image, score=(every[2]["score"] + every[3]["score"]) / 2)["detections"]
    assert counts == [len(every), 3] and [x["box"] for x in best] == [x["box"] for x in every[:3]]
    assert predictor(image, score=1) == {"detections": []}
