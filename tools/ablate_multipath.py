"""Trains multipath-lite with the rows of the paper's ablation, and scores DATA's test split.

python tools/ablate_multipath.py DATA --out OUT
"""

from seeded_runs import BOX_COLUMNS, Row, measure, parse_arguments, report

EXTRACTOR = "model.roi_head.bbox_roi_extractor"
WITHOUT = {
    "Integral loss": ["model.roi_head.bbox_head.type=FastRCNNBBoxHead"],
    "Foveal": [f"{EXTRACTOR}.regions=[1]", f"{EXTRACTOR}.regression_region=None"],
    "Skip": [f"{EXTRACTOR}.skip=False"],
}
PUBLISHED_ROWS = [(0, 0, 0), (1, 0, 0), (0, 1, 0), (1, 1, 0), (0, 1, 1), (1, 1, 1)]


def row(switches: tuple[int, ...]) -> Row:
    parts = zip(switches, WITHOUT.values(), strict=True)
    options = [option for is_on, removal in parts if not is_on for option in removal]
    return Row(["yes" if is_on else "no" for is_on in switches], "multipath-lite", options)


if __name__ == "__main__":
    arguments = parse_arguments(__doc__, epochs=4)
    results = measure([row(switches) for switches in PUBLISHED_ROWS], arguments)
    report(list(WITHOUT), {**BOX_COLUMNS, "AP, small": "coco/bbox_mAP_s"}, results, arguments.out)
