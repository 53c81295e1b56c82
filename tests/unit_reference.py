"""UniT written plainly from stock layers, with the names that its authors' checkpoints have."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models import resnet50
from torchvision.ops import FrozenBatchNorm2d

# Our name: their type, name, task row and number of outputs.
TASKS = {
    "coco": ("detection", "detection_coco", 0, 92),
    "vg": ("detection", "detection_visual_genome", 1, 5),
    "vqa": ("vl", "vqa2", 3, 4),
    "snli_ve": ("vl", "visual_entailment", 9, 3),
    "qnli": ("glue", "glue_qnli", 5, 2),
    "mnli": ("glue", "glue_mnli_mismatched", 6, 3),
    "sst2": ("glue", "glue_sst2", 7, 2),
    "qqp": ("glue", "glue_qqp", 8, 2),
}
E, D, B = 16, 24, 16  # the widths of the encoder, the decoder and BERT


def group(**members):
    module = nn.Module()
    for name, member in members.items():
        setattr(module, name, member)
    return module


def by_type(names, make):
    groups = {}
    for kind, name, _, outputs in map(TASKS.get, names):
        groups.setdefault(kind, nn.ModuleDict())[name] = make(outputs)
    return nn.ModuleDict(groups)


def sines(height, width):
    """(height · width, E)."""
    rows = []
    for y in range(1, height + 1):
        for x in range(1, width + 1):
            angles = (y / (height + 1e-6) * 2 * math.pi, x / (width + 1e-6) * 2 * math.pi)
            waves = (math.sin, math.cos)
            periods = [10000 ** (2 * m / (E // 2)) for m in range(E // 4)]
            rows.append([wave(a / period) for a in angles for period in periods for wave in waves])
    return torch.tensor(rows)


class Reference(nn.Module):
    def __init__(self, bert_folder, names, shared, vectors):
        from transformers import BertModel

        super().__init__()
        torch.manual_seed(0)

        def decoder(_=None):
            layers = nn.ModuleList(nn.TransformerDecoderLayer(D, 8, 32) for _ in range(2))
            return group(layers=layers, norm=nn.LayerNorm(D))

        common = decoder()
        transformer = group(
            encoder=group(layers=nn.ModuleList(nn.TransformerEncoderLayer(E, 8, 32) for _ in "12")),
            decoders=by_type(names, (lambda _: common) if shared else decoder),
            enc2dec_proj=nn.Linear(E, D),
            pos_embed_proj=nn.Linear(E, D),
            **({"decoder": common} if shared else {}),
            **({"task_embeddings_enc": nn.Embedding(256, E)} if vectors else {}),
        )
        body = resnet50(replace_stride_with_dilation=[0, 0, 1], norm_layer=FrozenBatchNorm2d)
        del body.fc, body.avgpool
        self.unit_base_model = group(
            backbone=nn.ModuleList([group(body=body)]),
            input_proj=nn.Conv2d(2048, E, 1),
            query_embeds=by_type(names, lambda _: nn.Embedding(5, D)),
            transformer=transformer,
        )
        bert = BertModel.from_pretrained(bert_folder, attn_implementation="eager")
        self.bert_model = group(module=bert, embeddings=bert.embeddings)
        self.bert_projection, self.bert_pos_projection = nn.Linear(B, D), nn.Linear(B, D)
        if vectors:
            self.task_embeddings_lang = nn.Embedding(256, B)
        self.class_embeds, self.bbox_embeds, self.det_losses = (nn.ModuleDict() for _ in "123")
        for kind, name, _, outputs in map(TASKS.get, names):
            if kind == "detection":
                self.class_embeds[name] = nn.Linear(D, outputs)
                layers = nn.ModuleList(nn.Linear(D, width) for width in (D, D, 4))
                self.bbox_embeds[name], self.det_losses[name] = group(layers=layers), group()
                self.det_losses[name].register_buffer("empty_weight", torch.ones(outputs))
        if "vg" in names:
            self.det_losses[TASKS["vg"][1]].attribute_head = group(
                cls_embed=nn.Embedding(5, 256),
                attr_linear1=nn.Linear(D + 256, 512),
                attr_linear2=nn.Linear(512, 5),
            )
        self.classifiers = by_type(
            [name for name in names if TASKS[name][0] != "detection"],
            lambda outputs: nn.ModuleList(
                [
                    group(dense=nn.Linear(D, D), LayerNorm=nn.LayerNorm(D, 1e-12)),
                    nn.Linear(D, outputs),
                ]
            ),
        )
        for name, tensor in self.state_dict().items():  # so that no two norms are alike
            if tensor.dim() == 1 and tensor.is_floating_point():
                small = name.endswith("bn3.weight")
                tensor.copy_(0.2 * tensor if small else tensor + 0.1 * torch.rand_like(tensor))
        self.vectors = vectors
        self.eval()

    def see(self, image, row):
        base = self.unit_base_model
        features = base.input_proj(nn.Sequential(*base.backbone[0].body.children())(image[None]))
        start, position = features[0].flatten(1).T, sines(*features.shape[2:])
        x, p = start, position
        if self.vectors:
            x = torch.cat([base.transformer.task_embeddings_enc.weight[[row]], x])
            p = torch.cat([torch.zeros(1, E), p])
        for layer in base.transformer.encoder.layers:
            x = layer.norm1(x + layer.self_attn(x + p, x + p, x)[0])
            x = layer.norm2(x + layer.linear2(layer.linear1(x).relu()))
        memory = start + x[-len(start) :]
        return base.transformer.enc2dec_proj(memory), base.transformer.pos_embed_proj(position)

    def read(self, tokens, row, every_token):
        bert = self.bert_model.module
        x = bert.embeddings(input_ids=tokens.input_ids, token_type_ids=tokens.token_type_ids)
        length = x.shape[1]
        if self.vectors:
            x = torch.cat([self.task_embeddings_lang.weight[None, [row]], x], dim=1)
        x = bert.encoder(x)[0][0, -length:][: length if every_token else 1]
        position = bert.embeddings.position_embeddings.weight[: len(x)]
        return self.bert_projection(x), self.bert_pos_projection(position)

    @torch.no_grad()
    def forward(self, task, image, tokens):
        """For one sample: the answers' logits, or class logits, boxes and states."""
        kind, name, row, _ = TASKS[task]
        parts = [] if kind == "glue" else [self.see(image, row)]
        parts += [] if kind == "detection" else [self.read(tokens, row, task == "vqa")]
        memory, position = map(torch.cat, zip(*parts, strict=True))
        decoder = self.unit_base_model.transformer.decoders[kind][name]
        queries = self.unit_base_model.query_embeds[kind][name].weight
        x = torch.zeros_like(queries)
        for layer in decoder.layers:
            x = layer.norm1(x + layer.self_attn(x + queries, x + queries, x)[0])
            x = layer.norm2(x + layer.multihead_attn(x + queries, memory + position, memory)[0])
            x = layer.norm3(x + layer.linear2(layer.linear1(x).relu()))
        x = decoder.norm(x)
        if kind == "detection":
            first, second, third = self.bbox_embeds[name].layers
            return self.class_embeds[name](x), third(second(first(x).relu()).relu()).sigmoid(), x
        transform, output = self.classifiers[kind][name]
        return output(transform.LayerNorm(F.gelu(transform.dense(x[0]))))
