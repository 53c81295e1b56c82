from collections import Counter
from itertools import islice
from types import SimpleNamespace

import pytest

from mmunified.errors import UserError
from mmunified.unit import UniTScheduleHook
from mmunified.unit.data import TaskBatchSampler, TaskMixSampler

SPANS = {"few": range(5), "many": range(5, 105)}


def carrier(rank=0, world_size=1, seed=0):
    paired = SimpleNamespace(groups=lambda: [[0, 1, 2], [3], [4]])
    dataset = SimpleNamespace(spans=lambda: SPANS, tasks={"few": paired, "many": None})
    return SimpleNamespace(dataset=dataset, seed=seed, rank=rank, world_size=world_size)


def mix(steps, batch_size=4, accumulated=1, **settings):
    sampler = TaskMixSampler({"many": 3}, sampler=carrier(**settings), batch_size=batch_size)
    sampler.plan(steps.stop, accumulated)
    return sampler.from_step(steps.start)


def test_one_task_per_step_by_the_ratios_and_each_set_cycles_by_itself():
    batches = list(mix(range(4000)))
    assert all(len({index < 5 for index in batch}) == 1 for batch in batches)
    assert Counter(batch[0] < 5 for batch in batches)[True] == pytest.approx(1000, abs=80)
    for span in SPANS.values():
        stream = [index for batch in batches for index in batch if index in span]
        cycles = [stream[n * len(span) : (n + 1) * len(span)] for n in range(10)]
        assert all(sorted(cycle) == list(span) for cycle in cycles)
        assert len({tuple(cycle) for cycle in cycles}) > 5


def test_ranks_share_the_batch_of_one_process():
    ranks = [mix(range(50), batch_size=2, rank=rank, world_size=2) for rank in (0, 1)]
    for whole, first, second in zip(mix(range(50)), *ranks, strict=True):
        assert (whole[::2], whole[1::2]) == (first, second)


def test_a_late_start_or_a_longer_run_has_the_same_order():
    expected = list(islice(mix(range(3000), batch_size=1), 2990, None))
    assert list(islice(mix(range(2990, 500_000), batch_size=1), 10)) == expected
    assert list(mix(range(2990, 3000), batch_size=1, seed=1)) != expected


def test_accumulated_steps_share_a_task():
    few = [batch[0] < 5 for batch in mix(range(90), accumulated=3)]
    assert few[::3] == few[1::3] == few[2::3] and len(set(few)) == 2


def test_testing_takes_each_row_once_and_keeps_an_images_rows_together():
    first, second = (list(TaskBatchSampler(carrier(r, 2), 2, {"many": 60})) for r in (0, 1))
    assert first == [[0, 1, 2, 3], list(range(5, 65))] and second == [[4], list(range(65, 105))]


@pytest.mark.parametrize("ratios", [{"fwe": 1}, {"few": -1}, {"few": 0, "many": 0}])
def test_bad_ratios(ratios):
    with pytest.raises(UserError, match="ratios"):
        TaskMixSampler(ratios, sampler=carrier(), batch_size=1)


def test_published_schedule():
    factors = [
        UniTScheduleHook().factor(step, 500_000) for step in (0, 500, 2000, 251_000, 500_000)
    ]
    assert factors == pytest.approx([0, 0.25, 1, 0.5, 0])
