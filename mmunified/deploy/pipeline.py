"""A stored config's test pipeline, for images and texts that are in memory."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice, repeat
from typing import Any

import numpy as np
from mmdet.structures import DetDataSample
from mmdet.utils import get_test_pipeline_cfg
from mmengine.config import Config
from mmengine.dataset import Compose
from mmengine.registry import DefaultScope

from mmunified.data.proposal_files import PROPOSAL_STEPS, checked_proposals
from mmunified.errors import UserError


class Pipeline:
    """Gives one sample's ``inputs`` and ``data_samples``. Steps that read files are left out."""

    def __init__(self, cfg: Config) -> None:
        steps = get_test_pipeline_cfg(cfg)
        self.takes_proposals = any(step["type"] in PROPOSAL_STEPS for step in steps)
        steps = [
            s for s in steps if not s["type"].startswith("Load") or s["type"] in PROPOSAL_STEPS
        ]
        with DefaultScope.overwrite_default_scope("mmdet"):
            self.steps = Compose(steps)

    def __call__(self, image: np.ndarray, proposals: Iterator | None = None) -> dict:
        """Takes the next of any ``proposals``."""
        shapes = dict.fromkeys(("img_shape", "ori_shape"), image.shape[:2])
        given = {} if proposals is None else {"proposals": _checked(next(proposals, None))}
        return self.steps({"img": image, **shapes, **given})

    @cached_property
    def side(self) -> int:
        """The side that a large square image is given."""
        return max(self(np.zeros((2048, 2048, 3), np.uint8))["inputs"].shape[-2:])

    def with_texts(
        self, images: Iterable[np.ndarray] | None, texts: Sequence[tuple[str, ...]]
    ) -> Iterator[dict]:
        """Pairs them up. Samples of a lone image share its tensor, so it is encoded once."""
        prepared = (
            iter([{"data_samples": DetDataSample()}]) if images is None else map(self, images)
        )
        first = list(islice(prepared, 2))
        prepared = repeat(first[0], len(texts)) if len(first) == 1 else chain(first, prepared)
        remaining = repeat(texts[0]) if len(texts) == 1 else iter(texts)
        unequal = UserError(f"There are {len(texts)} texts: give one image, or one for each")
        for one in prepared:
            if (text := next(remaining, None)) is None:
                raise unequal
            sample = one["data_samples"].clone()
            sample.set_metainfo({"text": text})
            yield {**one, "data_samples": sample}
        if len(texts) > 1 and next(remaining, None):
            raise unequal


def _checked(given: Any) -> Any:
    parts = given if isinstance(given, dict) else {"bboxes": given}
    try:
        return checked_proposals(*map(parts.get, ("bboxes", "scores", "masks")))
    except ValueError as error:
        raise UserError(f"Each image needs its own proposals: {error}") from error
