"""Several tasks' data sets as one."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from mmdet.registry import DATASETS

from mmunified.errors import UserError
from mmunified.unit.data.answers import AnswerDataset


@DATASETS.register_module()
class MultiTaskDataset:
    """The sets end to end. It writes the ``task`` into each sample.

    Args:
        tasks: Any mmdet detection set, or one of UniT's, by task.
        pipeline: For each set that has none of its own.
        settings: Given to each set, such as ``test_mode``.
    """

    def __init__(
        self, tasks: Mapping[str, dict], pipeline: Sequence[dict] = (), **settings: Any
    ) -> None:
        if not tasks:
            raise UserError("MultiTaskDataset has no tasks: add one")
        shared = {"pipeline": list(pipeline), **settings}
        self.tasks = {name: DATASETS.build({**shared, **one}) for name, one in tasks.items()}

    @property
    def metainfo(self) -> dict:
        """Each task's under ``tasks`` and, for mmdet's tools, the first detection task's."""
        metas = {name: dataset.metainfo for name, dataset in self.tasks.items()}
        first = min(metas, key=lambda name: isinstance(self.tasks[name], AnswerDataset))
        return {**metas[first], "tasks": metas}

    @property
    def fingerprints(self) -> list[int]:
        return [n for one in self.tasks.values() for n in getattr(one, "fingerprints", ())]

    def spans(self) -> dict[str, range]:
        """Each task's indices."""
        ends = list(accumulate(map(len, self.tasks.values())))
        return dict(zip(self.tasks, map(range, [0, *ends], ends), strict=False))

    def __len__(self) -> int:
        return sum(map(len, self.tasks.values()))

    def __getitem__(self, index: int) -> dict:
        spans = list(self.spans().items())
        name, span = spans[bisect_right([span.stop for _, span in spans], index)]
        packed = self.tasks[name][index - span.start]
        packed["data_samples"].set_metainfo({"task": name})
        return packed
