"""Batches that may have no images, or the same image several times."""

from mmdet.models import DetDataPreprocessor
from mmdet.registry import MODELS


@MODELS.register_module()
class UniTDataPreprocessor(DetDataPreprocessor):
    """``inputs`` may be None or absent. At test, questions about one image share one copy of it.

    Images are the same if their ``img_path`` is or, without one, their tensor. Each sample's
    ``image_row`` is then its row of ``inputs``.
    """

    def forward(self, data: dict, training: bool = False) -> dict:
        images, samples = data.get("inputs"), data.get("data_samples")
        if images is None or images[0] is None:
            return {"inputs": None, "data_samples": self.cast_data(samples)}
        if training or not samples or "text" not in samples[0] or not isinstance(images, list):
            return super().forward(data, training)
        rows: dict[object, int] = {}
        distinct: dict[str, list] = {"inputs": [], "data_samples": []}
        for image, sample in zip(images, samples, strict=True):
            row = rows.setdefault(sample.get("img_path") or id(image), len(rows))
            sample.set_metainfo({"image_row": row})
            if row == len(distinct["inputs"]):
                distinct["inputs"].append(image)
                distinct["data_samples"].append(sample)
        return {**super().forward(distinct), "data_samples": self.cast_data(samples)}
