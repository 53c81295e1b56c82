"""DETR's resizing."""

import numpy as np
from mmdet.datasets.transforms import Resize
from mmdet.registry import TRANSFORMS
from PIL import Image


@TRANSFORMS.register_module()
class UniTResize(Resize):
    """Resizes the short side to the smaller of ``scale``, unless the long would pass the larger.

    Unlike mmdet's, it rounds the long side down, and antialiases with Pillow's bilinear filter.
    """

    def _resize_img(self, results: dict) -> None:
        height, width = results["img"].shape[:2]
        (short, long), (wanted, limit) = sorted((height, width)), sorted(results["scale"])
        if wanted * long / short > limit:
            wanted = max(1, round(limit * short / long))
        # The limit matters only for a sliver, whose short side was rounded up by much.
        other = min(wanted * long // short, limit + limit // 100)
        size = (wanted, other) if width < height else (other, wanted)
        resized = Image.fromarray(results["img"]).resize(size, Image.Resampling.BILINEAR)
        results["img"], results["img_shape"] = np.array(resized), size[::-1]
        results.update(scale_factor=(size[0] / width, size[1] / height), keep_ratio=True)
