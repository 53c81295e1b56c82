import json
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from mmdet.apis import inference_detector, init_detector
from mmengine.config import Config

from mmunified.deploy import load
from mmunified.deploy.stored import StoredModel
from mmunified.errors import UserError
from mmunified.workflows.convert import convert
from official_files import (
    Darknet,
    golden_image,
    golden_state,
    paper_model,
    save_official,
    table_shapes,
)


def official(folder, **settings):
    """The arguments of ``convert`` for a small main-branch model."""
    network = Darknet(**settings)
    (folder / "a.cfg").write_text(network.text)
    (folder / "a.names").write_text("cat\ndog\n")
    source = save_official(folder / "a.pt", golden_state(network.shapes))
    return source, folder / "out/b.pth", folder / "a.cfg", folder / "a.names"


@pytest.mark.legacy
def test_the_result_predicts_alike_here_and_in_mmdet_with_no_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = convert(*official(tmp_path, masks=((2, 1, 0), (3, 4, 5), (6, 7, 8))))
    assert json.loads(json.dumps(result)) == result
    assert (result["model"], result["form"], result["classes"]) == ("yolor-tiny", "main", 2)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["b.pth", "b.py"]

    model = init_detector(result["config"], result["checkpoint"], device="cpu")
    assert model.dataset_meta["classes"] == ("cat", "dog")
    assert model.bbox_head.anchors[0].tolist() == [[30, 31], [20, 21], [10, 11]]
    assert not model.bbox_head.anchors_are_fixed
    image = np.random.default_rng(0).integers(0, 256, (40, 160, 3), np.uint8)
    ours = [one["box"] for one in load(result["checkpoint"], "cpu")(image, 0)["detections"]]
    theirs = inference_detector(model, image).pred_instances.bboxes.cpu()
    assert ours
    torch.testing.assert_close(torch.tensor(ours), theirs, rtol=0, atol=1e-3)  # Ours is folded.


def test_a_baseline_with_two_anchors_needs_its_own_config(tmp_path):
    result = convert(*official(tmp_path, masks=((0, 1), (2, 3), (4, 5)), implicit=False))
    assert result["model"] == result["config"]
    head = StoredModel.read(result["checkpoint"]).build().bbox_head
    assert head.anchors.flatten()[::2].tolist() == [10, 20, 30, 40, 50, 60]
    assert head.predictors[0].align is None
    assert Config.fromfile(result["config"]).model.bbox_head.anchors == result["anchors"]


@pytest.mark.parametrize("existing", ["b.pth", "b.py"])
def test_nothing_is_overwritten(tmp_path, existing):
    (tmp_path / existing).write_text("mine")
    with pytest.raises(UserError, match=f"{existing} exists"):
        convert(tmp_path / "b.pth", tmp_path / "b.pth")
    assert (tmp_path / existing).read_text() == "mine"


def test_the_output_is_a_pth_file(tmp_path):
    with pytest.raises(UserError, match="must end in .pth"):
        convert(tmp_path / "a.pt", tmp_path / "b.py")


def test_a_failed_write_leaves_nothing(tmp_path, monkeypatch):
    arguments = official(tmp_path)
    monkeypatch.setattr(torch, "save", Mock(side_effect=OSError(28, "No space left on device")))
    with pytest.raises(UserError, match="Cannot write .*b.pth: No space"):
        convert(*arguments)
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, array",
    [
        ("yolor-csp", "yolor_csp.wide_raw_p5"),
        ("yolor-p6", "yolor_p6.wide_raw_p6"),
        ("yolor-e6", "paper_e6.wide_raw_p6"),
    ],
)
def test_full_size_files_give_the_reference_outputs(shared, tmp_path, name, array):
    if name == "yolor-e6":
        model = paper_model((80, 160, 320, 640, 960, 1280), (3, 7, 7, 3, 3))
    else:
        table = shared / f"specs/yolor-checkpoints/{name.replace('-', '_')}.tsv"
        model = golden_state(table_shapes(table))
    result = convert(save_official(tmp_path / "a.pt", model), tmp_path / "b.pth")
    assert result["model"] == name
    with torch.no_grad():
        maps = StoredModel.read(result["checkpoint"]).build()(golden_image(448), mode="tensor")[0]
    expected = np.load(shared / "specs/yolor-golden.npz")[array]
    np.testing.assert_allclose(maps[-1], expected, rtol=0, atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant, widths, depths",
    [
        ("p6-paper", (64, 128, 256, 384, 512, 640), (3, 7, 7, 3, 3)),
        ("w6-paper", (64, 128, 256, 512, 768, 1024), (3, 7, 7, 3, 3)),
        ("d6", (80, 160, 320, 640, 960, 1280), (3, 15, 15, 7, 7)),
    ],
)
def test_the_other_paper_branch_models(tmp_path, variant, widths, depths):
    model = paper_model(widths, depths, pooled_down=variant == "d6").half()
    result = convert(save_official(tmp_path / "a.pt", model), tmp_path / "b.pth")
    assert result["variant"] == variant
    assert result["model"] == ("yolor-d6" if variant == "d6" else result["config"])
    head = StoredModel.read(result["checkpoint"]).build().bbox_head
    assert head.predictors[3].conv.weight.equal(model.model[41].m[3].weight.float())
