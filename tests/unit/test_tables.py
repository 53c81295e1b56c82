import contextlib
import csv
import io
import json
import random

import pytest

from data.layouts import image
from garbling import garbled
from mmunified.errors import UserError
from mmunified.unit import table_task
from mmunified.unit.data import GlueDataset, SnliVeDataset, TableDataset

ROWS = [('He said "no", twice', "1"), ("=1+1; été\u2028 {{x}}", "0"), ("NA", "1")]


def read(path):
    dataset = TableDataset(str(path), ["review"], "stars", ["0", "1"], serialize_data=False)
    return [
        (*row["text"], str(row.get("truth")))
        for row in map(dataset.get_data_info, range(len(dataset)))
    ]


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([("review", "stars"), *rows])
    return text.getvalue()


FORMS = {
    "a.csv": as_csv(ROWS),
    "semicolons.CSV": as_csv(ROWS, delimiter=";", quoting=csv.QUOTE_ALL),
    "a.tsv": "\n".join(map("\t".join, [(" Review", '"stars"'), *ROWS])),
    "quoted.tsv": as_csv(ROWS, delimiter="\t", quoting=csv.QUOTE_ALL),
    "a.jsonl": "\n".join(json.dumps({"stars": float(n), "review": text}) for text, n in ROWS),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("start, end", [("", "\n"), ("\ufeff", "\r\n"), ("\n", "\r\r")])
def test_every_way_of_saving_reads_alike(tmp_path, name, start, end):
    (tmp_path / name).write_bytes((start + FORMS[name].replace("\n", end)).encode())
    assert read(tmp_path / name) == ROWS


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("a.csv", "text,stars\na,1", "a.csv:2 has no column 'review', but 'text', 'stars'"),
        ("a.csv", "review,stars\na,1\nb,5", "a.csv:3: the label '5' is not among 0, 1"),
        ("a.csv", 'review,stars\n"a,1\nb,0\n', "a.csv:2: .*Check the quotes"),
        ("a.csv", "review,stars\nwell, no,1", "a.csv:2 has 3 fields and the header 2"),
        ("a.csv", "review,stars,Review\na,1,b", "has the column 'review' twice"),
        ("a.tsv", "review\tstars\n\t1", "a.tsv:2: review must have 1 to 100,000 characters"),
        ("a.tsv", f"review\tstars\n{'a' * 100_001}\t1", "must have 1 to 100,000 characters"),
        ("a.tsv", "review\tstars\n", "has no rows"),
        ("a.jsonl", '{"review": "a", "stars": 1}\n[1]', "a.jsonl:2 is not one JSON object"),
        ("a.xlsx", "", "must end in .csv, .tsv or .jsonl"),
    ],
    ids=range(10),
)
def test_mistakes_name_the_line(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize("name", FORMS)
def test_damaged_tables_are_read_or_refused(tmp_path, name):
    rng, outcomes = random.Random(0), set()
    for _ in range(150):
        (tmp_path / name).write_bytes(garbled(FORMS[name].encode(), rng))
        with contextlib.suppress(UserError):
            outcomes |= {label for _, label in read(tmp_path / name)}
    assert outcomes == {"0", "1"}


def test_a_task_takes_its_answers_from_the_table(root, tmp_path):
    table = tmp_path / "a.csv"
    table.write_text("photo,label\nval2017\\000000000007.jpg,Yes\nval2017/9.jpg,no\nx.jpg,yes")
    task = table_task(table, table, image="photo", images=root / "coco")
    assert task.data[0]["answers"] == ["no", "Yes"] and task.settings["head"] == {"num_answers": 2}
    with pytest.raises(UserError, match="a.csv:3: Cannot read .*9.jpg"):
        TableDataset(**{key: value for key, value in task.data[0].items() if key != "type"})


def test_an_image_is_found_whatever_the_case_and_accents_of_its_name(tmp_path):
    photo, table = image(tmp_path / "photos/cafe\u0301.JPG"), tmp_path / "a.csv"
    table.write_text("photo,label\nPhotos\\café.jpg,yes\n", "utf-8")
    dataset = TableDataset(str(table), [], "label", ["yes", "no"], image="photo")
    assert dataset.get_data_info(0)["img_path"] == str(photo)


def test_glue_skips_rows_that_lack_fields(tmp_path):
    (tmp_path / "QQP").mkdir()
    lines = ["id\tquestion1\tquestion2\tis_duplicate", '7\t"a\tb\t1', "8\tcut", "9\ta\t\t0"]
    (tmp_path / "QQP/train.tsv").write_text("\n".join(lines))
    dataset = GlueDataset(str(tmp_path), "QQP")
    assert len(dataset) == 1 and dataset[0]["data_samples"].text == ('"a', "b")


@pytest.mark.parametrize(
    "name, split, rows, first",
    [
        ("SST-2", "dev", 872, 1),
        ("QNLI", "dev", 5463, 0),
        ("QQP", "train", 320, None),
        ("MNLI", "dev_matched", 11, 1),
        ("MNLI", "test_matched", 5, None),
    ],
)
def test_real_glue(shared, name, split, rows, first):
    dataset = GlueDataset(str(shared / "data/glue"), name, split, test_mode=True)
    assert len(dataset) == rows and first in (None, dataset[0]["data_samples"].get("gt_label"))


@pytest.mark.parametrize(
    "file, rows",
    [("snli_ve_dev.jsonl", 16), ("snli_ve_variant_key.jsonl", 5), ("esnlive_dev.csv", 22)],
)
def test_real_snli_ve(shared, file, rows):
    folder = shared / "data/snli-ve"
    dataset = SnliVeDataset(str(folder / file), str(folder / "flickr30k_images"))
    assert len(dataset) == rows
    if "variant" in file:
        row = dataset.get_data_info(0)
        assert (row["text"], row["truth"]) == (("A man walking with his son's bike.",), 0)
        assert row["img_path"].endswith("555378351.jpg")
