"""Pipeline steps that several methods share. Images are uint8 BGR, (H, W, 3)."""

import cv2
import mmcv
import numpy as np
from mmcv.transforms import BaseTransform, loading
from mmdet.datasets.transforms import Resize
from mmdet.registry import TRANSFORMS

from mmunified.data.images import ANY_DEPTH, read_image, read_reduced, to_eight_bit

GREY = 114  # what padding and empty canvas are filled with


def resize_long_side(image: np.ndarray, size: int) -> tuple[np.ndarray, tuple[float, float]]:
    """The image with a long side of ``size``, and the factors applied to x and y."""
    height, width = image.shape[:2]
    factor = size / max(height, width)
    target = max(1, round(width * factor)), max(1, round(height * factor))
    interpolation = cv2.INTER_AREA if factor < 1 else cv2.INTER_LINEAR
    resized = cv2.resize(image, target, interpolation=interpolation)
    return resized, (target[0] / width, target[1] / height)


def read_shrunk(path: str, size: int) -> tuple[np.ndarray, tuple[float, float]]:
    """``resize_long_side`` of a file, faster for a large JPEG and within a few grey levels."""
    reduced, divisor = read_reduced(path, size)
    image, (across, down) = resize_long_side(reduced, size)
    return image, (across / divisor, down / divisor)


def loading_steps() -> list[dict]:
    """The start of a pipeline that sees files and arrays as `predict` does."""
    return [{"type": "LoadImageFromFile", "color_type": ANY_DEPTH}, {"type": "ToEightBit"}]


@TRANSFORMS.register_module()
class LoadImageFromFile(loading.LoadImageFromFile):
    """mmcv's, but with ``color_type=3`` (colour at any depth) a local file goes to ``read_image``.

    It has mmcv's name because ``DetInferencer`` takes no other. mmdet's registry is asked first.
    """

    def transform(self, results: dict) -> dict | None:
        path = results["img_path"]
        if self.color_type != ANY_DEPTH or self.backend_args or "://" in str(path):
            return super().transform(results)
        image = read_image(path)
        results["img"] = image.astype(np.float32) if self.to_float32 else image
        results["img_shape"] = results["ori_shape"] = image.shape[:2]
        return results


@TRANSFORMS.register_module()
class ToEightBit(BaseTransform):
    """Scales a deeper ``img``, such as an array given to ``inference_detector``, to 8 bits."""

    def transform(self, results: dict) -> dict:
        results["img"] = to_eight_bit(results["img"])
        return results


@TRANSFORMS.register_module()
class ResizeLongSide(BaseTransform):
    """For testing: resizes ``img``, sets ``img_shape`` and ``scale_factor``, and leaves boxes."""

    def __init__(self, size: int) -> None:
        self.size = size

    def transform(self, results: dict) -> dict:
        results["img"], results["scale_factor"] = resize_long_side(results["img"], self.size)
        results["img_shape"] = results["img"].shape[:2]
        return results


@TRANSFORMS.register_module()
class ResizeWithin(Resize):
    """mmdet's ``Resize`` with ``keep_ratio``, which would round a sliver's short side to 0."""

    def __init__(self, scale: tuple[int, int], interpolation: str = "bilinear") -> None:
        super().__init__(scale=scale, keep_ratio=True, interpolation=interpolation)

    def _resize_img(self, results: dict) -> None:
        height, width = results["img"].shape[:2]
        size = [max(1, side) for side in mmcv.rescale_size((width, height), results["scale"])]
        results["img"] = mmcv.imresize(results["img"], size, interpolation=self.interpolation)
        results.update(img_shape=(size[1], size[0]), keep_ratio=True)
        results["scale_factor"] = size[0] / width, size[1] / height


@TRANSFORMS.register_module()
class RandomHSVGain(BaseTransform):
    """Multiplies the hue, saturation and value of ``img`` by 1 ± up to the given amounts."""

    def __init__(self, hue: float = 0.015, saturation: float = 0.7, value: float = 0.4) -> None:
        self.amounts = np.array([hue, saturation, value])

    def transform(self, results: dict) -> dict:
        gains = 1 + np.random.uniform(-1, 1, 3) * self.amounts
        hsv = cv2.cvtColor(results["img"], cv2.COLOR_BGR2HSV)
        hsv = cv2.transform(hsv, np.diag(gains))  # The next step wraps a hue past 180 round.
        results["img"] = cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR)
        return results
