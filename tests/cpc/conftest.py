import cv2
import numpy as np
import pytest

from commands import result


@pytest.fixture(scope="session")
def stripes(tmp_path_factory):
    """Three classes of stripes in random colours, by their direction: SPLIT/CLASS/N.png."""
    folder, random = tmp_path_factory.mktemp("data") / "rayé 1", np.random.default_rng(0)
    down, across = np.mgrid[:32, :32]
    for split, count in (("train", 40), ("test", 10)):
        for name, phase in (("upright", across), ("level", down), ("crossed", None)):
            (folder / split / name).mkdir(parents=True)
            for number in range(count):
                rate, shift = random.uniform(0.5, 1.5), random.uniform(0, 6)
                phases = (across, down) if phase is None else (phase,)
                wave = np.prod([np.sin(rate * one + shift) for one in phases], axis=0)
                image = random.uniform(80, 170, 3) + 70 * wave[..., None]
                encoded = cv2.imencode(".png", image.astype(np.uint8))[1]
                (folder / split / name / f"{number}.png").write_bytes(encoded.tobytes())
    return folder


@pytest.fixture(scope="session")
def pretrained(stripes, tmp_path_factory):
    """The result of a short `mmunified train cpc-lite` on `stripes`."""
    out = tmp_path_factory.mktemp("encoder")
    return result(
        "train", "cpc-lite", "--data", stripes, "--out", out, "--epochs", 6, "--batch-size", 12
    )
