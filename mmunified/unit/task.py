"""What belongs to one task alone."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models import DETRHead
from mmdet.registry import MODELS
from torch import nn

from mmunified.errors import UserError, check_choice
from mmunified.unit.queries import CellQueries, LearnedQueries
from mmunified.unit.transformer import Decoder


class Task(nn.Module):
    """A task's queries, head, task vectors and, if it has its own, decoder.

    Args:
        width, heads: The decoder's.
        head: A ``UniTDetectionHead`` or a ``UniTAnswerHead``.
        queries: How many are learned or, for detection, "cells" for one on each cell of the image.
        image: Whether the task reads an image.
        texts: How many texts it reads: 0, 1 or 2.
        max_tokens: Longer texts are cut.
        every_token: The decoder reads all of the text's tokens, and not only ``[CLS]``.
        from_text: The queries start from ``[CLS]``, and not from zero.
        classes, attributes: The names of the outputs. Training stores the data's.
    """

    image_vector: nn.Parameter | None
    text_vector: nn.Parameter | None
    decoder: Decoder | None

    def __init__(
        self,
        width: int,
        heads: int,
        head: dict,
        queries: int | str = 25,
        image: bool = True,
        texts: int = 0,
        max_tokens: int = 128,
        every_token: bool = False,
        from_text: bool = False,
        classes: Sequence[str] = (),
        attributes: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.head: Any = MODELS.build({"embed_dims": width, **head})
        self.detects, self.on_cells = isinstance(self.head, DETRHead), queries == "cells"
        check_choice("texts", texts, (0,) if self.detects else (0, 1, 2) if image else (1, 2))
        if not (self.on_cells and self.detects or isinstance(queries, int) and queries > 0):
            raise UserError(f"queries={queries!r}: give a count or, for detection, 'cells'")
        self.queries = (
            CellQueries(width, heads)
            if self.on_cells
            else LearnedQueries(int(queries), width, from_text and texts > 0)
        )
        self.image, self.texts = image or self.detects, texts
        self.max_tokens, self.every_token = max_tokens, every_token
        self.classes, self.attributes = tuple(classes), tuple(attributes)
        self.image_vector = self.text_vector = self.decoder = None

    def add_vectors(self, image_width: int, text_width: int) -> None:
        if self.image:
            self.image_vector = nn.Parameter(torch.randn(image_width))
        if self.texts:
            self.text_vector = nn.Parameter(torch.randn(text_width))
