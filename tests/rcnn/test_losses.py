"""The losses, against the papers' formulas written out RoI by RoI."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision
from mmdet.structures.bbox import bbox2roi
from mmengine.logging import MessageHub

from mmunified.rcnn import TargetStatisticsHook
from models import sample
from regions import HEAD, picture, small, with_proposals

TRUTH, LABELS = torch.tensor([[10, 10, 60, 50.0], [70, 30, 120, 90]]), [2, 0]
THRESHOLDS = [0.5, 0.55, 0.6, 0.65, 0.7, 0.75]


def jittered(count=80, seed=0):
    noise = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TRUTH.repeat(count // 2, 1) + 6 * noise


def offsets(proposal, box):
    (x, y, w, h), (bx, by, bw, bh) = (
        ((b[0] + b[2]) / 2, (b[1] + b[3]) / 2, b[2] - b[0], b[3] - b[1])
        for b in (proposal.tolist(), box.tolist())
    )
    return np.array([(bx - x) / w, (by - y) / h, math.log(bw / w), math.log(bh / h)])


def formula(boxes, logits, outputs, classifiers, mean, std):
    """``classifiers`` maps each one that learns to its threshold. ``outputs`` are standardised."""
    loss_cls = loss_box = 0
    for box, own_logits, output in zip(boxes, logits, outputs, strict=True):
        overlap, nearest = torchvision.ops.box_iou(box[None], TRUTH)[0].max(0)
        for index, threshold in classifiers.items():
            label = LABELS[nearest] if overlap >= threshold else 3
            loss_cls -= own_logits.view(-1, 4)[index].log_softmax(0)[label].item()
            if label < 3:
                target = (offsets(box, TRUTH[nearest]) - mean[label]) / std[label]
                error = np.abs(output.view(3, 4)[label].numpy() - target)
                loss_box += np.where(error < 1, error**2 / 2, error - 0.5).sum()
    return np.array([loss_cls, loss_box]) / len(boxes) / len(classifiers)


@pytest.mark.parametrize("kind", ["plain", "integral", "one threshold"])
@torch.no_grad()
def test_the_loss_is_the_papers(kind):
    model = small(
        **{
            f"{HEAD}__type": "FastRCNNBBoxHead" if kind == "plain" else "IntegralBBoxHead",
            f"{HEAD}__loss_bbox__beta": 1.0,
            f"{HEAD}__bbox_coder": dict(type="DeltaXYWHBBoxCoder"),
            "train_cfg__rcnn__one_threshold_per_batch": kind == "one threshold",
        }
    )
    head, samples = model.roi_head.bbox_head, [with_proposals(96, 128, jittered(), TRUTH, LABELS)]
    mean, std = head.statistics.mean.normal_(std=0.05), head.statistics.std.uniform_(0.05, 0.3)
    torch.manual_seed(3)
    (drawn,) = model.roi_head._sample([samples[0].proposals], samples)
    result = model.roi_head.bbox_loss(model.extract_feat(picture()), [drawn])
    classifiers = dict(enumerate(THRESHOLDS[: 1 if kind == "plain" else 6]))
    if kind == "one threshold":
        assert drawn.threshold > 0.5
        classifiers = {THRESHOLDS.index(drawn.threshold): drawn.threshold}
    outputs = (result["bbox_pred"] - mean) / std
    statistics = mean.view(3, 4).numpy(), std.view(3, 4).numpy()
    wanted = formula(drawn.priors, result["cls_score"], outputs, classifiers, *statistics)
    found = [result["loss_bbox"][name].item() for name in ("loss_cls", "loss_bbox")]
    np.testing.assert_allclose(found, wanted, rtol=1e-4)


@torch.no_grad()
def test_classifiers_start_equal_and_their_softmax_outputs_are_averaged():
    model = small()
    features, boxes = model.extract_feat(picture()), jittered(6)
    logits = model.roi_head._bbox_forward(features, bbox2roi([boxes]))["cls_score"]
    wanted = sum(part.softmax(1) for part in logits.chunk(6, dim=1)) / 6
    torch.testing.assert_close(model.roi_head.score(features, boxes)[0], wanted)
    model.init_weights()
    first, *others = model.roi_head.bbox_head.fc_cls.weight.chunk(6)
    assert first.std() == pytest.approx(0.01, rel=0.1) and all(map(first.equal, others))


def learning(model, one):
    model.train().zero_grad()
    loss, _ = model.parse_losses(model.loss(picture(), [one]))
    loss.backward()
    assert loss.isfinite()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("proposals", [None, [], [[0, 0, 5, 5]]])
@pytest.mark.parametrize("truth", [(), (TRUTH, LABELS)])
def test_no_proposals_or_no_objects_still_reach_every_parameter(proposals, truth):
    one = (
        sample(96, 128, *truth) if proposals is None else with_proposals(96, 128, proposals, *truth)
    )
    assert all(gradient is not None for gradient in learning(small(), one).values())


def test_beside_given_proposals_the_rpn_learns_without_touching_the_trunk():
    one, gradients = with_proposals(96, 128, jittered(20), TRUTH, LABELS), []
    weights = small().state_dict()
    for model in (small(), small(rpn_head=None)):
        model.load_state_dict(weights, strict=False)
        gradients.append(learning(model, one))
    assert gradients[0]["rpn_head.rpn_conv.weight"].any()
    for name, gradient in gradients[1].items():
        torch.testing.assert_close(gradients[0][name], gradient)


@pytest.mark.parametrize("term, layer", [("loss_bbox", "fc_reg"), ("loss_cls", "fc_cls")])
def test_each_term_can_be_switched_off(term, layer):
    model = small(**{f"{HEAD}__{term}__loss_weight": 0})
    gradients = learning(model, with_proposals(96, 128, jittered(), TRUTH, LABELS))
    moved = {
        name
        for name in ("fc_reg", "fc_cls")
        if gradients[f"roi_head.bbox_head.{name}.weight"].any()
    }
    assert moved == {"fc_reg", "fc_cls"} - {layer}


@pytest.mark.parametrize("length", [5, 0.25])
def test_the_trunk_waits_for_the_second_phase(length):
    model, hub = small(train_cfg__frozen_trunk_steps=length), MessageHub.get_instance(f"{length}")
    hub.update_info("max_iters", 20)
    for step in (4, 5):
        hub.update_info("iter", step)
        gradients = learning(model, sample(96, 128, TRUTH, LABELS))
        moves = {name.split(".")[0] for name, grad in gradients.items() if grad is not None}
        assert moves == {"neck", "rpn_head", "roi_head"} | ({"backbone"} if step == 5 else set())


class Images(list):
    get_data_info = list.__getitem__


@pytest.mark.parametrize("per_class", [True, False])
def test_targets_are_standardised_over_the_training_set(per_class):
    objects = [
        dict(bbox=box, bbox_label=label, ignore_flag=0)
        for box, label in zip(TRUTH.tolist(), LABELS, strict=True)
    ]
    images = Images(
        dict(instances=objects[:count], proposals=dict(bboxes=jittered(seed=count).numpy()))
        for count in (0, 1, 2)
    )
    targets = {0: [], 2: []}
    for count in (1, 2):
        for box in torch.cat([TRUTH[:count], jittered(seed=count)]):
            overlap, nearest = torchvision.ops.box_iou(box[None], TRUTH[:count])[0].max(0)
            if overlap >= 0.5:
                own = offsets(box, TRUTH[nearest])
                targets[LABELS[nearest]] += [own, own * [-1, 1, 1, 1]]
    together = targets[0] + targets[2]
    model = small()
    runner = SimpleNamespace(model=model, iter=0, train_dataloader=SimpleNamespace(dataset=images))
    TargetStatisticsHook(per_class).before_train(runner)
    head = model.roi_head.bbox_head
    for label in range(3):  # Class 1 has no objects.
        own = targets.get(label, together) if per_class else together
        for found, wanted in zip(head.statistics.buffers(), (np.mean, np.std), strict=True):
            in_pixels = found.view(3, 4)[label].numpy() * head.bbox_coder.stds
            np.testing.assert_allclose(in_pixels, wanted(own, axis=0), atol=1e-5)
