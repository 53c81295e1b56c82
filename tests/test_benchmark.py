"""The benchmark's peers do our work, and its tables reach the docs. Nothing here is timed."""

import copy
import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from mmunified.data import read_data
from mmunified.data.images import read_image
from models import build, sample
from regions import picture, small

TINY = "yolor/yolor-tiny_coco"
TOOLS = Path(__file__).resolve().parents[1] / "tools"


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(TOOLS)
    return importlib.import_module


@pytest.mark.parametrize("make", [lambda: build(TINY, test_cfg__score_thr=0).eval(), small])
@torch.no_grad()
def test_the_plain_build_is_the_same_network(tool, make):
    model = make()
    found = [
        one.predict(picture(), [sample(96, 128)])[0].pred_instances.scores[:5]
        for one in (tool("benchmarks.plain").plain(copy.deepcopy(model)), model)
    ]
    assert len(found[0]) == 5
    assert_close(*found, atol=1e-5, rtol=1e-4)


def test_a_sheets_boxes_hold_their_own_pixels(tool, shapes, tmp_path):
    materials = tool("benchmarks.materials").Materials(shapes, None, None, tmp_path, None, True)

    def centres(folder):
        return [
            read_image(one.path)[int(y1 + y2) // 2, int(x1 + x2) // 2].tolist()
            for one in read_data(folder).split("test")
            for x1, y1, x2, y2 in one.instances["bbox"]
        ]

    found, wanted = (torch.tensor(centres(one)).float() for one in (materials.sheets(960), shapes))
    assert (found - wanted).abs().median() < 8


def test_tables_replace_their_own_in_the_docs(tool, monkeypatch):
    benchmark = tool("benchmark")
    monkeypatch.setattr(benchmark, "MACHINE_KIND", "")
    table = benchmark.markdown(["A", "Unused", "B"], [["1", "", r"\2"], ["", "", "3"]])
    assert table == "| A | B |\n| --- | --- |\n| 1 | \\2 |\n|  | 3 |\n"
    page = "<!-- parts -->\n| old |\n| old |\n\nText\n<!-- growth -->\n| kept |\n"
    wanted = f"<!-- parts -->\n{table}\nText\n<!-- growth -->\n| kept |\n"
    assert benchmark.with_tables(page, {"parts": table}) == wanted
    monkeypatch.setattr(benchmark, "MACHINE_KIND", " without BF16")
    assert benchmark.with_tables(page, {"parts": table}) == page
    assert all(f"<!-- {name} -->\n" in benchmark.DOCS.read_text() for name in benchmark.TABLES)


@pytest.mark.slow
def test_a_suite_runs_from_the_command_line(shapes, tmp_path):
    command = [sys.executable, TOOLS / "benchmark.py", "pooling", "--data", shapes]
    subprocess.run([*command, "--out", tmp_path], check=True)
    rows = json.loads((tmp_path / "rows.json").read_text())["pooling"]
    assert [row[-1] for row in rows] == ["Identical"] * 4
