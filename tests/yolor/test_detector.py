import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mmunified.errors import UserError
from mmunified.yolor.anchors import coverage, fit_anchors
from mmunified.yolor.variants import ANCHORS
from models import build, sample

TINY = "yolor/yolor-tiny_coco"
RESNET = dict(_delete_=True, type="ResNet", depth=18, out_indices=(0, 1, 2, 3))


class FindWhite(nn.Module):
    """Stands in for the head: one candidate, the box around the white pixels of its input."""

    def __init__(self, model):
        super().__init__()
        self.select = model.bbox_head.select
        model.bbox_head, model.extract_feat = self, lambda images: images
        self.shapes = []

    def forward(self, images):
        self.shapes.append(tuple(images.shape[-2:]))
        return (images,)

    def candidates(self, images):
        points = [(image[0] > 0.6).nonzero().flip(1).float() for image in images]
        boxes = torch.stack([torch.cat([p.amin(0), p.amax(0) + 1]) for p in points])
        return boxes[:, None], torch.full((len(images), 1, 1), 0.9)


def white_box(height, width, box):
    image = torch.zeros(3, height, width, dtype=torch.uint8)
    image[:, box[1] : box[3], box[0] : box[2]] = 255
    return image


@pytest.mark.parametrize("view", [(1.0, False), (1.0, True), (0.83, True), (0.67, False)])
def test_every_view_returns_boxes_in_original_pixels(view):
    model = build(TINY, test_cfg__views=[view]).eval()
    FindWhite(model)
    one = sample(90, 150)
    one.set_metainfo(dict(scale_factor=(0.5, 0.25)))
    data = dict(inputs=[white_box(90, 150, (20, 30, 60, 50))], data_samples=[one])
    found = model.test_step(data)[0].pred_instances.bboxes
    tolerance = 0 if view[0] == 1 else 1.2
    assert (found * torch.tensor([0.5, 0.25] * 2))[0].tolist() == pytest.approx(
        [20, 30, 60, 50], abs=tolerance
    )


def test_published_padding():
    model = build(TINY, test_cfg__pad_to=64).eval()
    head = FindWhite(model)
    shapes = [(640, 640), (480, 640), (1280, 853)]
    inputs = [white_box(*shape, (0, 0, 9, 9)) for shape in shapes]
    model.test_step(dict(inputs=inputs, data_samples=[sample(*shape) for shape in shapes]))
    assert head.shapes == [(704, 704), (512, 704), (1344, 896)]


def test_detections_do_not_depend_on_the_rest_of_the_batch():
    model = build(TINY, bbox_head__num_classes=2, test_cfg__max_per_img=5).eval()
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight)
    images = [torch.randint(256, (3, *shape), dtype=torch.uint8) for shape in [(70, 96), (96, 41)]]

    def detect(batch):
        samples = [sample(*image.shape[1:]) for image in batch]
        with torch.no_grad():
            return [
                s.pred_instances.bboxes
                for s in model.test_step(dict(inputs=batch, data_samples=samples))
            ]

    torch.testing.assert_close(detect(images), detect(images[:1]) + detect(images[1:]))


def test_validation_loss_is_the_training_loss_on_the_padded_image():
    model = build(TINY).eval()
    image = torch.randint(256, (3, 70, 100), dtype=torch.uint8)
    original = sample(70, 100, [20, 10, 120, 110], [3])
    original.set_metainfo(dict(scale_factor=(0.5, 0.5)))
    *_, found = model.val_step(dict(inputs=[image], data_samples=[original]))

    padded = F.pad(image, (14, 14, 13, 13), value=114)
    data = dict(inputs=[padded], data_samples=[sample(96, 128, [24, 18, 74, 68], [3])])
    wanted = model(**model.data_preprocessor(data), mode="loss")
    torch.testing.assert_close({name: value for name, (value,) in found.loss.items()}, wanted)


@pytest.mark.parametrize(
    "backbone",
    [
        RESNET,
        dict(type="TimmBackbone", model_name="mobilenetv3_small_050"),
        dict(type="TimmBackbone", model_name="swin_tiny_patch4_window7_224", strict_img_size=False),
        dict(type="TimmBackbone", model_name="test_vit", dynamic_img_size=True),
    ],
)
def test_other_backbones_fit_under_the_neck(backbone):
    model = build(TINY, backbone=backbone, bbox_head__num_classes=2)
    model.init_weights()
    images = torch.rand(2, 3, 64, 90)
    (maps,) = model(images, mode="tensor")
    assert [m.shape for m in maps] == [(2, 21, 8, 12), (2, 21, 4, 6), (2, 21, 2, 3)]
    sum(model.loss(images, [sample(64, 90, [5, 5, 40, 50], [1])] * 2).values()).backward()
    assert [name for name, p in model.named_parameters() if p.grad is None] == []


def test_a_timm_backbone_normalises_as_its_weights_expect():
    backbone = build(
        TINY, backbone=dict(type="TimmBackbone", model_name="resnet10t")
    ).backbone.eval()
    images = torch.rand(1, 3, 64, 64)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    torch.testing.assert_close(backbone(images), tuple(backbone.model((images - mean) / std)))


@pytest.mark.parametrize(
    "settings, message",
    [
        (dict(backbone={**RESNET, "out_indices": (3,)}), "needs 3 levels"),
        (dict(backbone={**RESNET, "out_indices": (0, 1, 2)}), "strides"),
        (dict(backbone=dict(type="TimmBackbone", model_name="resnet17")), "no model 'resnet17'"),
        (dict(variant="p7"), "variant='p7'"),
        (dict(bbox_head__anchors=[[(1, 2)]]), "3 lists"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        build(TINY, **settings)(torch.rand(2, 3, 64, 64))


def test_initial_biases_are_the_published_priors():
    head = build(TINY).bbox_head
    for predictor, objectness in zip(head.predictors, (-6.685, -5.298, -3.912), strict=True):
        bias = predictor.conv.bias.view(3, 85)
        assert bias[:, 4].mean().item() == pytest.approx(objectness, abs=0.13)
        assert bias[:, 5:].mean().item() == pytest.approx(-4.880, abs=0.02)


def test_fitted_anchors_recover_the_clusters():
    torch.manual_seed(0)
    wanted = torch.tensor([[2.0, 3], [3, 30], [60, 6], [40, 40], [30, 300], [500, 100]])
    sizes = wanted.repeat(50, 1) * (0.05 * torch.randn(300, 2)).exp()
    fitted = fit_anchors(sizes, 3, 2)
    torch.testing.assert_close(fitted.flatten(0, 1), wanted, rtol=0.03, atol=0)
    assert coverage(sizes, fitted, 4) == 1 > coverage(sizes, torch.tensor(ANCHORS[3]), 4)


def test_a_wrapped_neck_keeps_the_variant():
    neck = dict(type="ImplicitNeck", wraps=dict(type="YOLORNeck"))
    counts = [sum(p.numel() for p in m.parameters()) for m in (build(TINY, neck=neck), build(TINY))]
    assert counts[0] - counts[1] == 64 + 128 + 192
