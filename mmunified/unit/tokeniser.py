"""BERT's tokenisation, from a list of tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mmunified.errors import UserError

MAX_CHARACTERS = 100_000  # of one text


class Tokens(NamedTuple):
    """Texts padded to the longest, each field (N, S) of integers."""

    ids: Tensor
    segments: Tensor
    mask: Tensor  # 0 for padding


def kept_lengths(first: int, second: int, room: int) -> tuple[int, int]:
    """What is left after dropping from the longer text, or the second of equals, until both fit."""
    kept = min(first, max(room - second, (room + 1) // 2))
    return kept, min(second, room - kept)


class Tokeniser:
    """WordPiece. A "[SEP]" that someone types is text like any other."""

    def __init__(
        self,
        vocabulary: Sequence[str],
        lower_case: bool = True,
        strip_accents: bool | None = None,
        split_chinese: bool = True,
    ) -> None:
        import tokenizers

        ids = {token: index for index, token in enumerate(vocabulary)}
        if not {"[CLS]", "[SEP]", "[UNK]"} <= ids.keys():
            raise UserError(
                "The model has no BERT vocabulary: load its checkpoint, or remove "
                "model.text_encoder.architecture so that the vocabulary is read from its name"
            )
        self._start, self._separator = ids["[CLS]"], ids["[SEP]"]
        self._pieces = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token="[UNK]"))
        self._pieces.normalizer = tokenizers.normalizers.BertNormalizer(
            handle_chinese_chars=split_chinese, strip_accents=strip_accents, lowercase=lower_case
        )
        self._pieces.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()

    def __call__(self, samples: Sequence[Sequence[str]], max_tokens: int) -> Tokens:
        """``[CLS] a [SEP]`` or ``[CLS] a [SEP] b [SEP]`` for each sample of one or two texts."""
        rows = [self._encode(texts, max_tokens) for texts in samples]
        longest = max(len(first) + len(second) for first, second in rows)
        ids = torch.tensor([[*a, *b, *[0] * (longest - len(a) - len(b))] for a, b in rows])
        ends = torch.tensor([(len(a), len(a) + len(b)) for a, b in rows])
        in_first, inside = (torch.arange(longest) < end[:, None] for end in ends.T)
        return Tokens(ids, (inside & ~in_first).long(), inside.long())

    def _encode(self, texts: Sequence[str], max_tokens: int) -> tuple[list[int], list[int]]:
        first, second = (*map(self._split, texts), [])[:2]
        a, b = kept_lengths(len(first), len(second), max_tokens - 1 - len(texts))
        tail = [*second[:b], self._separator] if len(texts) == 2 else []
        return [self._start, *first[:a], self._separator], tail

    def _split(self, text: str) -> list[int]:
        if len(text) > MAX_CHARACTERS:
            raise UserError(
                f"The text {text[:30]!r}... is over the limit of {MAX_CHARACTERS:,} characters: "
                "shorten it"
            )
        return self._pieces.encode(text.encode(errors="ignore").decode()).ids  # lone surrogates
