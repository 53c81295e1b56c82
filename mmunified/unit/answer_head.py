"""One answer for a text, a pair of texts, or an image with a text."""

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from mmdet.structures import SampleList
from torch import Tensor, nn

from mmunified.engine.class_layout import ClassLayout


@MODELS.register_module()
class UniTAnswerHead(nn.Module):
    """Classifies the last layer's first query.

    Args:
        num_answers: C.
        soft: VQA's form. Training reads ``gt_scores``, (C,), with a sigmoid for each answer, and
            answer 0 is "<unk>", which is never given. Otherwise it reads ``gt_label``.
    """

    def __init__(
        self, num_answers: int, embed_dims: int = 768, soft: bool = False, dropout: float = 0.1
    ) -> None:
        super().__init__()
        self.num_answers, self.soft = num_answers, soft
        self.dropout, self.hidden = nn.Dropout(dropout), nn.Linear(embed_dims, embed_dims)
        self.norm = nn.LayerNorm(embed_dims, eps=1e-12)
        self.output = nn.Linear(embed_dims, num_answers)

    def class_layouts(self) -> dict[str, ClassLayout]:
        return {"output": ClassLayout()}

    def forward(self, hidden_states: Tensor) -> Tensor:
        """Logits, (..., N, C), from (..., N, Q, D)."""
        with torch.autocast(hidden_states.device.type, enabled=False):
            first = self.dropout(hidden_states[..., 0, :].float())
            return self.output(self.norm(F.gelu(self.hidden(first))))

    def loss(self, hidden_states: Tensor, samples: SampleList) -> dict[str, Tensor]:
        logits = self(hidden_states[-1])
        if self.soft:
            targets = torch.stack([sample.gt_scores for sample in samples])
            total = F.binary_cross_entropy_with_logits(logits, targets, reduction="sum")
            return {"loss_answer": total / len(logits)}
        labels = torch.tensor([sample.gt_label for sample in samples], device=logits.device)
        return {"loss_answer": F.cross_entropy(logits, labels)}

    def decode(self, states: Tensor) -> dict[str, Tensor]:
        """``scores``, (N, C) from 0 to 1, and the best answers' ``labels``, (N,)."""
        logits = self(states)
        if self.soft:
            scores = F.pad(logits[:, 1:].sigmoid(), (1, 0))
            return {"scores": scores, "labels": logits[:, 1:].argmax(1) + 1}
        return {"scores": logits.softmax(1), "labels": logits.argmax(1)}
