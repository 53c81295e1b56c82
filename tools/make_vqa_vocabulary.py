"""Writes VQA's list of answers from its annotation files.

    python tools/make_vqa_vocabulary.py data/vqa/v2_mscoco_*_annotations.json \
        --out data/vqa/answers_vqa.txt

The authors' checkpoints need their own list, and not this one.
"""

import argparse
from pathlib import Path

from mmunified.errors import UserError
from mmunified.unit.data.vqa import read_annotations
from mmunified.unit.data.vqa_answers import make_vocabulary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("annotations", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--min-count", type=int, default=9, help="of questions with an answer")
    given = parser.parse_args()
    try:
        best = [
            one["best"] for file in given.annotations for one in read_annotations(file).values()
        ]
        answers = make_vocabulary(best, given.min_count)
        with given.out.open("x", encoding="utf-8") as file:  # A model depends on its list.
            file.writelines(f"{answer}\n" for answer in answers)
    except (UserError, OSError) as error:
        parser.exit(2, f"{error}\n")
    print(f"Wrote {given.out}. Set model.tasks.vqa.head.num_answers={len(answers)}")


if __name__ == "__main__":
    main()
