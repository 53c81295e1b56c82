"""Trains yolor-tiny with and without implicit knowledge, alone and with each other task.

    python tools/ablate_implicit.py DATA --out OUT

Writes the mean and sample standard deviation over seeds, on DATA's test split, as a table. The last
row scores random predictions, since a few common classes put chance high.
"""

import torch
from seeded_runs import BOX_COLUMNS, Row, measure, parse_arguments, report

from mmunified.data import LabelledData, read_data
from mmunified.yolor import EmbeddingMetric, ImageLabelMetric
from mmunified.yolor.task_heads import class_counts

NO_KNOWLEDGE = ["model.bbox_head.align=None", "model.bbox_head.refine=None"]
ROWS = [
    Row(["detection", "no"], "yolor-tiny", NO_KNOWLEDGE),
    Row(["detection", "yes"], "yolor-tiny"),
    *(
        Row([f"detection and {task}", knowledge], f"yolor-tiny-{task}", options)
        for task in ("labels", "embedding")
        for knowledge, options in (
            ("no", [*NO_KNOWLEDGE, f"model.task_heads.{task}.align=None"]),
            ("yes", ["model.bbox_head.refine=None"]),  # as in the paper: added vectors only
        )
    ),
]
COLUMNS = {**BOX_COLUMNS, "Label mAP": "labels/mAP", "nDCG@10": "embedding/nDCG@10"}


def chance(data: LabelledData, seed: int) -> dict:
    torch.manual_seed(seed)
    labels = [torch.tensor(sample.labels(), dtype=torch.long) for sample in data.split("test")]
    counts = class_counts(labels, len(data.classes))
    vectors = torch.nn.functional.normalize(torch.randn(len(counts), 128))
    return {
        "labels/mAP": ImageLabelMetric().score(torch.rand(counts.shape), counts)["mAP"],
        "embedding/nDCG@10": EmbeddingMetric().score(vectors, counts)["nDCG@10"],
    }


if __name__ == "__main__":
    arguments = parse_arguments(__doc__, epochs=20)
    at_random = [chance(read_data(arguments.data), seed) for seed in range(arguments.seeds)]
    results = [*measure(ROWS, arguments), (["chance", ""], at_random)]
    report(["Tasks", "Implicit knowledge"], COLUMNS, results, arguments.out)
