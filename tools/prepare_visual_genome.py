"""Converts Visual Genome's raw files to those that UniT's configs read.

    python tools/prepare_visual_genome.py data/visual_genome \
        --coco-val data/coco/annotations/instances_val2017.json \
        --snli-ve data/snli-ve/snli_ve_dev.jsonl data/snli-ve/snli_ve_test.jsonl
"""

import argparse
from pathlib import Path

from mmunified.errors import UserError
from mmunified.unit.data.visual_genome_files import convert_visual_genome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("root", type=Path, help="holds the JSON files and the images' folders")
    parser.add_argument("--vocabulary", type=Path, help="the lists of names (ROOT/1600-400-20)")
    parser.add_argument("--out", type=Path, help="the folder to write into (ROOT)")
    parser.add_argument("--coco-val", type=Path, help="its images are ours to validate on too")
    parser.add_argument("--snli-ve", nargs="+", default=(), help="their images are not trained on")
    given = parser.parse_args()
    vocabulary, out = given.vocabulary or given.root / "1600-400-20", given.out or given.root
    try:
        counts = convert_visual_genome(given.root, vocabulary, out, given.coco_val, given.snli_ve)
    except UserError as error:
        parser.exit(2, f"{error}\n")
    print("\n".join(f"{count:>10,} {name}" for name, count in counts.items()))
    if not given.coco_val:
        print("Every 20th image validates. The shipped configs need the split of --coco-val.")


if __name__ == "__main__":
    main()
