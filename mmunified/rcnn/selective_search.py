"""Selective search (Uijlings et al., 2013), by OpenCV's contributed modules."""

import cv2
import numpy as np

from mmunified.data.proposal_files import Proposals, checked_proposals
from mmunified.data.transforms import resize_long_side
from mmunified.errors import UserError

_LONG_SIDE = 500  # VOC's images, which the method's settings suit
_SMALLEST_SIDE = 8


def selective_search(image: np.ndarray) -> Proposals:
    """The proposals of the "fast" mode for a BGR image, in its order, with scores that keep it."""
    if not hasattr(cv2, "ximgproc"):
        raise UserError(
            "Selective search needs OpenCV's contributed modules: run `pip install "
            f"--force-reinstall --no-deps 'opencv-contrib-python=={cv2.__version__}.*'`"
        )
    resized, factors = resize_long_side(image, _LONG_SIDE)
    search = cv2.ximgproc.segmentation.createSelectiveSearchSegmentation()
    search.setBaseImage(resized)
    search.switchToSelectiveSearchFast()
    boxes = np.array(search.process(), np.float32).reshape(-1, 4)
    boxes = boxes[boxes[:, 2:].min(1) >= _SMALLEST_SIDE]
    boxes[:, 2:] += boxes[:, :2]
    return checked_proposals(boxes / (factors * 2), 1 / np.arange(1, len(boxes) + 1))
