"""`mmunified predict`: what a checkpoint finds in images and videos, as files and pictures."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import numpy as np
from tqdm import tqdm

from mmunified.data.images import read_image
from mmunified.data.proposal_files import Proposals, read_proposals
from mmunified.data.proposal_matching import Named, match_proposals
from mmunified.deploy.predictor import DEFAULT_SCORE, Predictor, load
from mmunified.engine.progress import say
from mmunified.errors import UserError, check_choice, listing, printable
from mmunified.workflows.prediction import outputs
from mmunified.workflows.prediction.coco_ids import CocoIds
from mmunified.workflows.prediction.outputs import Frame
from mmunified.workflows.prediction.sources import Source, find_sources
from mmunified.workflows.prediction.video import VideoReader
from mmunified.workflows.writing import JsonList

_SHOWN_ANSWERS = 20  # The file has them all.


def predict(
    checkpoint: str | Path,
    inputs: Sequence[str | Path] = (),
    out: str | Path = "predict-output",
    score: float = DEFAULT_SCORE,
    batch_size: int = 8,
    tile: int | None = None,
    formats: Sequence[str] = (),
    annotations: str | Path | None = None,
    pictures: bool = True,
    proposals: str | Path | None = None,
    cfg_options: dict | None = None,
    task: str | None = None,
    text: Sequence[str] | str = (),
) -> dict:
    """Writes ``predictions.json`` and, in the inputs' own folder structure, a picture of each.

    An unreadable file is listed under ``failed``, and the rest go on.

    Args:
        inputs: Images, videos, folders and glob patterns.
        tile: As for ``Predictor``.
        formats: Also writes these: "coco", "yolo".
        annotations: Writes COCO results with the ids of this COCO file.
        proposals: A proposal file that names the images.
        task, text: A UniT's task, and the one or two texts that go with each image, or alone.
    """
    out = Path(out)
    for name in formats:
        check_choice("format", name, outputs.FORMATS)
    formats = [*formats, "coco"] if annotations else formats
    asked = [(text,) if isinstance(text, str) else tuple(text)] if text else None
    if asked and not inputs:
        result = load(checkpoint, cfg_options=cfg_options)(score=score, task=task, text=asked)[0]
        return _write_answer(out, asked[0], result)
    sources = find_sources(inputs, out)
    outputs.refuse_overwriting(out, sources if pictures else [], formats)
    given = _proposals_by_path(Path(proposals), sources) if proposals else None
    predictor = load(checkpoint, cfg_options=cfg_options).for_task(task, True, bool(asked))
    ids = _coco_ids(predictor, sources, annotations) if "coco" in formats else None

    failed: list[dict] = []
    counts = dict.fromkeys(("images", "videos", "frames", "tiled", "detections"), 0)
    files: list[outputs.Output] = []
    answers: list[dict] = []
    pending: deque[Frame] = deque()
    waiting: deque[Proposals] = deque()

    def images() -> Iterator[np.ndarray]:
        advise = tile is None and not given
        for frame in _readable_frames(sources, failed):
            if advise and (side := predictor.suggested_tile(frame.image)):
                advise = False
                say(
                    f"{frame.source.path} is far larger than the images that this model knows. "
                    f"--tile {side} finds small objects in it; --tile 0 looks only at the whole."
                )
            pending.append(frame)
            if given:
                waiting.append(given[frame.source.path])
            yield frame.image

    with ExitStack() as stack:
        in_turn = (waiting.popleft() for _ in count()) if given else None
        for result in predictor.stream(images(), score, batch_size, tile, in_turn, text=asked):
            # Not before the first result: a run that fails at once leaves an earlier one whole.
            files = files or _open_outputs(stack, out, predictor.classes, pictures, ids, formats)
            frame = pending.popleft()
            for file in files:
                file.add(frame, result)
            counts["images" if frame.number is None else "frames"] += 1
            counts["videos"] += frame.number == 0
            counts["tiled"] += "tile" in result
            counts["detections"] += len(result["detections"])
            if "answer" in result and len(answers) < _SHOWN_ANSWERS:
                answers.append({"file": str(frame.source.path), **result})
    if not files:
        raise UserError("None of the inputs is a readable image or video")
    paths = {name: str(path) for file in files for name, path in file.paths.items()}
    return {**counts, **paths, "failed": failed} | ({"answers": answers} if answers else {})


def _write_answer(out: Path, text: Sequence[str], result: dict) -> dict:
    file, entry = JsonList(out / outputs.LISTING), {"file": None, "text": list(text), **result}
    file.extend([entry])
    return {"answers": [entry], "predictions": str(file.path)}


def _proposals_by_path(file: Path, sources: list[Source]) -> dict[Path, Proposals]:
    paths = [source.path for source in sources]
    found = match_proposals(read_proposals(file), [Named(path) for path in paths])
    return dict(zip(paths, found, strict=True))


def _coco_ids(
    predictor: Predictor, sources: list[Source], annotations: str | Path | None
) -> CocoIds:
    if not annotations:
        trained_with = predictor.dataset_meta.get("category_ids")
        return CocoIds.by_convention(sources, predictor.classes, trained_with)
    ids = CocoIds.from_file(Path(annotations), sources, predictor.classes)
    unlisted = [str(source.name) for source in sources if source.path not in (ids.images or ())]
    for names in (unlisted, [name for name in predictor.classes if name not in ids.categories]):
        if names:
            say(f"Not in {annotations}, so not in the COCO results: {listing(names)}")
    return ids


def _open_outputs(
    stack: ExitStack,
    out: Path,
    classes: Sequence[str],
    pictures: bool,
    ids: CocoIds | None,
    formats: Sequence[str],
) -> list[outputs.Output]:
    files: list[outputs.Output] = [outputs.Listing(out)]
    if pictures:
        files.append(outputs.Pictures(out, classes))
    if ids:
        files.append(outputs.CocoResults(out, ids))
    if "yolo" in formats:
        files.append(outputs.YoloLabels(out, classes))
    for file in files:
        stack.callback(file.close)
    return files


def _readable_frames(sources: list[Source], failed: list[dict]) -> Iterator[Frame]:
    for source in tqdm(sources, "predict", unit="file", disable=None):
        try:
            if source.is_video:
                video = VideoReader(source.path)
                name = printable(source.path.name)
                bar = tqdm(video, name, video.length, False, unit="frame", disable=None)
                for number, (image, seconds) in enumerate(bar):
                    yield Frame(source, image, number, seconds, video.rate)
            else:
                yield Frame(source, read_image(source.path))
        except UserError as error:
            failed.append({"file": str(source.path), "error": str(error)})
            say(str(error))
