"""Video files, read and written a frame at a time. Frames are (H, W, 3) uint8 BGR."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from mmunified.errors import UserError
from mmunified.workflows.writing import writing_to

VIDEO_SUFFIXES = (
    *(".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4"),
    *(".mpeg", ".mpg", ".mts", ".ogv", ".webm", ".wmv"),
)
MAX_FRAME_SIDE = 8190  # MPEG-4's limit
_USUAL_RATE = 25.0


class VideoReader:
    """A video's frames, turned upright as a player shows them, each with its time in seconds."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._capture = cv2.VideoCapture(_for_ffmpeg(path), cv2.CAP_FFMPEG)
        if not self._capture.isOpened():
            raise self._damaged()
        self._capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        sides = map(self._capture.get, (cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT))
        if max(sides) > MAX_FRAME_SIDE:
            raise UserError(f"{path} is over the limit of {MAX_FRAME_SIDE:,} pixels. Reduce it.")
        rate = self._capture.get(cv2.CAP_PROP_FPS)
        self.rate = rate if 0 < rate < math.inf else _USUAL_RATE
        self.length = max(0, int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)))  # an estimate

    def __iter__(self) -> Iterator[tuple[np.ndarray, float]]:
        frames, seconds = 0, 0.0
        try:
            while (frame := self._capture.read()[1]) is not None:
                frames, seconds = frames + 1, self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
                yield frame, seconds
        finally:
            self._capture.release()
        if not frames:
            raise self._damaged()
        # At a variable rate, only the time tells.
        if max(frames, seconds * self.rate + 1) < 0.9 * self.length - 1:
            raise UserError(
                f"{self.path} breaks off after {frames:,} of {self.length:,} frames, whose "
                "results are kept. Copy or encode it again."
            )

    def _damaged(self) -> UserError:
        return UserError(f"{self.path} is damaged or not a video. Encode it again as H.264 MP4.")


class VideoWriter:
    """An MPEG-4 file, the one fast format that every OpenCV wheel writes."""

    def __init__(self, path: Path, rate: float, height: int, width: int) -> None:
        with writing_to(path):
            path.write_bytes(b"")  # OpenCV would not say why it cannot.
        self._size = width + width % 2, height + height % 2  # The codec would cut an odd side.
        codec = cv2.VideoWriter.fourcc(*"mp4v")
        self._writer = cv2.VideoWriter(_for_ffmpeg(path), cv2.CAP_FFMPEG, codec, rate, self._size)
        if not self._writer.isOpened():
            raise UserError(f"OpenCV cannot encode {path}. Add --no-pictures")

    def write(self, frame: np.ndarray) -> None:
        self._writer.write(cv2.resize(frame, self._size, interpolation=cv2.INTER_NEAREST))

    def close(self) -> None:
        self._writer.release()


def _for_ffmpeg(path: Path) -> str:
    """Absolute, so that a colon in a name does not make it an address."""
    try:
        return os.path.abspath(path).encode().decode()
    except UnicodeError as error:  # OpenCV would crash.
        raise UserError(f"The path {ascii(str(path))} is not UTF-8. Rename it.") from error
