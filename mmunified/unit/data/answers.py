"""What the data sets of texts and of questions share."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from mmdet.structures import DetDataSample
from mmengine.dataset import BaseDataset


class AnswerDataset(BaseDataset):
    """Rows of ``text``, ``row_id``, perhaps ``img_path``, and the ``truth`` if it is known.

    The pipeline is one for images alone, which must end in ``PackDetInputs``. At test, the rows of
    one image follow each other, and it is loaded once.
    """

    metric: str  # that MultiTaskMetric scores the set with

    def __init__(self, pipeline: Sequence[dict] = (), **settings: Any) -> None:
        self._last_image: tuple[str, dict] = ("", {})
        super().__init__(pipeline=pipeline, **settings)
        self._metainfo["metric"] = self.metric  # Text in METAINFO would be taken for a file's name.

    def filter_data(self) -> list[dict]:
        if self.test_mode:
            self.data_list.sort(key=lambda row: row.get("img_path", ""))
        return self.data_list

    def groups(self) -> list[list[int]]:
        """The indices of the rows, with those of one image together."""
        by_image = groupby(range(len(self)), lambda n: self.get_data_info(n).get("img_path", n))
        return [list(indices) for _, indices in by_image]

    def prepare_data(self, idx: int) -> dict:
        row = self.get_data_info(idx)
        sample = DetDataSample(metainfo={"text": row["text"], "row_id": row["row_id"]})
        if "truth" in row:
            self.add_truth(sample, row["truth"])
        if "img_path" not in row:
            return {"inputs": None, "data_samples": sample}
        path = row["img_path"]
        if not self.test_mode or self._last_image[0] != path:
            self._last_image = path, self.pipeline({"img_path": path})
        image = self._last_image[1]
        sample.set_metainfo(image["data_samples"].metainfo)
        return {"inputs": image["inputs"], "data_samples": sample}

    def add_truth(self, sample: DetDataSample, truth: Any) -> None:
        sample.gt_label = truth
