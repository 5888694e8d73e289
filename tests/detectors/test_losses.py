"""Spikes and divergence, on a real run and on curves that healthy runs have."""

import math
import random

import pytest

from observatory.core.events import Interval, RunEnd
from observatory.detectors.divergence import Divergence
from observatory.detectors.spikes import LossSpikes
from tests.support.toys import Toy, finding, rows, trained

pytestmark = pytest.mark.newest_only


def judged(curve, steps=400, seed=0):
    """`curve(step, random)` gives a loss, or the fields of a step."""
    draw, detectors = random.Random(seed), (LossSpikes(), Divergence())
    points = ((step, curve(step, draw)) for step in range(1, steps + 1))
    events = [Interval("step", step, **each if isinstance(each, dict) else {"loss": each}) for step, each in points]
    found = (detector.detect(event) for event in [*events, RunEnd(0, "finished")] for detector in detectors)
    return [(each.code, each.step) for each in found if each]


def language(step, draw):
    return (2 + 3 * math.exp(-step / 30)) * draw.gauss(1, 0.04)


def of_text(draw, loss):
    return {"loss": loss * draw.gauss(1, 0.02), "tokens": 4096}


HEALTHY = {
    "language": language,
    "diffusion": lambda step, draw: 1000 ** -draw.random(),
    "heavy tail": lambda step, draw: draw.lognormvariate(0, 1),
    "one row a step": lambda step, draw: draw.gauss(0, 1) ** 2,
    "converged, with a hard row": lambda step, draw: 0.4 if step == 300 else 0.7 * math.exp(-step / 20) + 0.001,
    "adversarial": lambda step, draw: 0.7 * math.exp(1.2 * math.sin(step / 15) + draw.gauss(0, 0.1)) + step / 80,
    "two players": lambda step, draw: {"loss": 5 if step % 90 == 0 else 0.7, "values": {"loss_2": 1.0}},
    "negative": lambda step, draw: draw.gauss(0, 0.1) - step / 10,
    "policy gradient": lambda step, draw: draw.gauss(0, 1) * (draw.random() < 0.05),
    "distance from a reference": lambda step, draw: 1e-7 + (step / 100) ** 2,
    "a harder stage": lambda step, draw: language(step, draw) * (4 if step > 200 else 1),
    "longer rows, summed": lambda step, draw: {"loss": 2.0 * step, "tokens": step},
    "code, then prose": lambda step, draw: of_text(draw, 0.7 if step < 200 else 3.5),
    "a new language": lambda step, draw: of_text(draw, 2 if step < 200 else 3 + 4 * math.exp((200 - step) / 100)),
    "a small model of text": lambda step, draw: of_text(draw, 6 + 5 * math.exp(-step / 30)),
    "warm restart": lambda step, draw: {"loss": 3 if step == 203 else 1, "learning_rate": 1 - step % 200 / 200},
    "a short last batch": lambda step, draw: {"loss": 9, "samples": 1} if step == 99 else {"loss": 1, "samples": 32},
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_curves_raise_nothing(name):
    assert [found for seed in range(10) for found in judged(HEALTHY[name], seed=seed)] == []


@pytest.mark.parametrize(
    ("added", "steps"),
    [({200: 5}, [200]), ({200: 0.5, 201: 1.5, 202: 6, 203: 5, 204: 3}, [202]), ({200: 9, 230: 9}, [200, 230]),
     ({400: 9}, [400]), (dict.fromkeys(range(200, 400, 20), 9), [200, 220, 240])],
)  # fmt: skip
def test_a_spike_is_named_once_at_its_step(added, steps):
    assert judged(lambda step, draw: language(step, draw) + added.get(step, 0)) == [("loss-spike", at) for at in steps]


@pytest.mark.parametrize(
    ("curve", "steps"),
    [(lambda step, draw: language(step, draw) + 500 * (step > 200), 400), (lambda step, draw: 1.2**step, 100),
     (lambda step, draw: 4 if step == 1 else draw.gauss(3000, 200), 100), (lambda step, draw: 30.0**step, 8)],
)  # fmt: skip
def test_divergence_is_named_once(curve, steps):
    assert [code for code, _ in judged(curve, steps)] == ["training-diverged"]


@pytest.mark.parametrize("before", [lambda step: 2 + 9 * math.exp(-step / 30), lambda step: 1.5], ids=["new", "tuned"])
def test_a_language_model_that_collapses_has_diverged(before):
    assert judged(lambda step, draw: of_text(draw, before(step) if step <= 200 else 7)) == [("training-diverged", 264)]


def test_a_spike_shows_in_noise_that_is_wide_but_bounded():
    assert judged(lambda step, draw: 1000 ** -draw.random() + 100 * (step == 200)) == [("loss-spike", 200)]


def test_a_spike_of_a_run_has_its_rows():
    built = trained(
        Toy(lambda model, x, loss: loss + 1000 * (len(model.seen) // 16 == 39)), rows(800), batch=8, accumulate=2
    )
    spike = finding("loss-spike")
    assert (spike["step"], spike["evidence"]["rows"]) == (40, built.model.seen[39 * 16 : 40 * 16])
