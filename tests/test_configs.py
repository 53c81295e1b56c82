"""Every detection config builds, takes a training step and predicts.

tests/unit and tests/cpc do the same for their folders, which need other data.
"""

import pytest
import torch
import yaml
from mmdet.registry import DATASETS, MODELS
from mmengine.dataset import pseudo_collate
from mmengine.model import revert_sync_batchnorm
from mmengine.optim import build_optim_wrapper
from mmengine.registry import init_default_scope
from mmengine.runner import set_random_seed

from mmunified.host.configs import config_root
from mmunified.host.safe_config import config_text, parse_config
from mmunified.workflows.own_data import use_data
from mmunified.workflows.settings import components, drop_pretrained, set_size, unfreeze
from models import config

FOLDERS = sorted(path for path in config_root().iterdir() if path.is_dir() and path.name[0] != "_")
NAMES = [
    f"{folder.name}/{path.stem}"
    for folder in FOLDERS
    for path in sorted(folder.glob("*.py"))
    if folder.name not in ("unit", "cpc")
]


def marks(name):
    return [] if "tiny" in name or "lite" in name else pytest.mark.slow


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks(name)) for name in NAMES])
def test_config_trains_and_predicts(name, shapes, monkeypatch):
    init_default_scope("mmdet")
    monkeypatch.setenv("MMUNIFIED_DATA", str(shapes))
    cfg = config(name)
    use_data(cfg)
    set_size(cfg, 128)
    drop_pretrained(cfg)
    unfreeze(cfg)
    for part in components(cfg.model):
        part.update({"score_thr": 0} if "score_thr" in part else {})
        part.update({"max_per_img": 20} if "nms_pre" in part else {})
    cfg = parse_config(config_text(cfg))  # as a checkpoint holds it
    cfg.optim_wrapper.optimizer.lr /= 100  # as in a warm-up: random weights would diverge
    set_random_seed(0)
    model = revert_sync_batchnorm(MODELS.build(cfg.model))
    train, test = (DATASETS.build(c.dataset) for c in (cfg.train_dataloader, cfg.test_dataloader))
    watched = list(model.parameters())[-8:]
    before = [parameter.clone() for parameter in watched]
    wrapper = build_optim_wrapper(model, cfg.optim_wrapper)
    batch = pseudo_collate([train[index] for index in range(3)])
    assert model.train_step(batch, wrapper)["loss"].isfinite()
    assert not all(map(torch.equal, watched, before))
    with torch.no_grad():
        boxes = model.eval().test_step(pseudo_collate([test[0]]))[0].pred_instances.bboxes
    assert len(boxes) and boxes.min() >= 0 and boxes.max() <= 96.001


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_family_has_a_readme_and_a_metafile_of_real_configs(folder):
    listed = yaml.safe_load((folder / "metafile.yml").read_bytes())
    paths = [one["README"] for one in listed["Collections"]]
    paths += [one["Config"] for one in listed["Models"]]
    assert all((config_root().parent / path).is_file() for path in paths)
