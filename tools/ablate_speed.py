"""Trains yolor-tiny with and without the settings that buy speed, to show what they cost in AP.

python tools/ablate_speed.py DATA --out OUT
"""

from seeded_runs import BOX_COLUMNS, Row, measure, parse_arguments, report

MIXING = [f"train_dataloader.dataset.{one}" for one in ("cache_megabytes=0", "mix_batches=True")]
ROWS = [
    Row(["bfloat16", "all images"], "yolor-tiny", ["optim_wrapper.dtype=bfloat16"]),
    Row(["float32", "all images"], "yolor-tiny", ["optim_wrapper.dtype=float32"]),
    Row(["bfloat16", "the batch"], "yolor-tiny", ["optim_wrapper.dtype=bfloat16", *MIXING]),
]

if __name__ == "__main__":
    arguments = parse_arguments(__doc__, epochs=12)
    report(["Precision", "Mosaics of"], BOX_COLUMNS, measure(ROWS, arguments), arguments.out)
