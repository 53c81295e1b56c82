"""What an export says about itself, as JSON that is stored with it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from mmunified.deploy.tasks import Task
from mmunified.errors import UserError
from mmunified.host.safe_settings import check_types, confined

KEY = "mmunified"  # in a file's own metadata
VERSION = 1


@dataclass(frozen=True)
class Description:
    """
    Attributes:
        task: With ``classes`` and ``attributes``, the fields of a ``Task``.
        input_side: The side at which the network sees a large square image.
        tokeniser: BERT's ``max_tokens``, and the arguments of its ``Tokeniser``.
        dataset_meta: The training data's ``category_ids`` and ``image_side``.
        evaluator, split_seed, trained_on: What `mmunified test` needs to score it as its
            checkpoint. The last holds checksums of the training images.
    """

    model: str
    task: Task
    inputs: list[str]
    outputs: list[str]
    input_side: int = 0
    tokeniser: dict = field(default_factory=dict)
    dataset_meta: dict = field(default_factory=dict)
    evaluator: list[dict] = field(default_factory=list)
    split_seed: int = 0
    trained_on: list[int] = field(default_factory=list)

    def to_json(self) -> str:
        task = self.task._asdict()
        names = {key: task.pop(key) for key in ("classes", "attributes")}
        return json.dumps({"version": VERSION, **names, **asdict(self), "task": task})

    @classmethod
    def from_json(cls, text: str | None, path: Path) -> "Description":
        if text is None:
            raise UserError(f"{path} was not made by `mmunified export`: export its checkpoint")
        try:
            fields = dict(json.loads(text))
            if fields.pop("version") > VERSION:
                raise UserError(f"{path} was written by a newer mmunified: upgrade to read it")
            names = {key: tuple(map(str, fields.pop(key))) for key in ("classes", "attributes")}
            fields["evaluator"] = confined(fields.get("evaluator", []))
            description = cls(**{**fields, "task": Task(**fields["task"] | names)})
        except UserError:
            raise
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise UserError(f"The description in {path} is damaged: export it again") from error
        check_types(description.evaluator)
        return description
