import copy
import sys

import pytest
import torch
from torch import nn

from mmunified.errors import UserError
from mmunified.unit import UniT
from mmunified.unit.text_encoder import TextEncoder
from mmunified.unit.tokeniser import MAX_CHARACTERS, Tokeniser, kept_lengths
from models import config, sample
from unit_parts import VOCABULARY, build_model, question, tiny_config, write_bert, write_json


def size(module):
    """As the published counts are: without BatchNorm, which is frozen."""
    layers = (layer for layer in module.modules() if not isinstance(layer, nn.BatchNorm2d))
    return sum(p.numel() for layer in layers for p in layer.parameters(recurse=False))


def test_published_parameter_counts(monkeypatch):
    monkeypatch.setattr(nn.init, "xavier_uniform_", lambda *_, **__: None)  # for speed
    cfg = config("unit/unit_all", model__text_encoder__architecture=dict(vocab_size=30522))
    model = build_model(cfg)
    encoder, tasks = model.image_encoder, model.tasks.values()
    frozen = [p for p in model.backbone.parameters() if not p.requires_grad and p.dim() > 1]
    assert (size(model.backbone), sum(p.numel() for p in frozen)) == (23_454_912, 222_400)
    assert (size(encoder.projection), size(encoder.layers)) == (524_544, 7_890_432)
    assert size(model.decoder) == 47_268_864
    # What the authors store and never use.
    pooler = 768 * 769
    class_rows = (11 + 1) * 769 + 2 * 256 + 513  # unused ids of COCO, VG and its attributes
    table_rows = (256 - 4) * 256 + (256 - 6) * 768
    assert size(model.text_encoder.bert) + pooler == 109_482_240
    assert sum(size(task.head) for task in tasks) + class_rows == 10_780_028
    assert size(model) + pooler + class_rows + table_rows == 201_507_900
    assert size(model) + pooler + class_rows + table_rows + 7 * size(model.decoder) == 532_389_948


def test_detection_alone_needs_no_bert(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)  # Importing it now fails.
    model = build_model(config("unit/unit-lite_coco"))
    assert not any("text" in name for name in model.state_dict())


@pytest.fixture(scope="module", params=["unit", "unit-lite"])
def model(root, request):
    return build_model(tiny_config(root, recipe=request.param)).eval()


@pytest.mark.parametrize("task", ["coco", "vqa"])
@torch.no_grad()
def test_the_transformer_ignores_padding(model, task):
    model = copy.deepcopy(model)
    model.backbone = nn.Conv2d(3, 64, 16, 16)  # A ResNet would see past the border.
    model.backbone.register_forward_hook(lambda module, inputs, output: (output,))
    images = torch.randn(2, 3, 64, 96)
    samples = [question(task, "red", shape=(32, 64)), question(task, "a b c d", shape=(64, 96))]
    padded, alone = model(images, samples), model(images[:1, :, :32, :64], samples[:1])
    for together, own in zip(padded, alone, strict=True):
        if model.tasks[task].on_cells:
            together = together.unflatten(2, (4, 6))[:, :, :2, :4].flatten(2, 3)
        first = together[:, :1] if task == "coco" else together[:1]
        torch.testing.assert_close(first, own, rtol=0, atol=1e-4)


@torch.no_grad()
def test_questions_share_their_image_and_get_the_same_answers(model):
    wide, other, tall = (torch.randint(256, (3, *s)) for s in ((48, 64), (48, 64), (64, 32)))
    images, texts = [wide, tall, wide, other, tall], ["red", "a", "is there a circle", "a", "bad"]

    def ask(indices):
        samples = [question("vqa", texts[n], shape=images[n].shape[1:]) for n in indices]
        found = model.test_step({"inputs": [images[n] for n in indices], "data_samples": samples})
        return torch.stack([one.pred_scores for one in found])

    one_by_one, encoded = torch.cat([ask([n]) for n in range(5)]), []
    with model.backbone.register_forward_pre_hook(lambda _, x: encoded.append(len(x[0]))):
        torch.testing.assert_close(ask(range(5)), one_by_one, rtol=0, atol=1e-5)
    assert sum(encoded) == 3 and one_by_one[:, 0].eq(0).all()
    assert len(one_by_one[:, 1].unique()) == 5


def test_every_task_passes_through_decode(root):
    class Blind(UniT):
        def decode(self, name, queries, memories):
            return 0 * super().decode(name, queries, memories)

    cfg = tiny_config(root, coco=1, sst2=1).model
    model = Blind(**{key: value for key, value in cfg.items() if key != "type"}).eval()
    logits = model(None, [question("sst2", "good"), question("sst2", "bad")])[0]
    assert logits[0].equal(logits[1])
    boxes = model(torch.randn(2, 3, 32, 32), [sample(32, 32)] * 2)[1]
    assert boxes[0, 0].equal(boxes[0, 1])


@pytest.mark.parametrize(
    "asked, message",
    [
        (question("poems", "a"), "task='poems' is unknown: use 'coco'"),
        (question(None, "a"), "task=None is unknown"),
        (question("qqp", "a"), "takes two texts, and was given 1"),
        (question("sst2"), "takes one text, and was given 0"),
        (question("vqa", "a"), "needs an image"),
        (question("sst2", "a" * (MAX_CHARACTERS + 1)), "over the limit of 100,000 characters"),
    ],
)
def test_mistakes_are_named(model, asked, message):
    with pytest.raises(UserError, match=message):
        model.test_step({"inputs": None, "data_samples": [asked]})


def test_tokens_are_those_of_transformers(root):
    from transformers import BertTokenizer

    theirs, ours = BertTokenizer.from_pretrained(root / "bert"), Tokeniser(VOCABULARY, True)
    pairs = [("What COLOUR is\tthe film?", "Réd circles"), ("日本 unknown\x00", "a")]
    for samples in (pairs, [pair[:1] for pair in pairs]):
        expected = theirs(*map(list, zip(*samples, strict=True)), padding=True)
        found = [part.tolist() for part in ours(samples, 128)]
        assert found == [expected[key] for key in ("input_ids", "token_type_ids", "attention_mask")]
    typed = [VOCABULARY[n] for n in ours([("[SEP] \ud800",)], 128).ids[0]]
    assert typed == ["[CLS]", "[", "sep", "]", "[SEP]"]
    assert ours([("a " * 50, "red " * 50)], 10).segments.tolist() == [[0] * 6 + [1] * 4]


def test_a_berts_own_spelling_and_repeated_lines(tmp_path):
    folder = write_bert(tmp_path, [*VOCABULARY, "red", "réd", "日本"])
    options = {"strip_accents": False, "tokenize_chinese_chars": False}
    write_json(folder / "tokenizer_config.json", options)
    found = TextEncoder(8, str(folder)).tokeniser([("Réd 日本",)], 9).ids[0, 1:3]
    assert found.tolist() == [len(VOCABULARY) + 1, len(VOCABULARY) + 2]


def test_cutting_drops_from_the_longer_text_one_at_a_time():
    for first, second, room in torch.cartesian_prod(*[torch.arange(9)] * 3).tolist():
        a, b = first, second
        while a + b > room:
            a, b = (a - 1, b) if a > b else (a, b - 1)
        assert kept_lengths(first, second, room) == (a, b)
