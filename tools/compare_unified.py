"""Trains the combined detectors beside their parts, and scores DATA's test split.

python tools/compare_unified.py DATA --out OUT
"""

from seeded_runs import BOX_COLUMNS, Row, measure, parse_arguments, report

EPOCHS = {"yolor-tiny": 20, "yolor-multipath-tiny": 20, "unit-lite": 8, "unit-lite-implicit": 8}

if __name__ == "__main__":
    arguments = parse_arguments(__doc__)
    lengths = {model: arguments.epochs or epochs for model, epochs in EPOCHS.items()}
    rows = [Row([model, str(epochs)], model, epochs=epochs) for model, epochs in lengths.items()]
    report(["Model", "Epochs"], BOX_COLUMNS, measure(rows, arguments), arguments.out)
