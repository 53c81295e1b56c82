"""Runs the GPU tests and benchmarks on a machine with no network, and writes a table.

    python tools/gpu_check.py fetch                    # with a network: fills .gpu-wheels
    python tools/gpu_check.py tests learn --out OUT    # on the GPU machine, from the checkout

That machine needs PyTorch, torchvision, timm, transformers, numba, OpenCV, matplotlib, SciPy,
psutil, ninja, pytest and hypothesis, and nvcc for the "ops" stage. The rest is installed into
.venv-gpu, on top of its Python. Each stage is stopped after nine minutes; a benchmark's goes on
with its trained weights if it is run again. Without a GPU the stages run on the CPU, and the table
says so.
"""

import argparse
import json
import os
import site
import subprocess
import sys
import time
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WHEELS, ENVIRONMENT = ROOT / ".gpu-wheels", ROOT / ".venv-gpu"
PYTHON = ENVIRONMENT / "bin" / "python"
PACKAGES = [
    *("mmdet==3.3.0", "mmcv-lite==2.1.0", "mmengine<0.11", "setuptools>=77,<81", "hotcoco"),
    *("addict", "yapf", "platformdirs", "termcolor", "terminaltables", "pycocotools", "shapely"),
    *("rich", "markdown-it-py", "mdurl", "pygments", "six", "pytest-timeout", "simplejpeg"),
    *("pytest-xdist", "execnet"),
]
STAGE_SECONDS = 540

CLI = ["-m", "_mmunified_cli"]
PYTEST = ["-m", "pytest", "-q", "--numprocesses", "4"]
BENCHMARK = ["tools/benchmark.py", "--offline", "--data", "{data}", "--out", "{out}/benchmark"]
# Each stage's commands, as arguments of Python. {out} and {data} are the options.
STAGES = {
    "tests": [[*PYTEST, "-m", "gpu"], [*PYTEST, "tests/workflows/test_train.py"]],
    "learn": [[*CLI, "demo", "--out", "{out}/demo"]],
    "yolor": [[*BENCHMARK, "yolor-csp", "yolor-p6", "yolor-training"]],
    "regions": [[*BENCHMARK, "multipath", "vgg16", "multipath-training"]],
    "unit": [[*BENCHMARK, "detr", "detr-training"]],
    "cpc": [[*BENCHMARK, "cpc-training"]],
    "ops": [[*CLI, "build-ops"], [*CLI, "info"], [*PYTEST, "tests/ops"], [*PYTEST, "-m", "gpu"]],
}


def fetch(python_version: str) -> None:
    pip = [sys.executable, "-m", "pip"]
    target = ["--only-binary=:all:", "--python-version", python_version]
    for platform in ("manylinux_2_28_x86_64", "manylinux_2_17_x86_64", "manylinux2014_x86_64"):
        target += ["--platform", platform]
    subprocess.run([*pip, "download", "--no-deps", *target, "-d", WHEELS, *PACKAGES], check=True)
    # Only its start-up hook is used: the stages import the checkout.
    subprocess.run([*pip, "wheel", "--no-deps", "-w", WHEELS, ROOT], check=True)


def install() -> None:
    if not any(WHEELS.glob("*.whl")):
        sys.exit(
            f"{WHEELS} is empty: run the fetch stage where there is a network, and copy it here"
        )
    venv.create(ENVIRONMENT, symlinks=True)
    (packages,) = ENVIRONMENT.glob("lib/python*/site-packages")
    # Unlike system_site_packages, this also works when this Python is itself a virtual environment.
    (packages / "_base.pth").write_text("\n".join(site.getsitepackages()))
    options = ["--quiet", "--no-index", "--no-deps", "--ignore-installed"]
    subprocess.run([PYTHON, "-m", "pip", "install", *options, *WHEELS.glob("*.whl")], check=True)


def python(arguments: list[str], timeout: float) -> subprocess.CompletedProcess:
    env = {**os.environ, "PYTHONPATH": str(ROOT), "MMUNIFIED_OPS_DIR": str(ENVIRONMENT / "ops")}
    command = ["timeout", str(max(1, round(timeout))), PYTHON, *arguments]
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)


def run_stage(stage: str, out: Path, data: Path) -> tuple[bool, float, str]:
    """Whether it passed, its seconds, and the ends of its commands' output."""
    start, passed, tails = time.monotonic(), True, []
    with (out / f"{stage}.log").open("w") as log:
        for command in STAGES[stage]:
            left = STAGE_SECONDS - (time.monotonic() - start)
            done = python([word.format(out=out, data=data) for word in command], left)
            log.write(done.stderr + done.stdout)
            passed &= done.returncode == 0
            tails += (done.stdout or done.stderr).splitlines()[-16:]
    return passed, time.monotonic() - start, "\n".join(tails)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("stages", nargs="+", choices=["fetch", *STAGES])
    parser.add_argument("--out", type=Path, default=ROOT / "work_dirs" / "gpu_check")
    parser.add_argument("--data", type=Path, default="data/bccd", help="for the benchmarks")
    parser.add_argument("--python-version", default="3.12", help="of the GPU machine, for fetch")
    arguments = parser.parse_args()
    if "fetch" in arguments.stages:
        fetch(arguments.python_version)
    stages = [stage for stage in arguments.stages if stage != "fetch"]
    if not stages:
        return
    install()
    out = arguments.out.absolute()
    out.mkdir(parents=True, exist_ok=True)
    found = python([*CLI, "info", "--json"], 120)
    if found.returncode:
        sys.exit(found.stderr)
    info = json.loads(found.stdout)
    device = f"{info['gpus'] or 'No GPU'}, PyTorch {info['versions']['torch']}"
    table, details, failed = (
        [f"{device}\n", "| Stage | Result | Seconds |", "|---|---|---|"],
        [],
        False,
    )
    for stage in stages:
        passed, seconds, output = run_stage(stage, out, arguments.data.absolute())
        failed |= not passed
        table.append(f"| {stage} | {'passed' if passed else 'FAILED'} | {seconds:.0f} |")
        details.append(f"\n## {stage}\n\n```\n{output}\n```")
        (out / "gpu_check.md").write_text("\n".join(table + details) + "\n")
    print("\n".join(table + details))
    sys.exit(failed)


if __name__ == "__main__":
    main()
