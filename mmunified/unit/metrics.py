"""Each task's metric and submission file. Scores run from 0 to 1."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from mmdet.registry import METRICS
from mmengine.dist import all_gather_object, broadcast_object_list, is_main_process
from mmengine.evaluator import BaseMetric
from mmengine.logging import print_log

from mmunified.errors import UserError
from mmunified.unit.data.vqa_answers import official_accuracy


class _AnswerMetric(BaseMetric):
    """With ``outfile_prefix``, it also writes the answers. Unlabelled rows have no score."""

    default_prefix = "answers"
    truth_key: str

    def __init__(self, outfile_prefix: str | None = None, **settings: Any) -> None:
        super().__init__(**settings)
        self.outfile_prefix = outfile_prefix

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        self.results += [
            (s["row_id"], s["pred_label"], s.get(self.truth_key)) for s in data_samples
        ]

    def write(self, suffix: str, text: str) -> None:
        if self.outfile_prefix is not None:
            path = Path(f"{self.outfile_prefix}{suffix}")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8")


@METRICS.register_module()
class UniTAccuracy(_AnswerMetric):
    """Accuracy and, for two answers, the F1 of the second. It writes GLUE's ``PREFIX.tsv``."""

    truth_key = "gt_label"

    def compute_metrics(self, results: list) -> dict[str, float]:
        spellings = self.dataset_meta["spellings"]
        in_order = sorted(results, key=lambda result: (len(result[0]), result[0]))
        lines = [f"{row}\t{spellings[label]}\n" for row, label, _ in in_order]
        self.write(".tsv", "index\tprediction\n" + "".join(lines))
        pairs = [(label, truth) for _, label, truth in results if truth is not None]
        if not pairs:
            return {}
        scores = {"accuracy": fmean(label == truth for label, truth in pairs)}
        if len(spellings) == 2:
            scores["f1"] = 2 * sum(map(min, pairs)) / max(1, sum(map(sum, pairs)))
        return scores


@METRICS.register_module()
class VQAAccuracy(_AnswerMetric):
    """The official accuracy, overall and by type of answer; that by type of question is logged.

    It writes the submission, ``PREFIX.json``.
    """

    truth_key = "gt_answers"

    def compute_metrics(self, results: list) -> dict[str, float]:
        names = self.dataset_meta["classes"]
        answers = [{"question_id": row, "answer": names[label]} for row, label, _ in results]
        self.write(".json", json.dumps(sorted(answers, key=lambda one: one["question_id"])))
        by_answer, by_question = defaultdict(list), defaultdict(list)
        for _, label, truth in results:
            if truth is not None:
                score = official_accuracy(names[label], truth["answers"])
                by_answer["accuracy"].append(score)
                by_answer[f"accuracy_{truth['answer_type'].replace('/', '_')}"].append(score)
                by_question[truth["question_type"]].append(score)
        types = [f"{kind}: {fmean(scores):.3f}" for kind, scores in sorted(by_question.items())]
        print_log(f"VQA accuracy by question type: {', '.join(types)}", "current")
        return {name: fmean(scores) for name, scores in by_answer.items()}


@METRICS.register_module()
class MultiTaskMetric(BaseMetric):
    """Scores each task of a ``MultiTaskDataset``, as "TASK/NAME".

    "tasks/mean" is the mean of each task's first score: box AP or accuracy.

    Args:
        tasks: Metrics by task, in place of the one that its data set names, or ``FastCocoMetric``.
        outfile_dir: The folder for each task's submission file.
    """

    default_prefix = "tasks"

    def __init__(
        self, tasks: Mapping[str, dict] | None = None, outfile_dir: str | None = None
    ) -> None:
        super().__init__()
        self.settings, self.outfile_dir = tasks or {}, outfile_dir
        self._metrics: dict[str, BaseMetric] = {}

    @property
    def metrics(self) -> dict[str, BaseMetric]:
        if "tasks" not in self.dataset_meta:
            raise UserError("MultiTaskMetric needs a MultiTaskDataset: use FastCocoMetric")
        for name, meta in () if self._metrics else self.dataset_meta["tasks"].items():
            settings = {"type": meta.get("metric", "FastCocoMetric"), **self.settings.get(name, {})}
            if self.outfile_dir:
                settings["outfile_prefix"] = f"{self.outfile_dir}/{meta.get('submission', name)}"
            self._metrics[name] = METRICS.build(settings)
            self._metrics[name].dataset_meta = meta
        return self._metrics

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        self.metrics[data_samples[0]["task"]].process(data_batch, data_samples)

    def evaluate(self, size: int) -> dict[str, float]:
        # MMEngine's gathering needs the ranks to have equally many results, and here they don't.
        parts = all_gather_object({name: one.results for name, one in self.metrics.items()})
        scores = [self.compute_metrics(parts) if is_main_process() else {}]
        broadcast_object_list(scores)
        for metric in self.metrics.values():
            metric.results.clear()
        return scores[0]

    def compute_metrics(self, results: list) -> dict[str, float]:
        scores, firsts = {}, []
        for name, metric in self.metrics.items():
            found = metric.compute_metrics([one for part in results for one in part[name]])
            scores.update({f"{name}/{key}": value for key, value in found.items()})
            firsts += [value for value in list(found.values())[:1] if value >= 0]
        return {**scores, "tasks/mean": fmean(firsts)} if firsts else scores
