import torch

from mmunified.deploy.fold import fold
from models import build, sample
from regions import picture

TRUTH = [[10, 10, 60, 50]], [2]


def two_stages():
    return build("unified/yolor-multipath-tiny_coco", bbox_head__num_classes=3, proposals=20)


def test_the_second_stage_trains_the_shared_backbone():
    model = two_stages()
    losses = model.loss(picture().repeat(2, 1, 1, 1), [sample(96, 128, *TRUTH), sample(96, 128)])
    stem = next(model.backbone.parameters())
    assert torch.autograd.grad(losses["roi_loss_cls"], stem, retain_graph=True)[0].any()
    model.parse_losses(losses)[0].backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert {"fc_cls", "fc_reg"} == set(model.roi_head.bbox_head.implicit)


@torch.no_grad()
def test_a_neutral_second_stage_keeps_the_best_first_stage_box():
    model, first = two_stages().eval(), build("yolor/yolor-tiny_coco", bbox_head__num_classes=3)
    first.load_state_dict(model.state_dict(), strict=False)
    first.bbox_head.test_cfg["score_thr"] = 0
    head = model.roi_head.bbox_head
    for parameter in (*head.fc_cls.parameters(), *head.fc_reg.parameters()):
        parameter.zero_()
    wanted = first.eval().predict(picture(), [sample(96, 128)])[0].pred_instances
    found = fold(model).predict(picture(), [sample(96, 128)])[0].pred_instances
    torch.testing.assert_close(found.scores[0], (wanted.scores[0] / 4).sqrt())  # 1/4: uniform
    assert (found.bboxes[0] - wanted.bboxes).abs().amax(1).min() < 1e-3


@torch.no_grad()
def test_implicit_unit_is_unit_until_a_task_has_learned_something():
    neutral = dict(align__std=0, refine__std=0)
    model, plain = build("unified/unit-lite-implicit_coco", **neutral), build("unit/unit-lite_coco")
    missing, unexpected = model.load_state_dict(plain.state_dict(), strict=False)
    assert len(missing) == 2 and not unexpected
    states = [one.eval().states("detection", picture(), None)[0] for one in (plain, model)]
    assert torch.equal(*states)
    align, refine = (next(one.parameters()) for one in model.tasks.detection.implicit.values())
    refine.mul_(2)
    torch.testing.assert_close(model.states("detection", picture(), None)[0], 2 * states[0])
    align.normal_()
    assert not torch.allclose(model.states("detection", picture(), None)[0], 2 * states[0])
