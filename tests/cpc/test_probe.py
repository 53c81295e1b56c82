import json
import random
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from scipy.special import log_softmax

from commands import mmunified, refusal, result
from mmunified.cpc.datasets import ResizedImages
from mmunified.cpc.few_labels import FewLabelRecipe, balanced_subset, train_classifier
from mmunified.cpc.pretrainer import FROM_LOADED_KEY
from mmunified.cpc.probes import fit_logistic, knn_probe, linear_probe
from mmunified.data.images import find_images
from mmunified.deploy.stored import StoredModel
from mmunified.workflows import probe_detection
from mmunified.workflows.zoo import load_config
from models import build


def clusters(count, seed):
    torch.manual_seed(seed)
    labels = torch.arange(count) % 3
    return torch.randn(count, 5) + 2 * F.one_hot(labels, 5), labels


def test_knn_equals_a_loop():
    (bank, labels), (queries, _) = clusters(90, 0), clusters(300, 1)
    wanted = []
    for query in queries:
        cosines, votes = F.cosine_similarity(bank, query[None]), Counter()
        for index in cosines.argsort(descending=True)[:7]:
            votes[int(labels[index])] += float((cosines[index] / 0.1).exp())
        wanted.append(votes.most_common(1)[0][0])
    assert knn_probe(bank, labels, queries, k=7).tolist() == wanted


def test_logistic_regression_finds_scipys_optimum():
    features, labels = clusters(90, 0)
    features = F.pad(features, (0, 1), value=1.0)

    def objective(flat):
        weights = flat.reshape(6, 3)
        likelihoods = log_softmax(features.numpy() @ weights, axis=1)[range(90), labels]
        return 0.05 * (weights[:-1] ** 2).sum() - likelihoods.mean()

    wanted = minimize(objective, np.zeros(18)).x.reshape(6, 3)
    found = fit_logistic(features, labels, 0.1, torch.zeros(6, 3))
    np.testing.assert_allclose(found, wanted, atol=2e-3)


def test_the_linear_probe_ignores_the_features_scale():
    (bank, labels), (queries, truth) = clusters(300, 0), clusters(600, 1)
    scale = torch.tensor([1e-3, 1, 1e3, 0, 1])
    right = linear_probe(5 + bank * scale, labels, 5 + queries * scale) == truth
    best = queries[:, :3].argmax(1) == truth
    assert right.float().mean() > best.float().mean() - 0.02


@pytest.mark.parametrize("seed", range(10))
def test_subsets_are_seeded_balanced_and_nested(seed):
    draw = random.Random(seed)
    labels = [[label] for label in range(5) for _ in range(draw.randint(30, 80))]
    small, large = (balanced_subset(labels, share, seed) for share in (0.1, 0.3))
    counts = Counter(labels[index][0] for index in small).values()
    assert len(small) == round(0.1 * len(labels)) and max(counts) - min(counts) <= 1
    assert set(small) < set(large) and small == balanced_subset(labels, 0.1, seed)
    assert small != balanced_subset(labels, 0.1, seed + 1)
    assert len(balanced_subset(labels, 1e-6, seed)) == 5

    boxes = [[0] * draw.randint(0, 3) for _ in range(99)] + [[0, 1]]
    assert 99 in balanced_subset(boxes, 0.03, seed)  # the rare class
    assert balanced_subset(boxes, 1, seed) == list(range(100))


@pytest.mark.parametrize(
    "frozen_share, pretrained, moves", [(1, True, 0), (0.5, True, 1), (1, False, 1)]
)
def test_the_encoder_is_frozen_and_then_fine_tuned(frozen_share, pretrained, moves, stripes):
    encoder = build("cpc/cpc-lite_cifar10", backbone__norm="batch").eval()
    images = ResizedImages(find_images(stripes / "test"), 16)
    recipe = FewLabelRecipe(steps=4, batch_size=4, frozen_share=frozen_share)
    labels = torch.arange(30) // 10
    classifier = train_classifier(encoder, images, labels, [0, 10, 20], recipe, pretrained, 0)
    before, after = encoder.backbone.state_dict(), classifier.encoder.backbone.state_dict()
    assert {int(not torch.equal(before[key], after[key])) for key in before} == {moves}
    assert images._cache.keys() == {0, 10, 20}


def test_probes_and_the_curve_on_class_folders(pretrained, stripes, tmp_path):
    command = ["probe", pretrained["checkpoint"], "--data", stripes, "--out", tmp_path]
    status, text, _ = mmunified(*command)
    assert status == 0 and "linear probe" in text and not list(tmp_path.iterdir())
    more = ["--shares", 0.25, 0.01, "--repeats", 2, "--steps", 12, "--batch-size", 8]
    found = result(*command, *more)
    assert (found["split"], found["images"], found["pretrained_on"]) == ("test", 30, 0)
    assert (
        found["probes"]["linear"]["pretrained"] > 0.9 and found["probes"]["knn"]["pretrained"] > 0.8
    )
    assert [point["labelled"] for point in found["curve"]] == [3, 30]
    scores = found["curve"][1]["pretrained"]["accuracy"]
    assert len(scores) == 2 and min(scores) > 0.6
    assert json.loads(Path(found["results"]).read_text())["curve"] == found["curve"]
    assert Path(found["figure"]).stat().st_size and "earlier probe" in refusal(*command, *more)


def test_the_curve_on_detection_data(pretrained, shapes, tmp_path, monkeypatch):
    runs, train = [], probe_detection.train
    monkeypatch.setattr(probe_detection, "train", lambda *a, **k: runs.append(k) or train(*a, **k))
    command = ["probe", pretrained["checkpoint"], "--data", shapes, "--out", tmp_path]
    command += ["--shares", 0.04, "--repeats", 1, "--steps", 2]
    assert "backbone is not this model's" in refusal(*command)
    small = [f"{part}_dataloader.dataset.pipeline.1.scale=(64,64)" for part in ("val", "test")]
    found = result(*command, "--model", "faster-rcnn-cpc-lite", "--cfg-options", *small)
    (point,) = found["curve"]
    assert point["labelled"] == 4 and point["baseline"].keys() == {"AP", "AP50", "AP75"}
    assert [bool(run.pop("weights")) for run in runs[1:]] == [True, False]
    assert runs[2]["cfg_options"].pop("load_from") is None and runs[1] == runs[2]


@pytest.mark.parametrize("from_loaded", [False, True])
def test_the_baseline_starts_as_the_pretraining_did(from_loaded, pretrained, shapes):
    stored = StoredModel.read(pretrained["checkpoint"])
    stored.meta.update({FROM_LOADED_KEY: True} if from_loaded else {})
    trial = probe_detection.DetectionTrial(stored, shapes, "val", "retinanet-implicit", 1, 2, None)
    cfg = load_config("retinanet-implicit")
    cfg.merge_from_dict(trial.options)
    backbone = cfg.model.backbone
    assert bool(backbone.init_cfg) == backbone.norm_eval == from_loaded
    assert backbone.frozen_stages == (1 if from_loaded else -1)


def test_mistakes_are_named(pretrained, stripes, tmp_path):
    command = ["probe", pretrained["checkpoint"], "--out", tmp_path / "out", "--data"]
    assert "folder for each class" in refusal(*command, stripes / "train/level")
    assert "at most 1" in refusal(*command, stripes, "--shares", 10)
    assert "no boxes" in refusal(*command, stripes, "--model", "yolor-tiny")
    assert "'blocks'" in refusal(*command, stripes, "--cfg-options", "model.probe_cfg.block=1")
    other = shutil.copytree(stripes, tmp_path / "other")
    (other / "test/level").rename(other / "test/flat")
    assert "no training images: flat" in refusal(*command, other)
    detector = Path(__file__).parents[1] / "stored/format-1.pth"
    assert "not an encoder" in refusal("probe", detector, "--data", stripes)
