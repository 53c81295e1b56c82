"""Weights for other classes give the same outputs for every class that both know."""

from types import SimpleNamespace

import pytest
import torch
from mmdet.registry import MODELS
from mmengine.registry import init_default_scope
from torch import nn

from mmunified.engine import FineTuneHook
from mmunified.errors import UserError
from mmunified.yolor import ImageLabelHead, YOLORHead

OLD = ("cat", "dog", "bird")
FEATURES = [torch.randn(1, 8, 4, 4, generator=torch.Generator().manual_seed(n)) for n in range(5)]


def loaded(make_head, classes, training=True):
    """A head for OLD with random weights, and one for `classes` that was loaded from it."""
    init_default_scope("mmdet")
    torch.manual_seed(0)
    old, new = (nn.ModuleDict({"bbox_head": make_head(len(names))}) for names in (OLD, classes))
    for parameter in old.parameters():
        nn.init.normal_(parameter, std=0.3)
    loader = SimpleNamespace(dataset=SimpleNamespace(metainfo={"classes": classes}))
    runner = SimpleNamespace(
        model=new,
        logger=SimpleNamespace(warning=print),
        train_dataloader=loader,
        test_dataloader=loader,
        _train_loop=object() if training else None,
        _resume=False,
    )
    checkpoint = {"meta": {"dataset_meta": {"classes": OLD}}, "state_dict": old.state_dict()}
    FineTuneHook().after_load_checkpoint(runner, checkpoint)
    new.load_state_dict(checkpoint["state_dict"])
    return old.bbox_head, new.bbox_head


@pytest.mark.parametrize(
    "refine",
    [
        None,
        {},
        dict(per_anchor=False),
        dict(outputs="size"),
        dict(modelling="network", depth=2, size=6),
        dict(modelling="sparse", size=16),
    ],
)
def test_yolor(refine, capsys):
    old, new = loaded(
        lambda k: YOLORHead(k, [8] * 3, align={}, refine=refine), ("Bird", "fish", "ant", "cat")
    )
    before, after = (head(FEATURES[:3])[0][1].unflatten(1, (3, -1)) for head in (old, new))
    torch.testing.assert_close(
        after[:, :, [0, 1, 2, 3, 4, 5, 8]], before[:, :, [0, 1, 2, 3, 4, 7, 5]]
    )
    assert (
        "new classes (fish, ant) in: bbox_head.predictors.0.conv.weight" in capsys.readouterr().out
    )


def test_image_labels():
    old, new = loaded(lambda k: ImageLabelHead([8], k, refine={}), ("dog", "cat"), training=False)
    torch.testing.assert_close(new(FEATURES[:1]), old(FEATURES[:1])[:, [1, 0]])


def wrapped(kind, **settings):
    head = dict(type="ImplicitHead", wraps=dict(type=kind), in_channels=8, **settings)
    return lambda k: MODELS.build(dict(head, num_classes=k))


def test_a_stock_dense_head():
    old, new = loaded(wrapped("RetinaHead", feat_channels=8), ("bird", "cat"))
    (old_scores, old_boxes), (scores, boxes) = old(FEATURES), new(FEATURES)
    torch.testing.assert_close(boxes, old_boxes)
    torch.testing.assert_close(
        scores[2].unflatten(1, (9, 2)), old_scores[2].unflatten(1, (9, 3))[:, :, [2, 0]]
    )


def test_a_stock_box_head():
    old, new = loaded(
        wrapped("Shared2FCBBoxHead", fc_out_channels=8, roi_feat_size=4), ("bird", "cat")
    )
    (old_scores, old_boxes), (scores, boxes) = old(FEATURES[0]), new(FEATURES[0])
    torch.testing.assert_close(scores, old_scores[:, [2, 0, 3]])
    torch.testing.assert_close(boxes.view(2, 4), old_boxes.view(3, 4)[[2, 0]])


def test_an_unknown_head_says_that_its_classes_did_not_move(capsys):
    loaded(lambda k: nn.Linear(2, k), OLD[::-1])
    assert "keep their positions" in capsys.readouterr().out
    with pytest.raises(UserError, match="metainfo.classes"):
        loaded(lambda k: nn.Linear(2, k), OLD[::-1], training=False)


def test_testing_a_class_that_was_never_trained_is_refused():
    with pytest.raises(UserError, match="the data cat, fish"):
        loaded(lambda k: YOLORHead(k, [8] * 3), ("cat", "fish"), training=False)
