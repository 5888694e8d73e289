"""A loss counts as much with accumulation as in one large batch."""

import peft
import pytest
import torch
import transformers
from torch.nn import functional as F
from transformers import Trainer, TrainerCallback

from tests.guards.test_updates import ONE_SGD_STEP
from tests.support.toys import (
    Stream,
    Toy,
    bert,
    classified,
    distance,
    finding,
    findings,
    llama,
    logged,
    rows,
    stop_at,
    text,
    trained,
    warnings,
)

SMOOTHED = {"label_smoothing_factor": 0.1}


class TakesKeywords(Toy):
    """Trainer takes **kwargs to mean that the loss is divided by num_items_in_batch."""

    def __init__(self, divide=None):
        super().__init__()
        self.divide = divide

    def forward(self, x, labels=None, **kwargs):
        output = super().forward(x, labels)
        if self.divide:
            output["loss"] = self.divide(output["loss"] * len(x), kwargs["num_items_in_batch"])
        return output


class OwnMean(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs)["loss"]


class DividesItself(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs)["loss"] * (1 / self.args.gradient_accumulation_steps)


class DividesEachTerm(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        output = model(**inputs)
        return output["loss"] / 4 + output["logits"].pow(2).mean() * 0.25


class WritesToItsBatch(Toy):
    def forward(self, x, labels=None, **kwargs):
        return super().forward(x, labels) | {"loss": (self.head(self.hidden(x.clamp_(0, 9))) - labels).pow(2).mean()}


def sum_over_a_constant(outputs, labels, num_items_in_batch=None):
    return (outputs["logits"] - labels).pow(2).sum() / 8


def plain_sum(outputs, labels, num_items_in_batch=None):
    return torch.nn.functional.mse_loss(outputs["logits"], labels, reduction="sum")


def bounded_sum(outputs, labels, num_items_in_batch=None):
    return plain_sum(outputs, labels).double().clamp(max=1e4).nan_to_num().float()


def mean_of(outputs, labels, num_items_in_batch=None):
    return (outputs["logits"] - labels).pow(2).mean()


class Unlabelled(Toy):
    def forward(self, x, labels=None):
        return super().forward(x, x)


@pytest.mark.parametrize(
    ("model", "data", "options"),
    [
        (bert, classified(8), {}),
        (TakesKeywords, rows(8), {}),
        (TakesKeywords, rows(8), {"kind": OwnMean}),
        (WritesToItsBatch, rows(8), {}),
        (Unlabelled, rows(8), {"init": {"compute_loss_func": mean_of}}),
        (lambda: peft.get_peft_model(bert(), peft.LoraConfig(task_type="SEQ_CLS")), classified(8), {}),
        (lambda: llama(1, 16), [{"input_ids": r["input_ids"], "labels": r["input_ids"]} for r in text(8, 8)], SMOOTHED),
    ],
)
def test_accumulation_does_not_inflate_the_gradient(model, data, options):
    whole = trained(model(), data, batch=8, ours=False, **ONE_SGD_STEP, **options)
    stock, ours = (trained(model(), data, accumulate=4, ours=ours, **ONE_SGD_STEP, **options) for ours in (False, True))
    assert distance(ours, whole) < 1e-6
    assert logged(ours, "loss") == pytest.approx(logged(whole, "loss"), abs=1e-4)
    assert [f["evidence"]["factor"] for f in findings("gradient-inflated")] == [4] * (distance(stock, whole) > 1e-4)


@pytest.mark.parametrize(
    ("model", "data", "options"),
    [
        (llama, text(8, 16), {}),
        (lambda: TakesKeywords(lambda total, items: total / items), rows(8), {}),
        (lambda: TakesKeywords(lambda total, items: total / max(int(items), 1)), rows(8), {}),
        (lambda: TakesKeywords(lambda total, items: total / torch.tensor(items)), rows(8), {}),
        (TakesKeywords, rows(8), {"kind": DividesItself}),
        (TakesKeywords, rows(8), {"kind": DividesEachTerm}),
        (Unlabelled, rows(8), {"init": {"compute_loss_func": sum_over_a_constant}}),
        (Unlabelled, rows(8), {"init": {"compute_loss_func": plain_sum}}),
        (Unlabelled, rows(8), {"init": {"compute_loss_func": bounded_sum}}),
    ],
)
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_a_loss_that_is_right_is_left_alone(model, data, options):
    stock, ours = (trained(model(), data, accumulate=4, ours=ours, **ONE_SGD_STEP, **options) for ours in (False, True))
    assert (distance(ours, stock), warnings()) == (0, [])


def counted(errors, items):
    return errors.sum() / items


def mean(errors, items):
    return errors.mean()


def margin(errors, items):
    return torch.nn.functional.multi_margin_loss(errors * torch.arange(2), torch.zeros(len(errors), dtype=torch.long))


class InStages(Toy):
    """Each eight rows have the next loss."""

    def __init__(self, *losses):
        super().__init__()
        self.losses = losses

    def forward(self, x, labels=None, num_items_in_batch=None, **kwargs):
        stage = int(x[0]) // 8
        errors = (super().forward(x, labels)["logits"] - labels).square()
        return {"loss": self.losses[stage](errors, len(x) if num_items_in_batch is None else num_items_in_batch)}


def in_stages(*losses, **options):
    options = ONE_SGD_STEP | {"max_steps": len(losses), "learning_rate": 0.1} | options
    return trained(InStages(*losses), Stream(8 * len(losses)), **options)


@pytest.mark.parametrize(
    "losses",
    [
        [mean, counted, mean],
        [mean, lambda errors, items: errors.sum() / int(items)],
        [mean, lambda errors, items: errors.mean() + 0.1 * errors.sqrt().mean()],
        [counted, mean, counted],
        [margin],
    ],
    ids=["first a mean", "then a number", "then with a penalty", "later a mean", "a margin loss"],
)
def test_each_form_of_a_loss_gets_its_own_weight(losses):
    assert distance(in_stages(*losses, accumulate=4), in_stages(*losses, batch=8, ours=False)) < 1e-6
    assert warnings() == ["gradient-inflated"]


def test_a_run_that_began_with_an_unproven_loss_is_not_divided_later():
    losses = lambda errors, items: errors.mean() + 0.1 * errors.sqrt().mean(), mean
    assert distance(*(in_stages(*losses, accumulate=4, ours=ours) for ours in (False, True))) == 0


SUMS = {
    "negated": lambda errors, items: -(-errors).sum(),
    "by -1": lambda errors, items: -1 * (-errors).sum(),
    "taken from 1": lambda errors, items: 1 - (-errors).sum(),
    "half": lambda errors, items: 0.5 * errors.sum(),
    "by 2": lambda errors, items: errors.sum() / 2,
    "of two": lambda errors, items: 0.3 * (errors.sum() + 1.0 * errors.sqrt().sum()),
    "a window's": lambda errors, items: 0.7 * (errors.mean() / 3),
    "a VAE's": lambda errors, items: errors.sum() + 0.001 * errors.sqrt().sum(),
    "smoothed": lambda errors, items: torch.nn.functional.cross_entropy(
        errors * torch.arange(2), torch.zeros(len(errors), dtype=torch.long), reduction="sum", label_smoothing=0.1
    ),
    "of rows": lambda errors, items: torch.stack([row.mean() for row in errors]).sum(),
    "stacked": lambda errors, items: torch.stack([errors.sum(), errors.sqrt().sum()]).sum(),
    "as for DataParallel": lambda errors, items: errors.sum().mean(),
    "guarded": lambda errors, items: torch.where(errors.isfinite().all(), errors.sum(), 0.0),
    "without NaN": lambda errors, items: errors.nansum(),
    "a norm": lambda errors, items: errors.norm() ** 2,
    "a product": lambda errors, items: torch.einsum("bi,bi->", errors, errors),
    "indexed": lambda errors, items: errors.sum(0)[0],
    "by a tensor": lambda errors, items: torch.tensor([0.3]).mul(errors.sum()).squeeze(),
    "averaged over features": lambda errors, items: errors.expand(-1, 5).sum(0).mean(),
    "averaged over tasks": lambda errors, items: torch.stack([errors.sum(), errors.sqrt().sum()]).mean(),
    "a mean, times the rows": lambda errors, items: torch.nn.functional.l1_loss(errors, 0 * errors) * len(errors),
    "beside a far larger penalty": lambda errors, items: errors.sum() + (1e4 + 0 * errors[0]).sum(),
    "of each row's mean": lambda errors, items: sum(torch.nn.functional.l1_loss(row, 0 * row) for row in errors),
    "over a constant": lambda errors, items: errors.sum() / 128,
    "a coefficient that holds the accumulation": lambda errors, items: 0.7 / 3 * errors.mean(),
    "divided before the mean": lambda errors, items: (errors / 3).mean(),
    "weighted by element": lambda errors, items: F.binary_cross_entropy_with_logits(
        errors, torch.ones_like(errors), torch.full_like(errors, 1 / 3)
    ),
    "with a factor in the addition": lambda errors, items: torch.add(torch.zeros(()), errors.mean(), alpha=1 / 3),
    "a window's, by features": lambda errors, items: (errors.mean(0) / 3).sum(),
}


@pytest.mark.parametrize("loss", SUMS.values(), ids=SUMS)
def test_a_loss_that_adds_up_over_its_micro_batches_is_left_alone(loss):
    options = ONE_SGD_STEP | {"batch": 4, "accumulate": 3}
    runs = (trained(InStages(loss, loss), rows(12), ours=ours, **options) for ours in (False, True))
    assert (distance(*runs), warnings()) == (0, [])


BARE_MEANS = {
    "negated": lambda errors, items: -(-errors).mean(),
    "0-D": lambda errors, items: errors.squeeze().mean(),
    "as for DataParallel": lambda errors, items: errors.mean().mean(),
    "of torch's loss": lambda errors, items: F.l1_loss(errors, 0 * errors),
    "of torch's loss for each element": lambda errors, items: F.l1_loss(errors, 0 * errors, reduction="none").mean(),
    "smoothed": lambda errors, items: torch.nn.CrossEntropyLoss(label_smoothing=0.1)(
        errors * torch.arange(2), torch.zeros(len(errors), dtype=torch.long)
    ),
    "of soft labels": lambda errors, items: F.cross_entropy(
        errors * torch.arange(2), torch.full((len(errors), 2), 0.5)
    ),
    "of distillation": lambda errors, items: F.kl_div(errors, torch.full_like(errors, 0.5), reduction="batchmean"),
    "of a preference": lambda errors, items: -F.logsigmoid(errors).mean(),
}


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("loss", BARE_MEANS.values(), ids=BARE_MEANS)
def test_a_bare_mean_is_divided(loss, batch):
    ours = in_stages(loss, batch=batch, accumulate=8 // batch)
    found = finding("gradient-inflated")
    assert (found["severity"], found["corrected"], found["evidence"]["proven"]) == ("warning", True, True)
    assert distance(ours, in_stages(loss, batch=8, ours=False)) < 1e-6


def suspicion():
    found = finding("gradient-inflated")
    assert (found["severity"], found["corrected"], found["evidence"]["proven"]) == ("info", False, False)
    return found["message"]


SUSPECTS = {
    "with a coefficient": lambda errors, items: 0.3 * errors.mean(),
    "over its own count": lambda errors, items: errors.sum() / (errors >= 0).sum(),
    "of sums": lambda errors, items: errors.sum(1).mean(),
    "with a penalty": lambda errors, items: errors.mean() + errors.sqrt().mean(),
    "beside a counted term": lambda errors, items: counted(errors, items) + 0.1 * errors.mean(),
}


@pytest.mark.parametrize("loss", SUSPECTS.values(), ids=SUSPECTS)
def test_any_other_mean_is_a_suspicion_and_is_left(loss):
    assert distance(*(in_stages(loss, accumulate=4, ours=ours) for ours in (False, True))) == 0
    assert "4 times too" in suspicion()


@pytest.mark.parametrize("loss", [counted, lambda errors, items: errors.mean() / 4, lambda errors, items: errors.sum()])
def test_a_loss_that_shows_its_weight_is_no_suspect(loss):
    in_stages(loss, accumulate=4)
    assert findings("gradient-inflated") == []


def quarter(parameters):
    for weight in parameters:
        weight.grad.data /= 4


class DividingCallback(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        quarter(model.parameters())


class DividingTrainer(Trainer):
    def training_step(self, model, *args):
        loss = super().training_step(model, *args)
        if self.accelerator.sync_gradients:
            quarter(model.parameters())
        return loss


class DividingOptimizer(torch.optim.SGD):
    def step(self, closure=None):
        quarter(self.param_groups[0]["params"])
        return super().step(closure)


def in_a_callback(model):
    return [DividingCallback()], {}


def in_training_step(model):
    return [], {"kind": DividingTrainer}


def in_the_optimizer(model):
    return [], {"init": {"optimizers": (DividingOptimizer(model.parameters(), lr=1.0), None)}}


def in_a_step_hook(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    optimizer.register_step_pre_hook(lambda *_: quarter(model.parameters()))
    return [], {"init": {"optimizers": (optimizer, None)}}


def in_tensor_hooks(model):
    for weight in model.parameters():
        weight.register_hook(lambda gradient: gradient / 4)
    return [], {}


def in_a_hook_on_the_loss(model):
    model.register_forward_hook(lambda module, inputs, output: output["loss"].register_hook(lambda g: g / 4) and None)
    return [], {}


@pytest.mark.parametrize(
    "where", [in_a_callback, in_training_step, in_the_optimizer, in_a_step_hook, in_tensor_hooks, in_a_hook_on_the_loss]
)
def test_a_gradient_that_the_script_divides_is_not_divided_again(where):
    callbacks, options = where(model := TakesKeywords())
    ours = trained(model, rows(8), *callbacks, accumulate=4, **ONE_SGD_STEP, **options)
    assert "may rescale the gradient" in suspicion()
    assert distance(ours, trained(Toy(), rows(8), batch=8, ours=False, **ONE_SGD_STEP)) < 1e-6


@pytest.mark.parametrize("loss", [mean, counted, *SUSPECTS.values()])
def test_the_loss_is_computed_once_a_batch_with_the_count_that_trainer_gave(loss):
    def counts(ours):
        given = []
        in_stages(lambda errors, items: given.append(type(items)) or loss(errors, items), accumulate=4, ours=ours)
        return given

    assert counts(True) == counts(False)


def test_a_tensor_that_a_hook_has_packed_is_not_unpacked_twice():
    def once(errors, items):
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: [tensor], list.pop):
            return errors.sum() / items

    assert distance(*(in_stages(once, accumulate=4, ours=ours) for ours in (False, True))) == 0


def summed_ctc():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    convolutions = {"conv_dim": [8], "conv_stride": [2], "conv_kernel": [2], "num_conv_pos_embeddings": 4}
    config = transformers.Wav2Vec2Config(**sizes, **convolutions, mask_time_prob=0.0, ctc_loss_reduction="sum")
    return transformers.Wav2Vec2ForCTC(config)


def test_a_sum_of_transformers_own_is_left_alone():
    data = [{"input_values": torch.arange(32.0).add(i).sin(), "labels": torch.tensor([4, 5 + i])} for i in range(8)]
    runs = (trained(summed_ctc(), data, accumulate=4, ours=ours, **ONE_SGD_STEP) for ours in (False, True))
    assert (distance(*runs), findings("gradient-inflated")) == (0, [])


@pytest.mark.newest_only
@pytest.mark.parametrize(("model", "data"), [(bert, classified(8)), (lambda: llama(1, 16), text(8, 8))])
def test_a_compiled_model_of_transformers_gets_the_right_gradient(model, data):
    compiled = {"torch_compile": True, "torch_compile_backend": "aot_eager"}
    whole = trained(model(), data, batch=8, ours=False, **ONE_SGD_STEP)
    try:
        assert distance(trained(model(), data, accumulate=4, **ONE_SGD_STEP, **compiled), whole) < 1e-5
    finally:
        torch.compiler.reset()


ADAM = {"accumulate": 4, "max_steps": 6, "max_grad_norm": 0}


@pytest.mark.parametrize("written_with", [False, {"mode": "watch"}, {"disable": "loss-weight"}])
def test_a_checkpoint_goes_on_at_the_scale_it_was_trained_with_through_later_resumes(tmp_path, written_with):
    whole = trained(TakesKeywords(), rows(48), ours=False, **ADAM)
    trained(TakesKeywords(), rows(48), stop_at(2), out=tmp_path, ours=written_with, **ADAM)
    trained(TakesKeywords(), rows(48), stop_at(4), out=tmp_path, resume=True, **ADAM)
    assert distance(trained(TakesKeywords(), rows(48), out=tmp_path, resume=True, **ADAM), whole) == 0
    found = finding("gradient-inflated")
    assert ("scale that checkpoint-4 was trained with, 4 times" in found["action"], found["corrected"]) == (True, False)


@pytest.mark.parametrize("settings", [True, {"disable": "resume"}])
def test_a_corrected_run_goes_on_corrected(tmp_path, settings):
    whole = trained(TakesKeywords(), rows(48), out=tmp_path, save_steps=2, ours=settings, **ADAM)
    assert distance(trained(TakesKeywords(), rows(48), resume=tmp_path / "checkpoint-2", **ADAM), whole) == 0


@pytest.mark.parametrize(("before", "after"), [(1, 4), (4, 2), (4, 1)])
def test_the_scale_of_a_stock_checkpoint_outlasts_a_new_accumulation(tmp_path, before, after):
    def run(accumulate, *callbacks, **options):
        plan = ONE_SGD_STEP | {"max_steps": 4, "learning_rate": 0.01, "batch": 8 // accumulate} | options
        return trained(TakesKeywords(), rows(32), *callbacks, accumulate=accumulate, out=tmp_path, **plan)

    whole = run(before, ours=False)
    run(before, stop_at(2), ours=False)
    assert distance(run(after, resume=True), whole) < 1e-6


def test_the_advice_for_a_loss_function_names_it():
    trained(Unlabelled(), rows(8), accumulate=4, init={"compute_loss_func": mean_of})
    assert finding("gradient-inflated")["advice"].startswith("In compute_loss_func")


def test_watching_names_an_inflated_gradient_and_leaves_it():
    stock, ours = (trained(TakesKeywords(), rows(8), accumulate=2, ours=ours) for ours in (False, {"mode": "watch"}))
    assert (distance(ours, stock), ours.model.seen, warnings()) == (0, stock.model.seen, ["gradient-inflated"])


class Logging(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, **kwargs):
        pass


def test_a_resume_that_adds_a_dividing_callback_is_not_divided_twice_and_is_warned(tmp_path):
    plan = ADAM | {"optim": "sgd"}
    whole = trained(TakesKeywords(), rows(48), out=tmp_path, save_steps=2, **plan)
    resumed = trained(TakesKeywords(), rows(48), DividingCallback(), resume=tmp_path / "checkpoint-2", **plan)
    assert distance(resumed, whole) < 1e-6
    found = finding("gradient-inflated")
    assert (found["severity"], found["evidence"]["proven"]) == ("warning", False)


def test_a_short_last_update_is_left_where_the_script_may_make_up_for_it():
    runs = (trained(Toy(), rows(6), Logging(), accumulate=2, max_steps=2, ours=ours) for ours in (False, True))
    assert (distance(*runs), "last-window-misweighted" in warnings()) == (0, False)
