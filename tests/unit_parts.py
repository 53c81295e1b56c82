"""A tiny BERT, tiny UniTs, and the eight data sets in their official layouts, all generated."""

import json
import shutil

import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.config import Config
from mmengine.registry import init_default_scope

from mmunified.data.synthetic import write_shapes
from mmunified.unit import published_tasks, use_tasks
from mmunified.unit.data.visual_genome_files import convert_visual_genome
from mmunified.workflows.settings import LOADERS, drop_pretrained, set_size
from models import config

WORDS = "what colour is the shape a there good bad film ##s red green blue circle square ? [ ] sep"
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS.split()]
ANSWERS = ["<unk>", "red", "green", "blue"]
GLUE_FILES = {
    "SST-2": ("sentence\tlabel", ["a good film\t1", 'a "bad film\t0']),
    "QNLI": ("question\tsentence\tlabel", ["what\tred\tentailment", "is\tbad\tnot_entailment"]),
    "QQP": ("question1\tquestion2\tis_duplicate", ["red ?\tred ?\t1", "red ?\tblue\t0"]),
    "MNLI": ("sentence1\tsentence2\tgold_label", ["a\tthe\tneutral", "red\tblue\tcontradiction"]),
}


def write_bert(folder, vocabulary=VOCABULARY):
    from transformers import BertConfig, BertModel

    torch.manual_seed(0)
    sizes = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=1, intermediate_size=32)
    BertModel(BertConfig(vocab_size=len(vocabulary), **sizes)).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(vocabulary))
    return folder


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def write_vqa(folder, split, images):
    ids = [dict(image_id=image, question_id=10 * image + n) for image in images for n in range(2)]
    texts = ("what colour is the shape ?", "is there a circle")
    questions = [{**one, "question": texts[one["question_id"] % 2]} for one in ids]
    answers = [{"answer": answer} for answer in ["red"] * 8 + ["blue"] * 2]
    annotations = [{**one, "answers": answers} for one in ids]
    write_json(folder / f"v2_OpenEnded_mscoco_{split}_questions.json", {"questions": questions})
    write_json(folder / f"v2_mscoco_{split}_annotations.json", {"annotations": annotations})


def write_eight_sets(root):
    """COCO's images 1 to 6 train, and 7 and 8 validate. The others reuse their pixels."""
    write_shapes(root / "shapes", {"all": 8}, size=64)
    coco, photos = (
        json.loads((root / "shapes/all/annotations.json").read_text()),
        root / "shapes/all",
    )
    for split, ids in (("train2017", range(1, 7)), ("val2017", (7, 8))):
        images = [
            {**i, "file_name": f"{i['id']:012}.jpg"} for i in coco["images"] if i["id"] in ids
        ]
        boxes = [one for one in coco["annotations"] if one["image_id"] in ids]
        content = {**coco, "images": images, "annotations": boxes}
        write_json(root / f"coco/annotations/instances_{split}.json", content)
        (root / "coco" / split).mkdir()
        for number in ids:
            shutil.copy(photos / f"{number:04}.jpg", root / "coco" / split / f"{number:012}.jpg")

    write_vqa(root / "vqa", "train2014", (1, 2, 3))
    write_vqa(root / "vqa", "val2014", (4, 7, 8))
    (root / "vqa/answers_vqa.txt").write_text("\n".join(ANSWERS[1:]))
    _write_visual_genome(root, photos, coco)
    shutil.copytree(
        photos, root / "snli-ve/flickr30k_images", ignore=lambda *_: ["annotations.json"]
    )
    for split in ("train", "dev", "test"):
        rows = [
            dict(Flickr30K_ID=f"000{n}", sentence2="a circle", gold_label=label, pairID=f"p{n}")
            for n, label in enumerate(("entailment", "neutral", "contradiction"), 1)
        ]
        (root / f"snli-ve/snli_ve_{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for name, (header, rows) in GLUE_FILES.items():
        (root / "glue" / name).mkdir(parents=True)
        genres = "_mismatched" * (name == "MNLI")
        for split in ("train", f"dev{genres}"):
            (root / f"glue/{name}/{split}.tsv").write_text("\n".join([header, *rows * 3]))
        numbered = zip(("index", 0, 1), (header, *rows), strict=True)
        lines = [f"{n}\t" + line.rpartition("\t")[0] for n, line in numbered]
        (root / f"glue/{name}/test{genres}.tsv").write_text("\n".join(lines))
    shutil.rmtree(root / "shapes")
    write_bert(root / "bert")
    return root


def _write_visual_genome(root, photos, coco):
    folder, names = root / "visual_genome", [one["name"] for one in coco["categories"]]
    (folder / "VG_100K").mkdir(parents=True)
    facts, objects, questions = [], [], []
    for number in (1, 2, 7):
        shutil.copy(photos / f"{number:04}.jpg", folder / f"VG_100K/{100 + number}.jpg")
        image = {"image_id": 100 + number}
        facts.append({**image, "width": 64, "height": 64, "coco_id": number, "flickr_id": None})
        boxes = [
            dict(zip("xywh", one["bbox"], strict=True))
            | {"names": [names[one["category_id"] - 1]], "attributes": ["red and large"]}
            for one in coco["annotations"]
            if one["image_id"] == number
        ]
        objects.append({**image, "attributes": boxes})
        questions.append({**image, "qas": [dict(qa_id=number, question="what", answer="Green.")]})
    write_json(folder / "image_data.json", facts)
    write_json(folder / "attributes.json", objects)
    write_json(folder / "question_answers.json", questions)
    lists = folder / "1600-400-20"
    lists.mkdir()
    (lists / "objects_vocab.txt").write_text("\n".join(names))
    (lists / "attributes_vocab.txt").write_text("red\ngray,grey\nlarge\nblack and white")
    convert_visual_genome(folder, lists, folder, root / "coco/annotations/instances_val2017.json")


def shrink(cfg, root):
    """Sizes a config for the generated sets under ``root``, with nothing to download."""
    stack = dict(width=16, layers=2, heads=2, hidden=32)
    model = dict(image_encoder=stack, decoder=stack, test_dtype="float32")
    model |= dict(backbone=dict(depth=18, num_stages=3, stem_channels=16, base_channels=16))
    model |= dict(text_encoder=dict(name=str(root / "bert")))
    cfg.merge_from_dict({"model": model, "optim_wrapper.dtype": "float32", "randomness.seed": 0})
    cfg.merge_from_dict({"model.backbone.frozen_stages": -1})
    sizes = dict(num_classes=3, num_attributes=4, num_answers=len(ANSWERS))
    for name, task in cfg.model.tasks.items():
        if name in ("detection", "coco", "vg", "vqa"):
            task["head"].update({key: sizes[key] for key in sizes if key in task["head"]})
    for loader in map(cfg.get, LOADERS):
        loader.update(batch_size=2, num_workers=0, persistent_workers=False)
    drop_pretrained(cfg)
    set_size(cfg, 96)
    return Config(cfg.to_dict(), format_python_code=False)  # Formatting takes seconds.


def tiny_config(root, steps=8, recipe="unit", **ratios):
    """The named tasks, or all eight, on what ``write_eight_sets`` wrote."""
    cfg = config(f"unit/{recipe}_coco")
    use_tasks(cfg, steps, **published_tasks(root, **ratios))
    cfg.train_cfg.val_interval = steps
    return shrink(cfg, root)


def build_model(cfg):
    init_default_scope("mmdet")
    torch.manual_seed(0)
    return MODELS.build(cfg.model)


def question(task, *texts, shape=None):
    sizes = dict(img_shape=shape, ori_shape=shape, scale_factor=(1.0, 1.0)) if shape else {}
    return DetDataSample(metainfo=dict(task=task, text=texts, **sizes))
