"""A best model that is chosen by the wrong end of its metric is named."""

import pytest

from observatory.guards.checks.metric_direction import MetricDirection
from tests.support.model_loops import adam, in_lightning
from tests.support.toys import Toy, findings, rows, trained

LOSSES = [2.0, 1.5, 1.2, 1.1, 1.0]
FALLS, RISES, WANDERS = [0.8, 0.61, 0.5, 0.45, 0.42], [0.2, 0.39, 0.5, 0.55, 0.58], [0.5, 0.6, 0.4, 0.45, 0.3]


@pytest.mark.parametrize(
    ("name", "takes_largest", "values", "evaluations"),
    [
        *((name, True, FALLS, 1) for name in ("eval_wer", "val/RMSE", "top5_error_rate", "wordErrorRate", "eval_loss")),
        *((name, False, RISES, 1) for name in ("eval_accuracy", "f1_macro", "rougeL", "ndcg@10")),
        ("wer_ortho", True, FALLS, 2),
        ("deviation", True, FALLS, 4),
        ("quality", False, RISES, 4),
        *((name, True, RISES, None) for name in ("1-wer", "neg_mse", "error_free_rate", "error_detection", "quality")),
        *((name, True, FALLS, None) for name in ("cer_f1", "recall")),
        *((name, False, FALLS, None) for name in ("mse", "f1_loss", "one_minus_accuracy", "deviation")),
        ("mse", True, [-value for value in FALLS], None),
        ("quality", True, WANDERS, None),
    ],
)
def test_each_name_takes_its_own_amount_of_evidence(name, takes_largest, values, evaluations):
    direction = MetricDirection(name, takes_largest)
    said = (count for count, pair in enumerate(zip(values, LOSSES, strict=True), 1) if direction.add(*pair))
    assert next(said, None) == evaluations


@pytest.mark.thinned
@pytest.mark.parametrize(("name", "largest"), [("mse", None), ("deviation", None), ("mse", False)])
def test_trainer_keeps_the_worst_model_where_it_is_named(name, largest):
    init = {"eval_dataset": rows(6), "compute_metrics": lambda p: {name: ((p[0] - p[1]) ** 2).mean().item()}}
    plan = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}
    built = trained(Toy(), rows(8), init=init, metric_for_best_model=name, greater_is_better=largest, **plan)
    keeps_the_worst = built.state.best_model_checkpoint.endswith("-1")
    assert len(findings("best-metric-reversed")) == keeps_the_worst == (largest is None)


@pytest.mark.newest_only
@pytest.mark.parametrize("mode", ["min", "max"])
def test_lightnings_monitor_is_checked_too(mode):
    from lightning.pytorch.callbacks import EarlyStopping

    callbacks = [EarlyStopping("val_acc", mode=mode)]
    in_lightning(Toy(), rows(4), adam(), lambda outputs: {"val_acc": 0.5}, callbacks=callbacks)
    advice = [found["advice"] for found in findings("best-metric-reversed")]
    assert advice == ['Pass mode="max" beside monitor="val_acc".'] * (mode == "min")
