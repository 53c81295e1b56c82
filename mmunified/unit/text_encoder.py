"""From text to the decoder's memory, through BERT."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmunified.errors import UserError, naming_failed_download
from mmunified.unit.image_encoder import with_first
from mmunified.unit.tokeniser import Tokeniser, Tokens
from mmunified.unit.transformer import Memory

BERT_BASE = "google-bert/bert-base-uncased"
_BERT_SETTINGS = (
    *("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads"),
    *("intermediate_size", "hidden_act", "max_position_embeddings", "type_vocab_size"),
    *("hidden_dropout_prob", "attention_probs_dropout_prob", "layer_norm_eps"),
)
_SPELLING_SETTINGS = ("lower_case", "strip_accents", "split_chinese")
_BYTES_PER_TOKEN = 24  # English takes 8, and Cyrillic 15.


@contextmanager
def _fetching(name: str) -> Iterator[None]:
    """Also silences transformers' report that the pretraining heads went unused."""
    from transformers import logging

    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with naming_failed_download(name):
            yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


def read_bert(name: str) -> tuple[dict[str, Any], list[str]]:
    """The architecture and the vocabulary of a BERT on the hub or in a folder."""
    from transformers import BertConfig, BertTokenizer

    with _fetching(name):
        settings, _ = BertConfig.get_config_dict(name)
        if not settings or settings.get("model_type", "bert") != "bert":
            raise UserError(f"{name} is not a BERT: change model.text_encoder.name")
        tokeniser = BertTokenizer.from_pretrained(name)
    ids = tokeniser.get_vocab()
    tokens = [""] * (max(ids.values()) + 1)  # A line that vocab.txt repeats leaves a gap.
    for token, index in ids.items():
        tokens[index] = token
    options = tokeniser.init_kwargs
    spelling = {
        "lower_case": tokeniser.do_lower_case,
        "strip_accents": options.get("strip_accents"),
        "split_chinese": options.get("tokenize_chinese_chars", True),
    }
    architecture = {key: settings[key] for key in _BERT_SETTINGS if key in settings}
    return {**architecture, **spelling}, tokens


def vocabulary_tensor(tokens: Sequence[str], vocab_size: int) -> Tensor:
    """The tokens as lines of UTF-8, padded with zeros to a length that the architecture gives."""
    text, size = "\n".join(tokens).encode(), _BYTES_PER_TOKEN * vocab_size
    if len(text) > size or len(tokens) > vocab_size:
        raise UserError("BERT's vocabulary is larger than its vocab_size allows: use another BERT")
    return torch.frombuffer(bytearray(text.ljust(size, b"\0")), dtype=torch.uint8)


class TextEncoder(nn.Module):
    """BERT, with a task vector in front of its embeddings. The vocabulary is in the state dict.

    Args:
        out_width: The decoder's width.
        name: Any BERT, by hub name or folder.
        pretrained: Whether training starts from the weights of ``name``.
        architecture: BERT's and the ``Tokeniser``'s settings. Checkpoints hold them, and with them
            building reads nothing from ``name``.
    """

    vocabulary: Tensor

    def __init__(
        self,
        out_width: int,
        name: str = BERT_BASE,
        pretrained: bool = True,
        architecture: dict | None = None,
    ) -> None:
        from transformers import BertConfig, BertModel  # Detection alone does not pay for this.

        super().__init__()
        self.name, self.pretrained = name, pretrained
        found, tokens = (architecture, []) if architecture else read_bert(name)
        self.architecture: dict[str, Any] = dict(found)
        settings = {k: v for k, v in self.architecture.items() if k in _BERT_SETTINGS}
        self.spelling = {k: v for k, v in self.architecture.items() if k in _SPELLING_SETTINGS}
        settings["attn_implementation"] = "sdpa"
        config = BertConfig(**settings)
        bert: Any = BertModel(config, add_pooling_layer=False)
        bert.weight_decay = False  # MuonAdamW then gives it to AdamW, which suits it better.
        self.bert: Any = bert
        self.width, self.max_tokens = config.hidden_size, config.max_position_embeddings
        self.token_bridge = nn.Linear(self.width, out_width)
        self.position_bridge = nn.Linear(self.width, out_width)
        self.register_buffer("vocabulary", vocabulary_tensor(tokens, config.vocab_size))

    def init_weights(self) -> None:
        if self.pretrained:
            with _fetching(self.name):
                source = type(self.bert).from_pretrained(self.name, add_pooling_layer=False)
            self.bert.load_state_dict(source.state_dict())

    def _load_from_state_dict(self, *arguments: Any) -> None:
        vars(self).pop("tokeniser", None)  # The vocabulary may change.
        super()._load_from_state_dict(*arguments)

    def vocabulary_list(self) -> list[str]:
        text = self.vocabulary.cpu().numpy().tobytes().rstrip(b"\0")
        return text.decode(errors="replace").split("\n")

    @cached_property
    def tokeniser(self) -> Tokeniser:
        return Tokeniser(self.vocabulary_list(), **self.spelling)

    def forward(self, tokens: Tokens, task_vector: Tensor | None, every_token: bool) -> Memory:
        """The memory of all tokens, or of ``[CLS]`` alone."""
        embeddings = self.bert.embeddings
        x, mask = embeddings(input_ids=tokens.ids, token_type_ids=tokens.segments), tokens.mask
        if task_vector is not None:
            x, mask = with_first(task_vector, x), F.pad(mask, (1, 0), value=1)
        x = self.bert.encoder(x, attention_mask=mask[:, None, None].bool())[0]
        x = x if task_vector is None else x[:, 1:]
        x = x if every_token else x[:, :1]
        position = self.position_bridge(embeddings.position_embeddings.weight[None, : x.shape[1]])
        valid = tokens.mask.bool() if every_token else None
        return Memory(self.token_bridge(x).float(), position.float(), valid)
