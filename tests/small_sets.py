"""Generated data sets of other kinds than the demo's, in YOLO layout."""

import cv2
import numpy as np

LETTERS = "AHMOTUVWXY8+"  # each is its own mirror image

# Image sides, object height as a share of the short side, objects per image, classes.
KINDS = {
    "one-large": dict(sides=(480, 640), heights=(0.5, 0.85), objects=(1, 1), classes=3),
    "dozen-small": dict(sides=(600, 640), heights=(0.03, 0.06), objects=(4, 12), classes=12),
    "mixed-sizes": dict(sides=(160, 1400), heights=(0.1, 0.5), objects=(0, 4), classes=4),
}


def write_letters(folder, kind, counts=(("train", 200), ("val", 60)), seed=0):
    rng = np.random.default_rng(seed)
    for split, count in counts:
        for name in ("images", "labels"):
            (folder / name / split).mkdir(parents=True)
        for index in range(count):
            image, rows = _scene(rng, **KINDS[kind])
            cv2.imwrite(str(folder / "images" / split / f"{index}.jpg"), image)
            (folder / "labels" / split / f"{index}.txt").write_text("\n".join(rows))
    (folder / "classes.txt").write_text("\n".join(LETTERS[: KINDS[kind]["classes"]]))
    return folder


def _glyph(letter, height, rng):
    canvas = np.zeros((200, 200), np.uint8)
    cv2.putText(canvas, letter, (40, 150), cv2.FONT_HERSHEY_SIMPLEX, 4, 255, 10)
    turn = cv2.getRotationMatrix2D((100, 100), rng.uniform(-15, 15), 1)
    canvas = cv2.warpAffine(canvas, turn, (200, 200))
    x, y, w, h = cv2.boundingRect(canvas)
    size = round(height * min(w / h, 1.1) * rng.uniform(0.8, 1)), height
    return cv2.resize(canvas[y : y + h, x : x + w], size, interpolation=cv2.INTER_AREA) / 255


def _scene(rng, sides, heights, objects, classes):
    width, height = rng.integers(*sides, 2).tolist()
    image = cv2.resize(rng.integers(0, 150, (24, 24, 3), dtype=np.uint8), (width, height))
    taken = np.zeros((height, width), bool)
    rows = []
    for _ in range(rng.integers(objects[0], objects[1] + 1)):
        label = rng.integers(classes)
        alpha = _glyph(LETTERS[label], round(rng.uniform(*heights) * min(width, height)), rng)
        h, w = alpha.shape
        y, x = rng.integers(height - h), rng.integers(width - w)
        window = np.s_[y : y + h, x : x + w]
        if not taken[window].any():
            taken[window] = True
            ink = rng.integers(130, 256, 3)
            image[window] = image[window] + alpha[..., None] * (ink - image[window])
            centre = f"{(x + w / 2) / width} {(y + h / 2) / height}"
            rows.append(f"{label} {centre} {w / width} {h / height}")
    return image, rows
