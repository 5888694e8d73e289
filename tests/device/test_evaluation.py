"""An evaluation that is short of memory gives the metrics that it would have given on a larger device."""

import pytest

from tests.device.test_recovery import heavy, roomy, run
from tests.support import simdev
from tests.support.toys import MIB, distance, finding, findings, llama, text, trainer


def evaluate(ours, call="evaluate", **init):
    def metrics(prediction):
        ids = prediction.predictions if "preprocess_logits_for_metrics" in init else prediction.predictions.argmax(-1)
        return {"rows": len(ids), "sum": int(ids.sum())}

    init |= {"compute_metrics": metrics}
    built = trainer(llama(vocab=2048), None, per_device_eval_batch_size=32, init=init, ours=ours)
    result = getattr(built, call)(text(90), metric_key_prefix="x")
    return {
        key: value for key, value in getattr(result, "metrics", result).items() if key in ("x_loss", "x_rows", "x_sum")
    }


@pytest.mark.parametrize(
    ("capacity", "options"),
    [
        (16, {}),
        (16, {"call": "predict"}),
        (16, {"preprocess_logits_for_metrics": lambda logits, labels: logits.argmax(-1)}),
        (75, {}),
    ],
)
def test_an_evaluation_that_does_not_fit_gives_the_same_metrics(capacity, options):
    right = evaluate(False, **options)
    simdev.reset(capacity * MIB)
    assert evaluate(True, **options) == pytest.approx(right, rel=1e-6)
    assert finding("oom-recovered")["evidence"]["exact"] == (capacity == 75)


def test_an_evaluation_in_parts_leaves_the_training_as_it_was():
    def options():
        plan = {"eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 256}
        return plan | {"init": {"eval_dataset": text(256)}}

    right, peak = roomy(**options())
    simdev.reset(0.6 * peak)
    assert distance(run(**options()), right) == 0
    assert [found["evidence"]["phase"] for found in findings("oom-recovered")] == ["evaluate"]


@pytest.mark.parametrize(
    ("model", "length", "share", "rung"),
    [(heavy, 640, 0.85, "offload-optimizer"), (lambda: llama(2, 512), 1024, 0.6, "offload-weights")],
)
def test_the_optimizers_state_and_then_the_weights_make_way_for_a_row_that_does_not_fit(model, length, share, rung):
    def options():
        plan = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 1, "batch": 1}
        return plan | {"model": model, "data": text(8, 8), "init": {"eval_dataset": text(2, length)}}

    right, peak = roomy(**options())
    simdev.reset(share * peak)
    assert distance(run(**options()), right) == 0
    evidence = findings("oom-recovered")[-1]["evidence"]
    assert (evidence["phase"], evidence["remedies"][:2]) == ("evaluate", ["reclaim", rung])
