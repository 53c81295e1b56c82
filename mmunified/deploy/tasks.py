"""What a model can be asked. Only UniT has more than one task, or reads text."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from mmdet.models import BaseDetector

from mmunified.errors import UserError, check_choice, listing
from mmunified.unit import UniT

Text = str | Sequence[str] | Sequence[Sequence[str]]


class Task(NamedTuple):
    """``classes`` name objects or answers. ``texts`` is how many it reads: 0, 1 or 2."""

    name: str
    classes: tuple[str, ...]
    attributes: tuple[str, ...] = ()
    detects: bool = True
    image: bool = True
    texts: int = 0


def tasks_of(model: Any, classes: tuple[str, ...]) -> list[Task]:
    if isinstance(model, UniT):
        return [
            Task(name, one.classes or classes, one.attributes, one.detects, one.image, one.texts)
            for name, one in model.tasks.items()
        ]
    detects = isinstance(model, BaseDetector)
    return [Task("detection" if detects else "embedding", classes, detects=detects)]


def named_task(tasks: Sequence[Task], name: str | None) -> Task:
    """With no name, the only one."""
    names = [task.name for task in tasks]
    if name is None and len(tasks) > 1:
        raise UserError(f"This model has several tasks: give --task, one of {listing(names)}")
    check_choice("task", name or names[0], names)
    return tasks[names.index(name or names[0])]


def task_for(tasks: Sequence[Task], name: str | None, has_image: bool, has_text: bool) -> Task:
    """With no name, the only task that takes such input, or else the first of them that detects."""
    fitting = [task for task in tasks if (task.image, task.texts > 0) == (has_image, has_text)]
    obvious = fitting if len(fitting) == 1 else [task for task in fitting if task.detects]
    task = obvious[0] if obvious and name is None else named_task(tasks, name)
    if task not in fitting:
        raise UserError(f"The task {task.name} takes {_inputs(task)}")
    return task


def _inputs(task: Task) -> str:
    texts = ("no text", "one text (--text)", "two texts (--text FIRST SECOND)")[task.texts]
    return f"{'an' if task.image else 'no'} image and {texts}"


def is_one_text(text: Text | None, task: Task) -> bool:
    """Whether ``text`` is one sample's, and not a list with one for each."""
    if text is None or isinstance(text, str):
        return True
    return task.texts == 2 and len(text) > 0 and isinstance(text[0], str)


def text_rows(text: Text, task: Task) -> list[tuple[str, ...]]:
    """Each sample's one or two strings."""
    samples: Any = [text] if is_one_text(text, task) else text
    rows = [tuple(one) if isinstance(one, list | tuple) else (one,) for one in samples]
    if any(len(row) != task.texts or not all(isinstance(s, str) for s in row) for row in rows):
        raise UserError(f"The task {task.name} takes {_inputs(task)}")
    return rows
