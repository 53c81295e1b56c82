"""UniT: an image encoder, a text encoder, and a decoder that answers each task's queries."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from mmdet.models import BaseDetector
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample, OptSampleList, SampleList
from mmdet.utils import ConfigType, OptConfigType, OptMultiConfig
from torch import Tensor, nn

from mmunified.errors import UserError, check_choice
from mmunified.host.precision import MixedPrecisionModel
from mmunified.unit.image_encoder import ImageEncoder
from mmunified.unit.task import Task
from mmunified.unit.text_encoder import TextEncoder
from mmunified.unit.tokeniser import Tokens
from mmunified.unit.transformer import Decoder, Memory, Queries, xavier


@MODELS.register_module()
class UniT(BaseDetector, MixedPrecisionModel):
    """A sample's metainfo gives its ``task`` and ``text``. Only needed encoders are built.

    Args:
        tasks: The settings of each ``Task``, by name.
        backbone: Any mmdet backbone. Its last map is used.
        image_encoder, text_encoder, decoder: Settings of the classes with those names.
        shared_decoder: Otherwise each task has its own.
        task_vectors: Whether the encoders are told the task.
        test_dtype: Of validation and prediction: "auto", "bfloat16" or "float32".
    """

    def __init__(
        self,
        tasks: ConfigType,
        backbone: OptConfigType = None,
        image_encoder: OptConfigType = None,
        text_encoder: OptConfigType = None,
        decoder: OptConfigType = None,
        shared_decoder: bool = True,
        task_vectors: bool = True,
        test_dtype: str = "auto",
        data_preprocessor: OptConfigType = None,
        init_cfg: OptMultiConfig = None,
    ) -> None:
        super().__init__(data_preprocessor or {"type": "UniTDataPreprocessor"}, init_cfg)
        self.test_dtype = test_dtype
        decoders = [Decoder(**decoder or {}) for _ in ([0] if shared_decoder else tasks)]
        width, heads = decoders[0].width, decoders[0].heads
        self.tasks: Any = nn.ModuleDict()
        for name, settings in tasks.items():
            if not name.isidentifier() or hasattr(self.tasks, name):
                raise UserError(f"A task cannot be called {name!r}: rename it, in letters and _")
            self.tasks[name] = Task(width, heads, **settings)
        image_width = text_width = 0
        if any(task.image for task in self.tasks.values()):
            self.backbone = MODELS.build(backbone).to(memory_format=torch.channels_last)
            channels, stride = _last_map(self.backbone)
            self.image_encoder = ImageEncoder(channels, stride, width, **image_encoder or {})
            image_width = self.image_encoder.width
        if any(task.texts for task in self.tasks.values()):
            self.text_encoder = TextEncoder(width, **text_encoder or {})
            text_width = self.text_encoder.width
        if shared_decoder:
            self.decoder = decoders[0]
            xavier(self.decoder)
        for index, name in enumerate(self.tasks):
            task: Any = self.tasks[name]
            task.decoder = None if shared_decoder else decoders[index]
            if task_vectors:
                task.add_vectors(image_width, text_width)

    @property
    def bbox_head(self) -> Any:
        """The first detection task's head, if there is one."""
        return next((task.head for task in self.tasks.values() if task.detects), None)

    def task_of(self, sample: DetDataSample | None = None) -> str:
        """The sample's task. Without one: the only task or, for no text, the first that detects."""
        name = None if sample is None else sample.get("task")
        if name is None:
            has_text = sample is not None and isinstance(sample.get("text"), tuple)
            fitting = [key for key, task in self.tasks.items() if task.detects and not has_text]
            name = next(iter(self.tasks if len(self.tasks) == 1 else fitting), None)
        check_choice("task", name, list(self.tasks))
        return str(name)

    def extract_feat(self, batch_inputs: Tensor) -> tuple[Tensor, ...]:
        return self.backbone(batch_inputs.contiguous(memory_format=torch.channels_last))

    def tokenise(self, name: str, samples: Sequence[Sequence[str] | str | None]) -> Tokens:
        """Each sample's texts as a task's tokens, on the model's device."""
        task, encoder = self.tasks[name], self.text_encoder
        texts = [(one,) if isinstance(one, str) else one or () for one in samples]
        if wrong := {len(one) for one in texts} - {task.texts}:
            wanted = ("one text", "two texts")[task.texts - 1]
            raise UserError(f"The task {name} takes {wanted}, and was given {wrong.pop()}")
        tokens = encoder.tokeniser(texts, min(task.max_tokens, encoder.max_tokens))
        return Tokens(*(part.to(encoder.vocabulary.device) for part in tokens))

    def decode(self, name: str, queries: Queries, memories: Sequence[Memory]) -> Tensor:
        """The decoder's states, (L, N, Q, D). Every task's input and output pass through here.

        L is 1 but for the auxiliary losses of detection.
        """
        task = self.tasks[name]
        return (task.decoder or self.decoder)(queries, memories, self.training and task.detects)

    def states(
        self,
        name: str,
        images: Tensor | None,
        tokens: Tokens | None,
        pixels: Tensor | None = None,
        rows: Tensor | None = None,
    ) -> tuple[Tensor, dict]:
        """The decoder's states, and the keywords that the task's head takes with them.

        Args:
            images: (M, 3, height, width), normalised.
            pixels: (M, height, width), 0 on the padding and 1 elsewhere, if there is padding.
            rows: (N,), each text's image, if there is not one for each.
        """
        task, memories = self.tasks[name], []
        if task.image:
            if images is None:
                raise UserError(f"The task {name} needs an image")
            inside = torch.ones_like(images[:1, 0]).float() if pixels is None else pixels
            features = self.extract_feat(images)[-1]
            memory = self.image_encoder(features, inside, pixels is not None, task.image_vector)
            memories.append(memory._replace(rows=rows))
        if task.texts:
            memories.append(self.text_encoder(tokens, task.text_vector, task.every_token))
        states = self.decode(name, task.queries(memories), memories)
        return states, {"cells": memories[0].cells} if task.on_cells else {}

    def outputs(
        self,
        name: str,
        images: Tensor | None = None,
        tokens: Tokens | None = None,
        rows: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """A task's results for unpadded images, as its head's ``decode`` gives them. Traceable."""
        states, extras = self.states(name, images, tokens, rows=rows)
        return self.tasks[name].head.decode(states[-1], **extras)

    def _batch_states(self, images: Tensor | None, samples: SampleList) -> tuple[str, Tensor, dict]:
        names = {self.task_of(sample) for sample in samples or [None]}
        if len(names) > 1:
            raise UserError(f"A batch mixes the tasks {sorted(names)}: use UniT's batch samplers")
        name = names.pop()
        texts = [sample.get("text") for sample in samples]
        tokens = self.tokenise(name, texts) if self.tasks[name].texts else None
        return name, *self.states(name, images, tokens, _pixels(images, samples))

    def _forward(self, batch_inputs: Tensor, batch_data_samples: OptSampleList = None) -> Any:
        name, states, extras = self._batch_states(batch_inputs, batch_data_samples or [])
        return self.tasks[name].head(states, **extras)

    def loss(self, batch_inputs: Tensor | None, batch_data_samples: SampleList) -> dict:
        """The head's terms or, with several tasks, their sum under the task's name."""
        name, states, extras = self._batch_states(batch_inputs, batch_data_samples)
        losses = self.tasks[name].head.loss(states, batch_data_samples, **extras)
        return losses if len(self.tasks) == 1 else {f"loss_{name}": sum(losses.values())}

    def predict(
        self, batch_inputs: Tensor | None, batch_data_samples: SampleList, rescale: bool = True
    ) -> SampleList:
        """Adds ``pred_instances``, or ``pred_label`` and ``pred_scores``. No image is padded."""
        for name, samples, images, rows in self._groups(batch_inputs, batch_data_samples):
            task = self.tasks[name]
            if task.detects:
                states, extras = self.states(name, images, None)
                found = task.head.predict(states, samples, rescale, **extras)
                self.add_pred_to_datasample(samples, found)
                continue
            tokens = self.tokenise(name, [s.get("text") for s in samples]) if task.texts else None
            answers = self.outputs(name, images, tokens, rows)
            labels = answers["labels"].tolist()
            for sample, label, scores in zip(samples, labels, answers["scores"], strict=True):
                sample.pred_label, sample.pred_scores = label, scores
        return batch_data_samples

    def _groups(
        self, images: Tensor | None, samples: SampleList
    ) -> Iterator[tuple[str, SampleList, Tensor | None, Tensor | None]]:
        """The samples of one task and image size, their images, and each one's row of those."""
        groups = defaultdict(list)
        for index, sample in enumerate(samples):
            name = self.task_of(sample)
            shape = sample.img_shape[:2] if images is not None and self.tasks[name].image else ()
            groups[name, tuple(shape)].append((sample.get("image_row", index), sample))
        for (name, shape), members in groups.items():
            rows, group = (list(column) for column in zip(*members, strict=True))
            if images is None or not shape:
                yield name, group, None, None
                continue
            own = None
            if self.tasks[name].texts:
                distinct, own = torch.tensor(rows).unique(return_inverse=True)
                rows, own = distinct.tolist(), own.to(images.device)
            yield name, group, images[rows, :, : shape[0], : shape[1]], own


@torch.no_grad()
def _last_map(backbone: nn.Module) -> tuple[int, int]:
    """Its channels and stride."""
    backbone.eval()
    _, channels, side, _ = backbone(torch.zeros(1, 3, 64, 64))[-1].shape
    backbone.train()
    return channels, 64 // side


def _pixels(images: Tensor | None, samples: SampleList) -> Tensor | None:
    """0 on the padding and 1 elsewhere. None without padding, for attention needs no mask then."""
    if images is None or all(tuple(s.img_shape[:2]) == images.shape[-2:] for s in samples):
        return None
    pixels = torch.zeros_like(images[:, 0], dtype=torch.float32)
    for row, sample in zip(pixels, samples, strict=True):
        row[: sample.img_shape[0], : sample.img_shape[1]] = 1
    return pixels
