"""mmdet's own models work from configs that never mention mmunified."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from mmunified.host.checkpoints import read_checkpoint
from mmunified.host.safe_config import parse_config

COMMON = """
resize = dict(type='Resize', scale=(64, 64), keep_ratio=True)
load = [dict(type='LoadImageFromFile'), dict(type='LoadAnnotations', with_mask=True)]
data = dict(data_root='', ann_file='coco.json', data_prefix=dict(img=''),
            metainfo=dict(classes=('square',), palette=[(255, 0, 0)]))
loader = dict(num_workers=0, persistent_workers=False,
              dataset=dict(data, pipeline=[*load, resize, dict(type='PackDetInputs')]))
train_dataloader = val_dataloader = test_dataloader = loader
val_evaluator = test_evaluator = dict(ann_file='coco.json')
train_cfg = dict(max_epochs=1)
default_hooks = dict(visualization=dict(score_thr=0.0))
randomness = dict(seed=0)
work_dir = 'run'
tta_model = dict(type='DetTTAModel', tta_cfg=dict(nms=dict(type='nms', iou_threshold=0.5),
                                                  max_per_img=5))
tta_pipeline = [load[0], dict(type='TestTimeAug', transforms=[
    [resize],
    [dict(type='RandomFlip', prob=1.0), dict(type='RandomFlip', prob=0.0)],
    [dict(type='PackDetInputs')],
])]
model = dict(backbone=dict(depth=18, base_channels=8, stem_channels=8, init_cfg=None),
             neck=dict(in_channels=[8, 16, 32, 64], out_channels=8))
"""
RETINANET = """
_base_ = 'mmdet::retinanet/retinanet_r50_fpn_1x_coco.py'
model.update(bbox_head=dict(num_classes=1, in_channels=8, feat_channels=8),
             test_cfg=dict(score_thr=0.0, max_per_img=5))
"""
FASTER_RCNN = """
_base_ = 'mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py'
model.update(rpn_head=dict(in_channels=8, feat_channels=8),
             roi_head=dict(bbox_roi_extractor=dict(out_channels=8),
                           bbox_head=dict(num_classes=1, in_channels=8, fc_out_channels=16)),
             test_cfg=dict(rcnn=dict(max_per_img=5)))
"""
MASK_RCNN = (
    FASTER_RCNN.replace("faster", "mask")
    + """
model['roi_head'].update(mask_roi_extractor=dict(out_channels=8),
                         mask_head=dict(num_classes=1, in_channels=8, conv_out_channels=8))
"""
)


def write_squares(folder):
    square = dict(
        category_id=1,
        bbox=[16, 16, 32, 32],
        segmentation=[[16, 16, 48, 16, 48, 48, 16, 48]],
        area=1024,
        iscrowd=0,
    )
    image = Image.new("RGB", (64, 64))
    image.paste("white", (16, 16, 48, 48))
    coco = dict(info={}, categories=[dict(id=1, name="square")], images=[], annotations=[])
    for index in range(2):
        image.save(folder / f"{index}.png")
        coco["images"].append(dict(id=index, file_name=f"{index}.png", width=64, height=64))
        coco["annotations"].append(dict(square, id=index + 1, image_id=index))
    (folder / "coco.json").write_text(json.dumps(coco))


@pytest.mark.parametrize(
    "model, options, trained",
    [
        (FASTER_RCNN, ["--tta"], "roi_head.bbox_head.fc_cls.weight"),
        (MASK_RCNN, [], "roi_head.mask_head.conv_logits.weight"),  # mmdet has no TTA for masks.
        (RETINANET, ["--tta"], "bbox_head.retina_cls.weight"),
    ],
    ids=["faster-rcnn", "mask-rcnn", "retinanet"],
)
def test_train_resume_test_and_infer(tmp_path, model, options, trained):
    write_squares(tmp_path)
    (tmp_path / "config.py").write_text(COMMON + model)
    workflow = Path(__file__).with_name("stock_workflow.py")
    subprocess.run([sys.executable, workflow, *options], cwd=tmp_path, check=True)

    first, second = (read_checkpoint(tmp_path / "run" / f"epoch_{n}.pth") for n in (1, 2))
    assert [parse_config(saved["meta"]["cfg"]).resume for saved in (first, second)] == [False, True]
    losses = [
        saved["message_hub"]["log_scalars"]["train/loss"].data[0] for saved in (first, second)
    ]
    assert losses[1].tolist()[:-1] == losses[0].tolist()
    assert not first["state_dict"][trained].equal(second["state_dict"][trained])

    def scores_in(name):
        return pickle.loads((tmp_path / name).read_bytes())[0]["pred_instances"]["scores"].tolist()

    scores, report = scores_in("tested.pkl"), json.loads((tmp_path / "report.json").read_text())
    assert len(scores) == 5
    assert report["inference_detector"] == pytest.approx(scores, abs=1e-3)
    assert report["inferencer"] == pytest.approx(scores, abs=1e-3)
    assert not report["imported_mmunified"]
    if options:  # The images are symmetric, so their mirror images score the same.
        assert scores_in("augmented.pkl")[0] == pytest.approx(scores[0], abs=1e-3)
    (shown,) = tmp_path.glob("run/*/shown/0.png")
    assert len(Image.open(shown).getcolors(64 * 128)) > 2
    assert (tmp_path / "inferred" / "vis" / "0.png").is_file()
