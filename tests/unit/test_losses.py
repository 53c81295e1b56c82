import math

import pytest
import torch
import torch.nn.functional as F
from mmdet.models import DETRHead

from mmunified.unit import UniTAnswerHead, UniTDetectionHead
from mmunified.unit.transformer import Cells
from models import random_boxes, sample
from unit_parts import question


def scenes(seed, counts):
    generator = torch.Generator().manual_seed(seed)
    shapes = [(800, 1000), (1000, 600), (64, 64)]
    return [
        sample(
            *shape, random_boxes(generator, n, *shape), torch.randint(4, (n,), generator=generator)
        )
        for shape, n in zip(shapes, counts, strict=False)
    ]


@pytest.mark.parametrize("seed, counts", [(0, (3, 0, 7)), (1, (1, 10)), (2, (0, 0))])
@pytest.mark.parametrize(
    "dtype", [pytest.param(torch.bfloat16, marks=pytest.mark.legacy), torch.float16]
)
def test_losses_are_those_of_mmdets_detr(seed, counts, dtype):
    torch.manual_seed(seed)
    loss = dict(type="CrossEntropyLoss", bg_cls_weight=0.1, class_weight=1.0)
    ours, theirs = UniTDetectionHead(4, embed_dims=8), DETRHead(4, embed_dims=8, loss_cls=loss)
    theirs.load_state_dict(ours.state_dict())
    states, samples = torch.randn(3, len(counts), 10, 8), scenes(seed, counts)
    with torch.autocast("cpu", dtype):
        found = ours.loss(states, samples)
    torch.testing.assert_close(found, theirs.loss(states, samples), rtol=1e-5, atol=1e-6)
    sum(found.values()).backward()  # With no boxes too: DDP waits for every gradient.
    assert all(parameter.grad is not None for parameter in ours.parameters())


def test_box_losses_are_divided_by_all_boxes_even_the_unmatched():
    head, states = UniTDetectionHead(1, embed_dims=8), torch.randn(1, 1, 1, 8)
    one, four = (head.loss(states, [sample(9, 9, [[0, 0, 4, 4]] * n, [0] * n)]) for n in (1, 4))
    assert four["loss_bbox"].item() == pytest.approx(one["loss_bbox"].item() / 4)


def test_attribute_loss_follows_the_matched_boxes():
    torch.manual_seed(0)
    head, states = UniTDetectionHead(4, 5, embed_dims=8), 3 * torch.randn(1, 1, 6, 8)
    for parameter in head.attribute_head.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    centres, sizes = head(states)[1][0, 0, [4, 0, 2]].detach().chunk(2, dim=1)
    truth = sample(
        100, 100, 100 * torch.cat([centres - sizes / 2, centres + sizes / 2], 1), [3, 1, 1]
    )
    truth.gt_instances.attributes = torch.tensor([[0, 4, -1], [-1, -1, -1], [2, -1, -1]])
    head.assigner.match_costs.pop(0)  # By the boxes alone, each goes to the query that made it.

    def entropy(query, label, attribute):
        logits = head.attribute_head(states[0, 0, query], torch.tensor(label))
        return F.cross_entropy(logits, torch.tensor(attribute))

    expected = 0.5 * ((entropy(4, 3, 0) + entropy(4, 3, 4)) / 2 + entropy(2, 1, 2)) / 2
    torch.testing.assert_close(head.loss(states, [truth])["loss_attribute"], expected)
    assert head.loss(states, [sample(9, 9)])["loss_attribute"] == 0


def test_a_diverged_model_gives_a_loss_that_the_guard_can_see():
    states = torch.full((1, 1, 3, 8), math.nan)
    assert UniTDetectionHead(4, embed_dims=8).loss(states, scenes(0, [2]))["loss_cls"].isnan()


def test_a_cell_starts_with_a_box_around_itself_in_original_pixels():
    head = UniTDetectionHead(1, embed_dims=8)
    torch.nn.init.zeros_(head.fc_reg.weight), torch.nn.init.zeros_(head.fc_reg.bias)
    image = sample(80, 160)
    image.set_metainfo({"scale_factor": (0.5, 0.25)})
    cells = Cells(torch.tensor([[4.5, 2.5]]), torch.tensor([[[10.0, 5.0]]]))
    (found,) = head.predict(torch.randn(1, 1, 1, 8), [image], cells=cells)
    torch.testing.assert_close(found.bboxes, torch.tensor([[96.0, 64, 192, 256]]))


def test_vqa_loss_is_summed_over_answers_and_averaged_over_questions():
    head, states = UniTAnswerHead(3, 8, soft=True).eval(), torch.randn(1, 2, 4, 8)
    samples, targets = [question("vqa"), question("vqa")], torch.tensor([[0, 0.3, 1], [0, 0, 0.9]])
    for one, scores in zip(samples, targets, strict=True):
        one.gt_scores = scores
    p = head(states[0]).sigmoid()
    expected = -(targets * p.log() + (1 - targets) * (1 - p).log()).sum() / 2
    torch.testing.assert_close(head.loss(states, samples)["loss_answer"], expected)
    head.output.bias.data[0] = 100
    assert head.decode(states[0])["labels"].min() > 0  # never <unk>
