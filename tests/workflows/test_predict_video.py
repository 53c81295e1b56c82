import json
import struct
import tracemalloc

import cv2
import numpy as np
import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData

import mmunified
from commands import mmunified as command
from commands import result
from mmunified.workflows import predict as workflow
from mmunified.workflows.prediction import video


def write_video(path, frames, codec="MJPG"):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), 10, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(frame)
    writer.release()
    return path


def read_video(path):
    capture = cv2.VideoCapture(str(path))
    frames = []
    while (frame := capture.read()[1]) is not None:
        frames.append(frame)
    return frames, capture.get(cv2.CAP_PROP_FPS)


def entries(out):
    return json.loads((out / "predictions.json").read_text())


@pytest.fixture(scope="module")
def frames(shapes):
    return [cv2.imread(str(path)) for path in sorted(shapes.glob("test/*.jpg"))[:11]]


@pytest.mark.legacy
def test_each_frame_is_predicted_and_drawn(trained, frames, shapes, tmp_path):
    (tmp_path / "in").mkdir()
    clip = write_video(tmp_path / "in" / "été: 100%d.AVI", frames)
    write_video(tmp_path / "in" / "short.mp4", frames[:3], "mp4v")
    cv2.imwrite(str(tmp_path / "in" / "still.png"), frames[0])
    out = tmp_path / "out"
    run = result("predict", trained["checkpoint"], clip.parent, "--out", out, "--format", "yolo")
    assert (run["images"], run["videos"], run["frames"]) == (1, 2, 14)

    found = [entry for entry in entries(out) if entry["file"] == str(clip)]
    assert [(e["frame"], e["time"]) for e in found] == [(n, n / 10) for n in range(11)]
    decoded, (drawn, rate) = read_video(clip)[0], read_video(out / f"{clip.name}.mp4")
    assert (len(drawn), rate, len(read_video(out / "short.mp4")[0])) == (11, 10, 3)
    assert len(list((out / "yolo/labels").rglob("*.txt"))) == 15
    predictor = mmunified.load(trained["checkpoint"])
    for entry, before, after in zip(found, decoded, drawn, strict=True):
        wanted = [one["box"] for one in predictor(before)["detections"]]
        np.testing.assert_allclose([one["box"] for one in entry["detections"]], wanted, atol=0.02)
        assert ((cv2.absdiff(before, after).max(2) > 60).sum() > 100) == bool(wanted)


def test_damaged_videos_are_reported_and_their_frames_kept(trained, frames, tmp_path):
    whole = write_video(tmp_path / "whole.avi", frames * 3).read_bytes()
    (tmp_path / "cut.avi").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "text.mov").write_text("not a video")
    (tmp_path / "\udcff.avi").write_bytes(whole)
    out = tmp_path / "out"
    status, text, _ = command("predict", trained["checkpoint"], tmp_path, "--out", out, "--json")
    cut, *others, unnamed = (one["error"] for one in json.loads(text)["failed"])
    assert status == 1 and "cut.avi breaks off" in cut and "not UTF-8" in unnamed
    assert len(others) == 2 and all("not a video" in error for error in others)
    files = [entry["file"] for entry in entries(out)]
    assert files.count(str(tmp_path / "whole.avi")) == 33
    assert 5 < files.count(str(tmp_path / "cut.avi")) == len(read_video(out / "cut.avi.mp4")[0])


def test_a_phones_video_is_turned_upright(frames, tmp_path):
    path = write_video(tmp_path / "a.mp4", [frames[0][:48]] * 2, "mp4v")
    stored, content = read_video(path)[0][0], bytearray(path.read_bytes())
    matrix = content.index(b"tkhd") + 44
    content[matrix : matrix + 20] = struct.pack(">5i", 0, 65536, 0, -65536, 0)
    path.write_bytes(content)
    (frame, _), _ = video.VideoReader(path)
    assert (frame == np.rot90(stored, -1)).all()


def test_a_frame_over_the_limit_is_refused(frames, tmp_path, monkeypatch):
    monkeypatch.setattr(video, "MAX_FRAME_SIDE", 90)
    with pytest.raises(ValueError, match="over the limit"):
        video.VideoReader(write_video(tmp_path / "a.avi", frames[:1]))


@pytest.fixture
def each_batch(trained, monkeypatch):
    """Functions to call at each batch. A fixed detection stands in for the network."""
    predictor, calls = mmunified.load(trained["checkpoint"]), []
    found = InstanceData(bboxes=torch.ones(1, 4), scores=torch.ones(1), labels=torch.tensor([0]))
    sample = DetDataSample(pred_instances=found)

    def run(model, batch):
        for call in calls:
            call()
        return [sample] * len(batch)

    monkeypatch.setattr(workflow, "load", lambda *_, **__: predictor)
    monkeypatch.setattr("mmunified.deploy.predictor.run", run)
    return calls


@pytest.mark.parametrize("length", [1000, pytest.param(10_000, marks=pytest.mark.slow)])
def test_memory_is_flat(each_batch, length, frames, tmp_path):
    clip, used = write_video(tmp_path / "a.avi", [frames[0][:32, :32]] * length), []
    each_batch.append(lambda: used.append(tracemalloc.get_traced_memory()[0]))
    tracemalloc.start()
    try:
        result("predict", "any.pth", clip, "--out", tmp_path / "out", "--format", "coco")
    finally:
        tracemalloc.stop()
    assert len(entries(tmp_path / "out")) == length
    early, late = (min(used[start : start + 25]) for start in (25, len(used) - 25))
    assert late - early < 100 * length  # A kept entry takes about 1,000 bytes.


def test_an_interrupted_run_leaves_valid_files(each_batch, frames, tmp_path):
    out, seen = tmp_path / "out", []

    def look_and_stop():
        seen.append(len(entries(out)) if out.exists() else 0)  # what a kill would leave
        if len(seen) == 3:
            raise KeyboardInterrupt

    each_batch.append(look_and_stop)
    clip = write_video(tmp_path / "a.avi", frames * 3)
    assert command("predict", "any.pth", clip, "--out", out, "--format", "coco")[0] == 130
    assert seen == [0, 8, 16] and len(entries(out)) == len(read_video(out / "a.avi.mp4")[0]) == 16
    assert len(json.loads((out / "coco/images.json").read_text())["images"]) == 16
