import pytest
import torch
from mmengine.dataset import pseudo_collate
from torch.utils.data import DataLoader

from mmunified.data.collating import quick_collate, stacking_collate
from models import build, random_boxes, sample

pytestmark = pytest.mark.legacy


def samples(heights):
    generator = torch.Generator().manual_seed(0)
    return [
        dict(
            inputs=torch.randint(256, (3, height, 64), generator=generator, dtype=torch.uint8),
            data_samples=sample(height, 64, random_boxes(generator, n, height, 64), range(n)),
        )
        for n, height in enumerate(heights)
    ]


@pytest.mark.parametrize("collate", [quick_collate, stacking_collate])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("heights", [(64, 64, 64), (64, 32, 96)], ids=["alike", "unlike"])
def test_a_model_gets_what_mmengine_would_give_it(collate, workers, heights):
    (batch,) = DataLoader(samples(heights), 3, num_workers=workers, collate_fn=collate)
    is_stacked = collate is stacking_collate and len(set(heights)) == 1
    assert isinstance(batch["inputs"], torch.Tensor) == is_stacked
    assert not any(one.gt_instances.bboxes.is_shared() for one in batch["data_samples"])
    prepare = build("yolor/yolor-tiny_coco").data_preprocessor
    found, wanted = (prepare(one, True) for one in (batch, pseudo_collate(samples(heights))))
    assert found["inputs"].equal(wanted["inputs"])
    for ours, theirs in zip(found["data_samples"], wanted["data_samples"], strict=True):
        assert ours.img_shape == theirs.img_shape
        torch.testing.assert_close(ours.gt_instances.to_dict(), theirs.gt_instances.to_dict())
