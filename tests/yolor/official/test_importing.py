from dataclasses import replace

import pytest
import torch

from mmunified.errors import UserError
from mmunified.yolor.official.importing import import_official
from mmunified.yolor.variants import ANCHORS, VARIANTS
from official_files import Darknet, golden_state, paper_model, save_official

WIDTHS, DEPTHS = (4, 8, 12, 16, 20, 24), (1, 2, 1, 1, 1)


@pytest.fixture(scope="module")
def state():
    return golden_state(Darknet().shapes)


@pytest.fixture
def source(tmp_path):
    return tmp_path / "a.pt"


@pytest.fixture
def paper(monkeypatch):
    """A narrow E6, with two classes and its own anchors."""
    monkeypatch.setitem(VARIANTS, "narrow", replace(VARIANTS["e6"], widths=WIDTHS, depths=DEPTHS))
    model = paper_model(WIDTHS, DEPTHS, classes=2, anchors=range(1, 25))
    model.names = ["cat", "dog"]
    return model


def test_every_tensor_is_used_once_or_ignored(source, state):
    imported = import_official(save_official(source, state | {"total_ops": torch.zeros(1)}))
    assert imported.used + sum(imported.ignored.values()) == len(state) + 1
    assert imported.ignored["profiler counters"] == 1
    anchors = imported.state_dict.pop("bbox_head.anchors")
    assert anchors.equal(torch.tensor(ANCHORS[3]).float())
    ours, theirs = (
        sorted(tensor.flatten()[:4].tolist() for tensor in one.values())
        for one in (imported.state_dict, state)
    )
    assert ours == theirs


def test_a_bare_half_precision_state_of_a_wrapped_model(source, state):
    expected = import_official(save_official(source, state)).state_dict
    torch.save({f"module.{key}": tensor.half() for key, tensor in state.items()}, source)
    torch.testing.assert_close(import_official(source).state_dict, expected, rtol=1e-3, atol=1e-6)


@pytest.mark.legacy
@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.filterwarnings("ignore:Couldn't retrieve source code")
def test_a_pickled_model_gives_its_weights_anchors_and_names(source, paper, zipped):
    save_official(source, paper.half(), _use_new_zipfile_serialization=zipped)
    imported = import_official(source)
    assert imported.architecture.variant == "narrow"
    assert (imported.classes, imported.assumptions) == (("cat", "dog"), [])
    assert imported.used + sum(imported.ignored.values()) == len(paper.state_dict())
    assert imported.state_dict["bbox_head.anchors"].flatten().tolist() == list(range(1, 25))
    assert imported.state_dict["neck.spp.bypass.weight"].equal(paper.model[12].cv2.weight.float())


def test_a_pickled_model_with_other_settings_is_refused(source, paper):
    paper.model[2].cv1.bn.eps = 1e-5
    with pytest.raises(UserError, match="model.2.cv1.bn has eps=1e-05"):
        import_official(save_official(source, paper))
    paper.model[1].act = torch.nn.Hardswish()
    with pytest.raises(UserError, match="model.1.act is Hardswish"):
        import_official(save_official(source, paper))


def test_a_pickled_model_takes_no_cfg(source, paper):
    with pytest.raises(UserError, match="leave out --cfg"):
        import_official(save_official(source, paper), source.with_suffix(".cfg"))


@pytest.mark.parametrize("count, last", [(80, "toothbrush"), (1, "class_0")])
def test_classes_without_names(source, count, last):
    imported = import_official(save_official(source, golden_state(Darknet(classes=count).shapes)))
    assert (len(imported.classes), imported.classes[-1]) == (count, last)
    assert "--names" in imported.assumptions[-1]


def test_a_names_file(source, state):
    names = source.with_suffix(".names")
    save_official(source, state)
    names.write_bytes("\ufeffred cell \r\ncafé\r\n\r\n".encode())
    assert import_official(source, names=names).classes == ("red cell", "café")
    for text, cause in [
        ("a\nb\nc", "3 classes, and the weights have 2"),
        ("a\na", "2 classes 'a'"),
    ]:
        names.write_text(text)
        with pytest.raises(UserError, match=f"a.names names {cause}"):
            import_official(source, names=names)


def test_other_anchor_counts_need_the_cfg(source):
    network = Darknet(masks=((0, 1), (2, 3), (4, 5)))
    with pytest.raises(UserError, match="14 outputs per cell.*--cfg"):
        import_official(save_official(source, golden_state(network.shapes)))


@pytest.mark.parametrize(
    "content, cause",
    [
        ({"model": {"fc.weight": torch.ones(1)}}, "unknown architecture.*fc.weight"),
        ({"model": torch.nn.Linear(1, 1)}, "unknown architecture.*weight, bias"),
        ({"model": None}, "its model is a NoneType"),
        ({"epoch": 3}, "'epoch' is not a tensor"),
        ({"meta": {}, "state_dict": {}}, "already an MMEngine checkpoint"),
        ({"w": torch.tensor(torch.nan)}, "w holds NaN"),
        ({"model": print}, "builtins.print, which could run code"),
    ],
)
def test_other_checkpoints_are_named(source, content, cause):
    torch.save(content, source)
    with pytest.raises(UserError, match=cause):
        import_official(source)


def test_failed_downloads_and_darknet_weights_are_named(source, paper):
    whole = save_official(source, paper).read_bytes()
    for path, content, cause in [
        (source, whole[: len(whole) // 2], "truncated"),
        (source, b"<!DOCTYPE html><title>Google Drive</title>", "a web page"),
        (source.with_suffix(".weights"), bytes(100), "a darknet .weights file"),
    ]:
        path.write_bytes(content)
        with pytest.raises(UserError, match=f"{path.name} is {cause}"):
            import_official(path)
