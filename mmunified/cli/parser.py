"""The command line's grammar. It is read before the package is imported, so it imports none of it.

An argument's name is that of its workflow's parameter. One that is not given is left out, so that
the workflow's default applies.
"""

import math
import re
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from collections.abc import Callable


def _number(kind: type, low: float, high: float = math.inf) -> Callable[[str], float]:
    def number(text: str) -> float:
        value = kind(text)
        if not low <= value <= high or math.isinf(value):
            wanted = f"at least {low}" if math.isinf(high) else f"between {low} and {high}"
            raise ArgumentTypeError(f"must be {wanted}")
        return value

    return number


def _device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:\d+)?", text):
        raise ArgumentTypeError("must be cpu, cuda or cuda:N")
    return text


_DATA_HELP = "a folder or an annotation file, in COCO, Pascal VOC or YOLO layout"
_MODEL_HELP = "a checkpoint, or an export of one"
_SHARED: dict[str, dict] = {
    "--device": dict(type=_device, help="cpu, cuda or cuda:N (default: a GPU if there is one)"),
    "--batch-size": dict(type=_number(int, 1), metavar="N", help="images per batch"),
    "--seed": dict(type=_number(int, 0, 2**32 - 1), metavar="N", help="random seed (default: 0)"),
    "--proposals": dict(metavar="FILE", help="a proposal file, for Fast R-CNN and MultiPath"),
    "--task": dict(metavar="NAME", help="a UniT's task, if it has several"),
    "--text": dict(action="extend", nargs="+", help="a UniT's question or sentence, or a pair"),
    "--score": dict(
        type=_number(float, 0, 1), metavar="T", help="the lowest score (default: 0.25)"
    ),
    "--size": dict(type=_number(int, 16, 4096), metavar="S", help="image long side"),
    "--cfg-options": dict(nargs="+", metavar="KEY=VALUE", help="config overrides, as in mmdet"),
}


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="mmunified", description="Train, test and run object detectors.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *shared: str) -> ArgumentParser:
        sub = commands.add_parser(
            name, help=summary, description=summary, argument_default=SUPPRESS
        )
        for flag in shared:
            sub.add_argument(flag, **_SHARED[flag])
        sub.add_argument("--json", action="store_true", help="print the result as one JSON object")
        return sub

    running = "--device", "--batch-size", "--proposals", "--cfg-options"
    demo = command("demo", "generate data, train, test and draw", "--device", "--seed")
    demo.add_argument("--out", help="the folder to work in (default: demo-output)")

    check = command("check", "report what a data set holds, and draw its labels")
    check.add_argument("source", metavar="DATA", help=_DATA_HELP)
    check.add_argument("--out", default="check-output", help="the picture's folder (%(default)s)")

    train = command("train", "train a model on your data", *running, "--seed", "--size")
    train.add_argument("model", metavar="MODEL", help="a name from `mmunified list`, or a config")
    train.add_argument("--data", required=True, help=f"{_DATA_HELP}; for CPC, any images")
    train.add_argument("--out", required=True, help="the folder for checkpoints and pictures")
    length = train.add_mutually_exclusive_group()
    length.add_argument("--epochs", type=_number(int, 1), metavar="N", help="the run's length")
    length.add_argument(
        "--minutes", type=_number(float, 0.01), metavar="M", help="as many epochs as fit in M"
    )
    origin = train.add_mutually_exclusive_group()
    origin.add_argument("--weights", metavar="W", help="start from this checkpoint")
    origin.add_argument("--scratch", action="store_true", help="use no pretrained weights")
    train.add_argument("--resume", action="store_true", help="go on with the run in OUT")

    test = command("test", "score a checkpoint, and report on its errors", *running, "--task")
    test.add_argument("checkpoint", metavar="CHECKPOINT", help=_MODEL_HELP)
    test.add_argument("--data", required=True, help=_DATA_HELP)
    test.add_argument(
        "--split", metavar="NAME", help="train, val, test or all (default: test, else val)"
    )
    test.add_argument(
        "--out", help="the report's .html file or folder (default: a new file beside CHECKPOINT)"
    )

    predict = command(
        "predict",
        "find objects in images and videos, or answer questions",
        *(*running, "--score", "--task", "--text"),
    )
    predict.add_argument("checkpoint", metavar="CHECKPOINT", help=_MODEL_HELP)
    # With nargs="*", argparse would refuse inputs that follow an option.
    predict.add_argument(
        "inputs", metavar="INPUT", nargs="+", help="images, videos, folders, globs; none for text"
    ).required = False
    predict.add_argument(
        "--out", help="the folder for pictures and predictions.json (default: predict-output)"
    )
    predict.add_argument(
        "--tile",
        type=_number(int, 0),
        metavar="SIZE",
        help="search in tiles of SIZE pixels; 0 for none (default: images over 8,192 pixels only)",
    )
    predict.add_argument(
        "--format",
        dest="formats",
        action="extend",
        nargs="+",
        choices=("coco", "yolo"),
        help="also write COCO results, YOLO text files or both",
    )
    predict.add_argument(
        "--annotations", metavar="FILE", help="write COCO results with the ids of this COCO file"
    )
    predict.add_argument(
        "--no-pictures", dest="pictures", action="store_false", help="draw no images or videos"
    )

    export = command(
        "export",
        "write a model for another runtime, and check it against PyTorch",
        *("--task", "--size", "--cfg-options"),
    )
    export.add_argument("checkpoint", metavar="CHECKPOINT")
    export.add_argument("--out", required=True, help="a .onnx, .xml or .engine file, or a folder")
    export.add_argument(
        "--format", choices=("onnx", "openvino", "tensorrt"), help="default: OUT's, else onnx"
    )
    export.add_argument("--data", help="your images, to check on and to calibrate --int8 with")
    export.add_argument("--int8", action="store_true", help="for OpenVINO; needs --data")
    export.add_argument(
        "--max-loss",
        type=_number(float, 0, 1),
        metavar="AP",
        help="the most that --int8 may lose on the validation images (default: 0.01)",
    )
    export.add_argument(
        "--given-proposals", action="store_true", help="take proposals, in place of the RPN"
    )

    bench = command(
        "bench",
        "time reading, network and post-processing on this machine",
        *("--device", "--batch-size", "--cfg-options", "--score", "--task", "--text"),
    )
    bench.add_argument("checkpoint", metavar="CHECKPOINT", help=_MODEL_HELP)
    bench.add_argument("--image", metavar="FILE", help="default: a generated 640x480 JPEG")
    bench.add_argument(
        "--seconds", type=_number(float, 0), metavar="S", help="how long to time (default: 3)"
    )

    probe = command(
        "probe",
        "measure what an encoder's pretraining is worth",
        *("--device", "--batch-size", "--seed", "--cfg-options"),
    )
    probe.add_argument("checkpoint", metavar="ENCODER")
    probe.add_argument("--data", required=True, help="a folder for each class, or detection data")
    probe.add_argument(
        "--shares",
        type=float,
        nargs="+",
        metavar="S",
        help="train on these shares of the labels, such as 0.01 0.1 1, and draw the curve",
    )
    probe.add_argument("--out", help="the curve's folder (default: probe-output)")
    probe.add_argument(
        "--repeats", type=_number(int, 1), metavar="N", help="seeds for each share (default: 3)"
    )
    probe.add_argument("--steps", type=_number(int, 1), metavar="N", help="of each training")
    probe.add_argument("--model", help="for detection data, the detector (default: yolor-tiny)")
    probe.add_argument("--split", metavar="NAME", help="val or test (default: test, else val)")

    proposals = command("proposals", "write a proposal file, and score it", "--device")
    proposals.add_argument(
        "source", metavar="SOURCE", help="selective-search, a checkpoint, or a proposal file"
    )
    proposals.add_argument("--data", required=True, help=f"{_DATA_HELP}; or only images")
    proposals.add_argument("--out", metavar="FILE", help="the .pkl or .json file to write")
    proposals.add_argument("--split", metavar="NAME", help="train, val, test or all (the default)")
    proposals.add_argument(
        "--max", dest="limit", type=_number(int, 1), metavar="N", help="per image (default: 2000)"
    )
    proposals.add_argument(
        "--detector", metavar="CHECKPOINT", help="also this model's AP with each number of them"
    )

    compress = command("compress", "shrink a RoI head by truncated SVD", "--device", "--proposals")
    compress.add_argument("checkpoint", metavar="CHECKPOINT")
    compress.add_argument("--out", required=True, metavar="OUT.pth", help="the checkpoint to write")
    compress.add_argument("--data", help="labelled images, to measure AP and speed on")
    compress.add_argument("--split", metavar="NAME", help="as for `test`")
    compress.add_argument(
        "--ranks",
        nargs=2,
        type=_number(int, 1),
        metavar=("FIRST", "LATER"),
        help="of the first layer and of later ones (default: 1/4 and 1/16 of their outputs)",
    )

    ensemble = command("ensemble", "join Fast R-CNN or MultiPath checkpoints into one")
    ensemble.add_argument("checkpoints", metavar="CHECKPOINT", nargs="+")
    ensemble.add_argument("--out", required=True, metavar="OUT.pth", help="the checkpoint to write")

    convert = command("convert", "import official YOLOR, UniT or DETR weights")
    convert.add_argument(
        "source", metavar="SOURCE", help="an official file, or a DETR's hub name or folder"
    )
    convert.add_argument("out", metavar="OUT.pth", help="the checkpoint to write, beside OUT.py")
    convert.add_argument("--cfg", metavar="FILE", help="the darknet .cfg, for custom anchors")
    convert.add_argument(
        "--names",
        metavar="PATH",
        help="class names, one on each line; for UniT, a folder of *_vocab.txt and answers_vqa.txt",
    )

    plot = command("plot-implicit", "draw a checkpoint's learned implicit vectors")
    plot.add_argument("checkpoint", metavar="CHECKPOINT")
    plot.add_argument("--out", default="implicit.png", help="the picture (default: %(default)s)")

    command("list", "show the models")
    command("info", "show versions, the device and which ops are in use")
    ops = command("build-ops", "compile mmcv's own ops for the installed PyTorch")
    ops.add_argument(
        "--cuda", action=BooleanOptionalAction, help="the CUDA kernels too (default: with a GPU)"
    )
    return parser
