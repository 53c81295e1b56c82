import math

import numpy as np
import pytest
import torch

from mmunified.errors import UserError
from mmunified.yolor import EmbeddingHead, EmbeddingMetric, ImageLabelHead, ImageLabelMetric
from mmunified.yolor.task_heads import content_similarity
from models import build, sample

LABELS = [[0, 0, 1], [0, 1], [2], [], [0, 2, 2]]
COUNTS = torch.tensor([[2.0, 1, 0], [1, 1, 0], [0, 0, 1], [0, 0, 0], [1, 0, 2]])


def batch():
    torch.manual_seed(0)
    samples = [sample(8, 8, [[0, 0, 4, 4]] * len(labels), labels) for labels in LABELS]
    return [torch.randn(5, 4, 6, 6), torch.randn(5, 8, 3, 3)], samples


def jaccard(a, b):
    union = np.maximum(a, b).sum()
    return np.minimum(a, b).sum() / union if union else 1.0


def test_content_similarity_is_the_weighted_jaccard_index():
    wanted = [[jaccard(a, b) for b in COUNTS.numpy()] for a in COUNTS.numpy()]
    np.testing.assert_allclose(content_similarity(COUNTS, COUNTS), wanted, atol=1e-6)


def test_label_loss():
    features, samples = batch()
    head = ImageLabelHead([4, 8], 3, align=dict(operator="add", std=1), loss_weight=2)
    maps = [p.conv(p.align(x)).flatten(2) for p, x in zip(head.predictors, features, strict=True)]
    chance = torch.cat(maps, 2).max(2).values.sigmoid()
    wanted = -2 * torch.where(COUNTS > 0, chance, 1 - chance).log().mean()
    torch.testing.assert_close(head.loss(head(features), samples)["loss_labels"], wanted)


def test_embedding_loss():
    features, samples = batch()
    head = EmbeddingHead([4, 8], 3, width=6, temperature=0.5)
    vectors, total = head(features).detach().numpy(), 0
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, rtol=1e-6)
    for i in range(5):
        others = [j for j in range(5) if j != i]
        p = np.exp([jaccard(COUNTS[i].numpy(), COUNTS[j].numpy()) / 0.5 for j in others])
        q = np.exp([vectors[i] @ vectors[j] / 0.5 for j in others])
        total += (p / p.sum() * np.log(p / p.sum() / (q / q.sum()))).sum() / 5
    assert head.loss(head(features), samples)["loss_embedding"].item() == pytest.approx(
        total, rel=1e-4
    )


def test_a_lone_image_has_nothing_to_rank():
    features, samples = batch()
    head = EmbeddingHead([4, 8], 3)
    lone = head(features)[:1], samples[:1]
    with pytest.raises(UserError, match="3 or more"):
        head.loss(*lone)
    head.loss(head(features), samples)
    loss = head.loss(*lone)["loss_embedding"]  # as an epoch's last batch
    assert loss == 0 and loss.requires_grad


def test_label_map_with_ties_and_an_absent_class():
    scores = torch.tensor([[0.9, 0.5, 0.1], [0.8, 0.5, 0.1], [0.7, 0.5, 0.1], [0.6, 0.1, 0.1]])
    counts = torch.tensor([[3, 1, 0], [0, 0, 0], [1, 0, 0], [0, 0, 0]])
    wanted = ((1 + 2 / 3) / 2 + 1 / 3) / 2
    assert ImageLabelMetric().score(scores, counts)["mAP"] == pytest.approx(wanted)


def test_ndcg():
    rng = np.random.default_rng(0)
    counts = rng.integers(0, 3, (300, 4)).astype(np.float32)
    vectors = torch.nn.functional.normalize(
        torch.tensor(counts + rng.normal(size=(300, 4))).float()
    )
    ratios = []
    for i in range(300):
        ranked = [j for j in (-vectors @ vectors[i]).argsort().tolist() if j != i]
        gains = [jaccard(counts[i], counts[j]) for j in ranked]
        found, ideal = (
            sum(gain / math.log2(rank + 2) for rank, gain in enumerate(order[:10]))
            for order in (gains, sorted(gains, reverse=True))
        )
        ratios += [found / ideal] if ideal else []
    score = EmbeddingMetric().score(vectors, torch.tensor(counts))["nDCG@10"]
    assert score == pytest.approx(np.mean(ratios), abs=1e-4)


@pytest.mark.parametrize("task", ["labels", "embedding"])
def test_a_task_trains_the_shared_network_and_only_its_own_knowledge(task):
    model = build(f"yolor/yolor-tiny-{task}_coco", bbox_head__num_classes=3)
    model.loss(torch.rand(5, 3, 64, 64), batch()[1])[f"loss_{task}"].backward()
    moved = {name for name, p in model.named_parameters() if p.grad is not None and p.grad.any()}
    assert "backbone.stem.0.conv.weight" in moved
    assert any(name.startswith(f"task_heads.{task}") and ".align." in name for name in moved)
    assert not any(name.startswith("bbox_head") for name in moved)


def test_validation_ranks_across_image_sizes():
    model = build("yolor/yolor-tiny-embedding_coco", bbox_head__num_classes=3).eval()
    heights = [64, 40, 64, 50, 40]
    samples = [
        sample(h, 64, [[0, 0, 9, 9]] * len(ls), ls) for h, ls in zip(heights, LABELS, strict=True)
    ]
    images = [torch.randint(256, (3, height, 64), dtype=torch.uint8) for height in heights]
    *found, losses = model.val_step(dict(inputs=images, data_samples=samples))
    wanted = model.task_heads.embedding.loss(torch.stack([s.pred_embedding for s in found]), found)
    assert wanted["loss_embedding"] > 0.1
    torch.testing.assert_close(losses.loss["loss_embedding"], [wanted["loss_embedding"]] * 5)
