"""A small run of each family of models, on the sets that `unit_parts.write_eight_sets` wrote."""

from mmengine.config import Config
from mmengine.hooks import Hook

from mmunified.host.runner import quiet_runner
from mmunified.workflows import settings
from mmunified.workflows.jobs import job_for
from models import config
from unit_parts import shrink, tiny_config

STEPS = 9  # Three epochs of six images.

_RESNET = dict(type="ResNet", depth=18, num_stages=3, stem_channels=8, base_channels=8)
_RESNET |= dict(_delete_=True, strides=(1, 2, 2), dilations=(1, 1, 1), norm_eval=False)
_RECIPES = {
    "yolor": ("yolor/yolor-tiny_coco", {"train_dataloader.dataset.final.share": 0.34}),
    "yolor-accumulating": (
        "yolor/yolor-csp_coco",
        {"model.variant": "tiny", "default_hooks.schedule.nominal_batch": 8},
    ),
    "fast-rcnn": (
        "fast_rcnn/fast-rcnn-vgg16-pyramid_voc07",
        {
            "model.backbone": _RESNET | dict(out_indices=(2,)),
            "model.rpn_head": dict(in_channels=32, feat_channels=8),
            "model.roi_head.bbox_roi_extractor.out_channels": 32,
            "model.roi_head.bbox_head.fc_out_channels": 16,
            "model.test_cfg.rcnn.pyramid": None,
            "default_length": None,  # so that it still counts steps
            "train_cfg": dict(max_iters=STEPS, val_interval=3),
            "param_scheduler.0.milestones": [6],
        },
    ),
    "multipath": (
        "multipath/multipath-lite_coco",
        {
            "model.backbone": _RESNET | dict(out_indices=(0, 1, 2)),
            "model.neck": dict(in_channels=[8, 16, 32], out_channels=16),
            "model.rpn_head": dict(in_channels=16, feat_channels=8),
            "model.roi_head.bbox_roi_extractor": dict(in_channels=16, out_channels=4),
            "model.roi_head.bbox_head.fc_out_channels": 16,
            "model.train_cfg.rcnn.one_threshold_per_batch": True,
        },
    ),
    "unit": ("unit/unit_coco", {}),
    "cpc": ("cpc/cpc-lite_cifar10", {}),
    "cpc-hook": (
        "unified/cpc-yolor-tiny_coco",
        {"custom_hooks.0": dict(max_iters=2, batch_size=2)},
    ),
    "yolor-multipath": ("unified/yolor-multipath-tiny_coco", {"model.proposals": 20}),
    "unit-implicit": ("unified/unit-lite-implicit_coco", {}),
}
_RECIPES["multipath-mask"] = (
    "multipath/multipath-lite-mask_coco",
    _RECIPES["multipath"][1]
    | {
        "model.roi_head.mask_roi_extractor": dict(in_channels=16, out_channels=4),
        "model.roi_head.mask_head": dict(in_channels=4, conv_out_channels=4),
        "model.test_cfg.rcnn.max_per_img": 5,
    },
)
FAMILIES = [*(name for name in _RECIPES if name != "multipath"), "unit-tasks"]  # Masks add to it.


def small_run(family, root, data=None):
    """The config of a run of ``STEPS``, validated after every third."""
    if family == "unit-tasks":
        cfg = tiny_config(root, STEPS, coco=2, vqa=1, sst2=1)
        cfg.train_cfg.val_interval = 3
    else:
        name, changes = _RECIPES[family]
        cfg = config(name, **changes)
        job = job_for(cfg)
        job.use_data(cfg, data or root / "coco")
        if family.startswith("unit"):
            cfg = shrink(cfg, root)
        else:
            job.set_size(cfg, 16 if family == "cpc" else 64)
        if "max_epochs" in cfg.train_cfg:
            settings.set_epochs(cfg, 3, steps_per_epoch=3)
    settings.drop_pretrained(cfg)
    for loader in map(cfg.get, settings.LOADERS):
        loader.update(batch_size=2, num_workers=0, persistent_workers=False)
    if "anchors" in cfg.default_hooks:
        cfg.default_hooks.anchors.update(samples=8)
    cfg.randomness = dict(seed=0)
    return Config(cfg.to_dict(), format_python_code=False)


class At(Hook):
    """Calls ``action(runner, batch)`` before each step, when any checkpoint has been saved."""

    priority = "LOWEST"

    def __init__(self, action):
        self.action = action

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.action(runner, data_batch)


def train(cfg, folder, *hooks, **options):
    """The runner, after its run. In options, `__` stands for a dot."""
    cfg = Config(cfg.to_dict() | {"work_dir": str(folder)}, format_python_code=False)
    cfg.merge_from_dict({key.replace("__", "."): value for key, value in options.items()})
    with quiet_runner(cfg) as runner:
        for hook in hooks:
            runner.register_hook(hook)
        runner.train()
    return runner
