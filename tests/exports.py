"""Checkpoints to export, and the comparison of what two models find."""

import numpy as np
import torch
from mmdet.registry import MODELS
from mmengine.registry import init_default_scope

from mmunified.host.safe_config import config_text
from mmunified.workflows.settings import components, drop_pretrained, set_size
from models import config
from unit_parts import ANSWERS, VOCABULARY

CLASSES = ("circle", "square", "triangle")


def saved(path, cfg, prepare=None):
    """A seeded checkpoint whose scores vary, as its BatchNorm has seen images."""
    init_default_scope("mmdet")
    torch.manual_seed(0)
    model = MODELS.build(cfg.model)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("fc_cls.weight"):
                parameter.normal_(std=0.3)
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1
        coarse = torch.nn.functional.interpolate(torch.rand(4, 3, 12, 12), (96, 96))
        model.train().extract_feat(coarse)
    if prepare:
        prepare(model)
    classes = () if cfg.model.type == "CPC" else CLASSES
    meta = {"cfg": config_text(cfg), "dataset_meta": {"classes": classes}}
    torch.save({"meta": meta, "state_dict": model.state_dict()}, path)
    return path


def small(path, name, **overrides):
    """Of a shipped config, for 96 pixels and three classes. Overrides are relative to `model`."""
    cfg = config(name, **{f"model__{key}": value for key, value in overrides.items()})
    drop_pretrained(cfg)
    set_size(cfg, 96)
    for part in components(cfg.model):
        part.update({"num_classes": len(CLASSES)} if "num_classes" in part else {})
    return saved(path, cfg)


def several_tasks(path, kind="UniT"):
    """A tiny UniT: two detection tasks, one with attributes, and three that read text."""
    from mmunified.unit.text_encoder import vocabulary_tensor

    cfg = config("unit/unit-lite_coco")
    drop_pretrained(cfg)
    set_size(cfg, 96)
    stack = dict(width=16, layers=1, heads=2, hidden=32)
    bert = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=1, intermediate_size=32)
    bert.update(vocab_size=len(VOCABULARY), lower_case=True)
    cfg.model.update(type=kind, image_encoder=stack, decoder=stack, test_dtype="float32")
    cfg.model.update(text_encoder=dict(architecture=bert, pretrained=False))
    cfg.model.backbone.update(stem_channels=8, base_channels=8)
    boxes = cfg.model.tasks.detection

    def answers(names, soft=False, **settings):
        head = dict(type="UniTAnswerHead", num_answers=len(names), soft=soft)
        return dict(head=head, classes=names, queries=2, **settings)

    cfg.model.tasks = dict(
        cells={**boxes, "classes": CLASSES, "head": {**boxes.head, "num_classes": 3}},
        things=dict(
            queries=9,
            classes=CLASSES[::-1],
            attributes=("red", "large", "round", "dark"),
            head={**boxes.head, "num_classes": 3, "num_attributes": 4},
        ),
        vqa=answers(ANSWERS, soft=True, texts=1, every_token=True),
        mood=answers(("bad", "good"), image=False, texts=1, max_tokens=6),
        same=answers(("no", "yes"), image=False, texts=2),
    )

    @torch.no_grad()
    def prepare(model):
        model.text_encoder.vocabulary.copy_(vocabulary_tensor(VOCABULARY, len(VOCABULARY)))
        for parameter in model.tasks["things"].head.attribute_head.parameters():
            parameter.normal_(std=0.1)

    return saved(path, cfg, prepare)


def table(result):
    """(D, 5): each detection's score and corners."""
    return np.reshape([[one["score"], *one["box"]] for one in result["detections"]], (-1, 5))


def assert_same_detections(found, wanted, share=1.0):
    """For images that need no resizing. Ties may swap places, so each looks for its twin."""
    assert len(wanted["detections"]) and len(found["detections"]) == len(wanted["detections"])
    alike = np.isclose(table(wanted)[:, None], table(found), 1e-3, [1e-5] + [0.02] * 4).all(2)
    labels = [np.array([one["label"] for one in x["detections"]]) for x in (wanted, found)]
    assert (alike & (labels[0][:, None] == labels[1])).any(1).mean() >= share
