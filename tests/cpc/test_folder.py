import contextlib
import os
import random
import shutil

import numpy as np
import pytest
from PIL import Image

from mmunified.cpc.datasets import ResizedImages
from mmunified.cpc.folder import read_images
from mmunified.data import read_data
from mmunified.data.synthetic import write_shapes
from mmunified.errors import UserError


def write(folder, *names):
    """A different image for each name."""
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(256, size=(8, 8, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / name)
    return folder


def places(folder):
    found = read_images(folder)
    splits = {**found.splits, "train": found.trainable}
    return {
        picture.path.relative_to(folder).as_posix(): (name, picture.class_name)
        for name, pictures in splits.items()
        for picture in pictures
        if name != "val" or not found.held_out
    }


@pytest.mark.parametrize(
    "wanted",
    [
        {"a.JPG": ("train", None), "été 2/b.webp": ("train", "été 2")},
        {"train/a.png": ("train", "train"), "bus/b.png": ("train", "bus")},
        {"train/cat/a.png": ("train", "cat"), "train/dog/x/b.png": ("train", "dog")},
        {"test/a.png": ("train", "test")},
        {"images/train/a.png": ("train", None), "images/val/b.png": ("val", None)},
        {
            "Train/cat/a.png": ("train", "cat"),
            "valid/cat/b.png": ("val", "cat"),
            "test2017/test tube/c.png": ("test", "test tube"),
            "unlabelled/d.png": ("train", None),
        },
    ],
)
def test_folder_names_give_splits_and_classes(wanted, tmp_path):
    assert places(write(tmp_path, *wanted)) == wanted


def test_copies_of_evaluated_images_and_broken_files_are_left_out(tmp_path):
    write(tmp_path, "train/a.png", "test/b.png", "val/c.png", "train/cut.jpg", "train/.hidden.png")
    shutil.copy(tmp_path / "test/b.png", tmp_path / "train/copy.png")
    (tmp_path / "train/cut.jpg").write_bytes((tmp_path / "train/cut.jpg").read_bytes()[:-30])
    (tmp_path / "notes.txt").write_text("from the lab")
    found = read_images(tmp_path)
    assert [picture.path.name for picture in found.split("train")] == ["a.png"]
    assert "cut.jpg" in found.report() and "copy.png" in found.report()
    assert "notes" not in found.report() and not found.has_boxes


def test_a_tenth_is_held_out_whatever_the_files_are_called(tmp_path):
    write(tmp_path / "a", *(f"{number}.png" for number in range(50)))
    write(tmp_path / "b", *(f"x/{99 - number}.png" for number in range(50)))
    first, second = read_images(tmp_path / "a"), read_images(tmp_path / "b")
    held = [{one.fingerprint for one in found.split("val")} for found in (first, second)]
    assert held[0] == held[1] and len(held[0]) == 5
    assert len(first.split("train")) == 45 and len(first.trainable) == 50


def test_a_new_image_is_noticed(tmp_path):
    os.utime(write(tmp_path, "a.png") / "a.png", (0, 0))
    assert len(read_images(tmp_path).trainable) == 1
    assert len(read_images(write(tmp_path, "a.png", "b.png")).trainable) == 2


def test_masks_and_a_runs_pictures_are_no_training_images(tmp_path):
    write_shapes(tmp_path, {"train": 3, "val": 1}, size=64)
    write(tmp_path, "masks/0001.png", "run/samples.jpg", "more/samples.jpg")
    (tmp_path / "run/config.py").touch()
    folders = [one.path.parent.name for one in read_images(tmp_path).split("train")]
    assert sorted(folders) == ["more", "train", "train", "train"]


def test_unlabelled_test_images_beside_labelled_ones_are_not_trained_on(tmp_path):
    write_shapes(tmp_path, {"train": 4, "val": 2}, size=32)
    found = read_images(write(tmp_path, "test/a.png", "masks/0001.png"))
    assert [len(found.split(name)) for name in ("train", "val", "test")] == [4, 2, 1]
    assert "taken for their masks (1)" in found.report()


def test_detection_data_keeps_its_splits(shared):
    found, labelled = read_images(shared / "data/bccd"), read_data(shared / "data/bccd")
    assert found.has_boxes and len(found.split("train")) == 205
    for name, samples in labelled.splits.items():
        assert {one.path for one in found.split(name)} == {one.path for one in samples}


@pytest.mark.parametrize(
    "name, message", [("absent", "does not exist"), ("", "no images"), ("a.zip", "unpacked")]
)
def test_mistakes_are_named(name, message, tmp_path):
    (tmp_path / "a.zip").write_text("")
    with pytest.raises(UserError, match=message):
        read_images(tmp_path / name)


def test_resizing_and_its_cache(tmp_path):
    Image.new("RGB", (200, 50), (255, 0, 0)).save(tmp_path / "a.png")
    paths = [tmp_path / "a.png"]
    cached, uncached = ResizedImages(paths, 20), ResizedImages(paths, 20, cache_megabytes=0)
    assert cached[0].shape == (3, 20, 20) and uncached[0][:, 0, 0].tolist() == [0, 0, 255]
    assert ResizedImages(paths, 100, min_side=10)[0].shape == (3, 25, 100)
    assert ResizedImages(paths, 100, min_side=33)[0].shape == (3, 33, 132)
    paths[0].unlink()
    assert cached[0].max() == 255
    with pytest.raises(UserError, match="a.png"):
        uncached[0]


def test_any_tree_keeps_training_apart_from_evaluation(tmp_path):
    rng, read = random.Random(0), 0
    folders = ["train", "Val", "test", "trainval", "images", "cat", "é x", ".hidden", "labels"]
    files = ["a.png", "b.PNG", "c.jpg", "a.txt", "a.xml", "labels.json", "data.yaml", "train.txt"]
    pictures = [write(tmp_path, *map("{}.png".format, range(9))) / f"{n}.png" for n in range(9)]
    contents = [path.read_bytes() for path in pictures]
    texts = [b"", b"{", b"0 0.5 0.5 0.5 0.5", b"a.png", b"<annotation/>", b"names: [a]"]
    for root in (tmp_path / f"tree {number}" for number in range(150)):
        for _ in range(rng.randint(1, 12)):
            path = root.joinpath(*rng.choices(folders, k=rng.randrange(3)), rng.choice(files))
            path.parent.mkdir(parents=True, exist_ok=True)
            is_image = path.name in files[:3] and rng.random() < 0.9
            path.write_bytes(rng.choice(contents if is_image else texts))
        with contextlib.suppress(UserError):
            found = read_images(root)
            train, val, test = (
                {one.path.read_bytes() for one in found.splits.get(name, ())}
                for name in ("train", "val", "test")
            )
            assert train and val and train | val | test <= set(contents) and not train & test
            assert not train & val or "uses the training images" in found.report()
            read += 1
    assert 50 < read < 150
