"""An evaluation that is short of memory gives the metrics that it would have given on a larger device."""

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, T5Config, T5ForConditionalGeneration, Trainer

from observatory import ObservatoryCallback
from tests.device.memory.test_recovery import heavy, longest_first, mean_of_rows, roomy, run
from tests.support import simdev
from tests.support.toys import (
    MIB,
    RELEASE,
    AfterStep,
    arguments,
    distance,
    finding,
    findings,
    llama,
    logged,
    text,
    trainer,
)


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


@pytest.mark.parametrize("fits_at_last", [True, False])
def test_preprocessing_that_runs_out_of_memory_gives_the_same_metrics(fits_at_last):
    calls = []

    def likeliest(logits, labels):
        calls.append(logits.device.type)
        if len(calls) == 2 or (len(calls) > 2 and not fits_at_last and not logits.is_cpu):
            simdev.fail_allocation(1)
        return logits.log_softmax(-1).argmax(-1)

    right = evaluate(False, preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1))
    assert evaluate(True, preprocess_logits_for_metrics=likeliest) == right
    assert ("cpu" not in calls, finding("oom-recovered")["evidence"]["exact"]) == (fits_at_last, fits_at_last)


def test_exactness_keeps_preprocessing_on_the_device():
    def too_large(logits, labels):
        return logits.new_empty(1 << 32)

    with pytest.raises(torch.OutOfMemoryError):
        evaluate({"exact": True}, preprocess_logits_for_metrics=too_large)
    assert "exact=True forbids preprocessing" in finding("oom-fatal")["action"]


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


# Whatever a prediction_step takes and gives.


def wide(model, module=""):
    """Each row takes 1 MiB more on its way through this module."""

    def take(module, args, kwargs):
        first = next(value for value in (*args, *kwargs.values()) if torch.is_tensor(value))
        torch.empty(len(first) * MIB, dtype=torch.uint8, device=first.device)

    model.get_submodule(module).register_forward_pre_hook(take, with_kwargs=True)
    return model


class Gives(torch.nn.Module):
    def __init__(self, outputs):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.outputs = torch.nn.Linear(4, 4), outputs

    def forward(self, x, labels=None):
        y = self.head(x)
        return {"out": self.outputs(y)} | ({} if labels is None else {"loss": y.square().mean()})


def points(n=16, label=lambda i: i % 4):
    generator = torch.Generator().manual_seed(1)
    return [{"x": torch.randn(4, generator=generator)} | ({"labels": label(i)} if label else {}) for i in range(n)]


def predicted(ours, outputs=lambda y: y, data=None, **options):
    built = trainer(wide(Gives(outputs)), None, ours=ours, per_device_eval_batch_size=8, **options)
    result = built.predict(data or points())
    return result.predictions, result.label_ids, result.metrics.get("test_loss"), getattr(built, "kept", None)


def assert_as_stock(work, rows_that_fit=4, **options):
    simdev.reset()
    right = work(False, **options)
    simdev.reset((rows_that_fit + 0.9) * MIB)
    (got, shape), (right, right_shape) = map(pytree.tree_flatten, (work(True, **options), right))
    assert shape == right_shape
    for leaf, right_leaf in zip(got, right, strict=True):
        assert np.shape(leaf) == np.shape(right_leaf)
        assert leaf is right_leaf is None or np.allclose(leaf, right_leaf, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "outputs",
    [
        lambda y: y.T,
        lambda y: y.flatten(),
        lambda y: y[:, 0].squeeze(),
        lambda y: (y, y.square().sum(), y.square().mean()),
        list,
    ],
    ids=["rows last", "flat", "squeezed", "a sum and a mean", "a list of rows"],
)
def test_outputs_are_joined_as_the_whole_batch_would_have_had_them(outputs):
    assert_as_stock(predicted, 2, outputs=outputs, data=points(13), eval_do_concat_batches=False)


def test_rows_are_predicted_one_by_one_where_two_do_not_fit():
    assert_as_stock(predicted, 1, data=points(label=None))


@pytest.mark.parametrize("outputs", [lambda y: y @ y.T, lambda y: (y, y.amax(0))], ids=["pairs", "a statistic"])
def test_outputs_that_span_the_rows_are_not_split(outputs):
    simdev.reset(4.9 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        predicted(True, outputs, points(label=None))
    assert "outputs" in finding("oom-fatal")["action"]


@pytest.mark.parametrize(("pad", "beams"), [(0, 1), (5, 2)])
def test_generated_text_is_padded_as_generate_pads_it(pad, beams):
    def generated(ours):
        torch.manual_seed(0)
        sizes = {"vocab_size": 8, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        config = T5Config(**sizes, pad_token_id=pad, eos_token_id=1, decoder_start_token_id=0)
        model = wide(T5ForConditionalGeneration(config), "encoder")
        model.generation_config.max_length = 2

        def note_lengths(module, args, kwargs):
            lengths[:] = kwargs["input_ids"][:, 0].tolist()

        def allowed(row, ids):
            return [1] if len(ids) >= lengths[row] else [2, 3]

        lengths = []
        model.encoder.register_forward_pre_hook(note_lengths, with_kwargs=True)
        args = arguments(Seq2SeqTrainingArguments, predict_with_generate=True, per_device_eval_batch_size=4)
        built = Seq2SeqTrainer(model, args, callbacks=[ObservatoryCallback()] * ours)
        data = [{"input_ids": [length, 6], "labels": [2, 1]} for length in (2, 3, 6, 4)]
        result = built.predict(data, max_length=8, num_beams=beams, prefix_allowed_tokens_fn=allowed)
        return result.predictions, result.metrics["test_loss"]

    assert_as_stock(generated, 2)


class Keeps(Trainer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.kept = []

    def prediction_step(self, model, inputs, *args, **kwargs):
        self.kept.extend(inputs["labels"].tolist())
        return super().prediction_step(model, inputs, *args, **kwargs)


def test_what_a_prediction_step_keeps_is_kept_once():
    assert_as_stock(predicted, kind=Keeps)


class ScoresTheEnd(Trainer):
    def prediction_step(self, model, inputs, *args, **kwargs):
        inputs["input_ids"], inputs["labels"] = inputs["input_ids"][:, -8:], inputs["labels"][:, -8:]
        return super().prediction_step(model, inputs, *args, **kwargs)


COUNTS = pytest.mark.skipif(RELEASE < (5, 0), reason="it may take a mean there, of labels that the batch does not show")


@pytest.mark.parametrize("rows_that_fit", [100, pytest.param(4, marks=COUNTS)])
def test_a_prediction_step_may_change_its_batch(rows_that_fit):
    def metrics(ours):
        is_whole = rows_that_fit > 8
        init = {"compute_metrics": lambda prediction: {"width": is_whole and prediction.inputs.shape[1]}}
        options = {"kind": ScoresTheEnd, "init": init, "include_for_metrics": ["inputs"]}
        result = trainer(wide(llama(1, 16)), None, ours=ours, **options).evaluate(text(16, 16))
        return result["eval_loss"], result["eval_width"]

    assert_as_stock(metrics, rows_that_fit)


def test_a_prediction_without_labels_does_not_decide_how_a_later_loss_is_weighed():
    def loss(ours):
        def predict(step, control):
            built.predict([{"input_ids": row["input_ids"]} for row in text(8, 16)])

        plan = {"batch": 1, "max_steps": 1, "eval_strategy": "steps", "eval_steps": 1, "ours": ours}
        built = trainer(wide(llama(1, 16)), text(8, 16), AfterStep(predict), init={"eval_dataset": text(8, 16)}, **plan)
        built.train()
        return logged(built, "eval_loss")

    assert_as_stock(loss)


def test_a_batch_of_like_rows_does_not_decide_how_unlike_ones_are_weighed():
    def loss(ours):
        built = trainer(wide(llama(1, 16)), None, ours=ours, init={"compute_loss_func": mean_of_rows})
        return built.evaluate(longest_first(16))["eval_loss"]

    assert_as_stock(loss)


def test_a_batch_without_a_label_is_split_as_the_others_were():
    data = text(8, 16) + [row | {"labels": torch.full((16,), -100)} for row in text(8, 16)]
    assert_as_stock(lambda ours: trainer(wide(llama(1, 16)), None, ours=ours).predict(data).predictions)


class Scales(Trainer):
    def prediction_step(self, model, inputs, *args, **kwargs):
        inputs["x"] /= 2
        return super().prediction_step(model, inputs, *args, **kwargs)


def test_a_batch_that_was_written_to_is_not_evaluated_again_in_silence():
    simdev.reset(4.9 * MIB)
    predicted(True, kind=Scales)
    assert "writes to its batch" in finding("oom-recovered")["action"]
