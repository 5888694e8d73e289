import itertools
import random

import pytest

from observatory.core.events import Interval, RunInfo
from observatory.detectors.bottlenecks import diagnose
from observatory.detectors.leak import LeakDetector
from observatory.detectors.sampling import TraceSampler
from observatory.detectors.totals import RankTotals

MIB = 1 << 20


def first_leak(readings):
    detector = LeakDetector(2 * MIB)
    return next(filter(None, map(detector.add, readings)), None)


@pytest.mark.parametrize("rate", [2_000, 300_000])
def test_a_leak_is_seen_through_noise_at_its_rate(rate):
    draw = random.Random(0)
    leak = first_leak(rate * step + draw.choice([0, 0, MIB, 4 * MIB]) for step in range(20_000))
    assert leak.bytes_per_step == pytest.approx(rate, rel=0.2)


@pytest.mark.parametrize(
    "use",
    [
        lambda step, draw: 500 * MIB * (1 - 0.9**step),
        lambda step, draw: draw.randrange(400 * MIB),
        lambda step, draw: 100 * MIB * (step > 700),
        lambda step, draw: MIB * (step % 10),
    ],
    ids=["warm-up", "varying lengths", "one jump", "sawtooth"],
)
def test_what_is_not_steady_is_no_leak(use):
    draw = random.Random(0)
    assert first_leak(int(use(step, draw)) for step in range(2_000)) is None


@pytest.mark.parametrize("gaps", [[64], [3, 10, 11], [1, 1, 1, 64]])
def test_a_leak_is_seen_at_its_rate_in_readings_that_are_steps_apart(gaps):
    detector, gaps = LeakDetector(2 * MIB), gaps * 100
    leaks = map(detector.add, (MIB + 5_000 * step for step in itertools.accumulate(gaps)), gaps)
    assert next(filter(None, leaks)).bytes_per_step == pytest.approx(5_000, rel=0.05)


def test_a_jump_between_two_readings_is_no_leak():
    detector = LeakDetector(2 * MIB)
    assert not any(detector.add(MIB + 100 * MIB * (reading > 5), 64) for reading in range(100))


@pytest.mark.parametrize(("seconds", "kept"), [(0.05, 1000), (0.025, 270), (0.005, 30), (0.001, 20)])
def test_traces_are_sampled_only_above_the_rate(seconds, kept):
    sampler, step = TraceSampler(20), Interval("step", 1, seconds={"forward": seconds})
    assert sum(sampler.keeps(step, False) for _ in range(1000)) == pytest.approx(kept, abs=2)


def test_a_gradual_slowdown_counts_its_steps_from_the_one_it_names():
    totals = RankTotals(RunInfo("id", "name", "train", 0.0))
    for step in range(1, 201):
        totals.add(Interval("step", step, seconds={"forward": 1 + step / 50}))
    [found] = diagnose([totals])
    assert found.message.startswith(f"From step {found.step}, {201 - found.step} steps took")


@pytest.mark.parametrize(
    ("saves", "is_named"), [((0.6, 0.02), False), ((0.02, 9, 0.02), False), ((9,), False), ((0.6, 0.3), True)]
)
def test_one_slow_checkpoint_is_no_bottleneck(saves, is_named):
    totals = RankTotals(RunInfo("id", "name", "train", 0.0))
    for step, seconds in enumerate(saves, 1):
        totals.add(Interval("save", step, totals.wall, seconds={"save": seconds}))
    assert [found.code for found in diagnose([totals])] == ["slow-checkpointing"] * is_named


@pytest.mark.parametrize(
    ("steps", "pauses", "is_named"), [(24, 1, False), (6, 2, False), (400, 3, False), (24, 8, True), (2000, 20, True)]
)
def test_a_few_long_collections_are_no_bottleneck(steps, pauses, is_named):
    totals = RankTotals(RunInfo("id", "name", "train", 0.0))
    for step in range(1, steps + 1):
        pause = 1.5 if step % (steps // pauses) == 0 else 0.0001
        totals.add(Interval("step", step, seconds={"forward": 0.02, "gc": pause}))
    assert ("gc-bound" in [found.code for found in diagnose([totals])]) == is_named


def test_all_the_ranks_of_a_slow_node_are_named():
    ranks = [RankTotals(RunInfo("id", "name", "train", 0.0, rank, rank % 2, 6)) for rank in range(6)]
    for totals, data in zip(ranks, (0.0, 0.0, 0.5, 0.6, 0.0, 0.0), strict=True):
        for step in range(1, 41):
            interval = Interval("step", step, float(step), {"data": data, "backward": 1 - data})
            interval.waited = {"backward": 0.6 - data}
            totals.add(interval)
    [found] = [found for found in diagnose(ranks) if found.code == "straggler"]
    assert (found.evidence["rank"], found.evidence["slow_ranks"]) == (3, [2, 3])
    assert "Also slow there: rank 2." in found.message
