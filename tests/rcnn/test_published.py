"""The networks and recipes against the papers' facts."""

import pytest
import torch
import torchvision
from mmdet.registry import DATASETS, MODELS
from mmengine.dataset import pseudo_collate
from mmengine.optim import build_optim_wrapper
from mmengine.registry import init_default_scope

from mmunified.rcnn import VGG16
from mmunified.workflows.own_data import use_data
from models import build, config, random_boxes
from regions import EXTRACTOR, HEAD, with_proposals

FAST, MULTIPATH = "fast_rcnn/fast-rcnn-vgg16_coco", "multipath/multipath-vgg16_coco"


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize(
    "name, overrides, published, regressor_inputs",
    [
        ("fast_rcnn/fast-rcnn-vgg16_voc07", {}, 134_690_729, 4096),
        (FAST, {}, 135_919_829, 4096),
        (MULTIPATH, {}, 624_358_506, 4096),
        (MULTIPATH, {f"{EXTRACTOR}__regression_region": None}, 508_138_090, 16384),
    ],
)
def test_parameter_counts(name, overrides, published, regressor_inputs):
    with torch.device("meta"):
        model = build(name, rpn_head=None, **overrides)
    unused_background_box = 4 * (regressor_inputs + 1)
    assert count(model.backbone) == 14_714_688
    assert count(model) + unused_background_box == published


def test_the_trunk_is_torchvisions_with_caffes_pools():
    torch.manual_seed(0)
    ours = VGG16(out_indices=(2, 3, 4))
    ours.init_weights()
    theirs = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])
    theirs.load_state_dict(ours.features.state_dict())
    image = torch.randn(1, 3, 32, 48)
    torch.testing.assert_close(ours(image), tuple(theirs[:end](image) for end in (16, 23, 30)))
    assert ours(torch.zeros(1, 3, 33, 50))[-1].shape[2:] == (3, 4)
    learning = {name.split(".")[1] for name, p in ours.named_parameters() if p.requires_grad}
    assert min(map(int, learning)) == 10  # conv3_1


def test_biases_learn_twice_as_fast_and_do_not_decay():
    model = build(FAST, **{f"{HEAD}__fc_out_channels": 8})
    groups = build_optim_wrapper(model, config(FAST).optim_wrapper).optimizer.param_groups
    rates = {p: (g["lr"], g["weight_decay"]) for g in groups for p in g["params"]}
    layer = model.roi_head.bbox_head.fc_cls
    assert (rates[layer.weight], rates[layer.bias]) == ((0.001, 0.0005), (0.002, 0))


@pytest.mark.parametrize("name", [FAST, MULTIPATH])
def test_image_centric_sampling(name):
    init_default_scope("mmdet")
    cfg = config(name, **{f"model__{HEAD}__fc_out_channels": 8}).model
    head = MODELS.build({**cfg.roi_head, "train_cfg": cfg.train_cfg.rcnn})
    generator = torch.Generator().manual_seed(0)
    truth = torch.tensor([[20, 20, 120, 100.0], [150, 100, 280, 190]])
    near = truth.repeat(100, 1) + 12 * torch.randn(200, 4, generator=generator)
    proposals = torch.cat([near, random_boxes(generator, 1500, 200, 300)])
    samples = [with_proposals(200, 300, proposals, truth, [0, 1])] * 2
    torch.manual_seed(0)
    thresholds = set()
    for _ in range(40):
        for drawn in head._sample([one.proposals for one in samples], samples):
            threshold = drawn.threshold or 0.5
            foreground, background = (
                torchvision.ops.box_iou(boxes, truth).amax(1)
                for boxes in (drawn.pos_priors, drawn.neg_priors)
            )
            assert (len(foreground), len(background)) == (16, 48)
            assert foreground.min() >= threshold > background.max() and background.min() >= 0.1
            thresholds.add(threshold)
    assert len(thresholds) == (6 if name == MULTIPATH else 1)


@pytest.mark.slow
def test_imagenet_weights_classify_as_timms_vgg():
    import timm

    model = build(FAST).eval()
    model.init_weights()
    reference = timm.create_model("vgg16.tv_in1k", pretrained=True).eval()
    image = torch.randn(1, 3, 224, 224)
    with torch.no_grad():
        pool5 = torch.nn.functional.max_pool2d(model.backbone(image)[0], 2)
        wanted = reference.forward_head(reference.forward_features(image), pre_logits=True)
        found = model.roi_head.bbox_head.towers[0](pool5)
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", [FAST, MULTIPATH])
def test_full_size_steps_from_imagenet_weights_lower_the_loss(name, shared):
    init_default_scope("mmdet")
    cfg = config(name)
    use_data(cfg, shared / "data/bccd")
    torch.manual_seed(0)
    model, images = MODELS.build(cfg.model), DATASETS.build(cfg.train_dataloader.dataset)
    model.init_weights()
    wrapper = build_optim_wrapper(model, cfg.optim_wrapper)
    batch = pseudo_collate([images[n] for n in range(cfg.train_dataloader.batch_size)])
    losses = []
    for _ in range(3):
        torch.manual_seed(0)  # the same threshold and dropout
        losses.append(model.train_step(batch, wrapper)["loss"].item())
        print(losses)
    assert losses[2] < losses[0]
