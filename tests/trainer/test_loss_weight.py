"""A loss counts as much with accumulation as in one large batch."""

import pytest
import torch
from transformers import Trainer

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
    text,
    trained,
    warnings,
)
from tests.trainer.test_updates import ONE_SGD_STEP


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


def sum_over_its_rows(outputs, labels, num_items_in_batch=None):
    return (outputs["logits"] - labels).pow(2).sum() / len(labels)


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
        (Unlabelled, rows(8), {"init": {"compute_loss_func": sum_over_its_rows}}),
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


def dropped(errors, items):
    """As a compute_loss that takes only the logits from super()."""
    return counted(errors, items).detach() * 0 + errors.mean()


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
        [dropped],
        [mean, counted, mean],
        [mean, lambda errors, items: errors.sum() / int(items)],
        [counted, mean, counted],
        [margin],
    ],
    ids=["the count is dropped", "first a mean", "then a number", "later a mean", "a margin loss"],
)
def test_each_form_of_a_loss_gets_its_own_weight(losses):
    assert distance(in_stages(*losses, accumulate=4), in_stages(*losses, batch=8, ours=False)) < 1e-6
    assert warnings() == ["gradient-inflated"]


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
    "a window's, by features": lambda errors, items: (errors.mean(0) / 3).sum(),
}


@pytest.mark.parametrize("loss", SUMS.values(), ids=SUMS)
def test_a_sum_is_one_however_it_is_written(loss):
    options = ONE_SGD_STEP | {"batch": 4, "accumulate": 3}
    runs = (trained(InStages(loss, loss), rows(12), ours=ours, **options) for ours in (False, True))
    assert (distance(*runs), warnings()) == (0, [])


MEANS = {
    "negated": lambda errors, items: -(-errors).mean(),
    "by a reciprocal": lambda errors, items: (
        errors.sum() * (1 / (3 * len(errors))) if len(errors) > 1 else errors.mean() / 3
    ),
    "with a coefficient": lambda errors, items: 0.3 * errors.sum() / len(errors),
    "of rows": lambda errors, items: torch.stack([row.sum() for row in errors]).mean(),
    "beside a sum": lambda errors, items: errors.sum() / len(errors) + (errors[:1] * 0).sum(),
    "of sums": lambda errors, items: errors.sum(1).mean(),
    "0-D": lambda errors, items: errors.squeeze().mean(),
    "without NaN": lambda errors, items: errors.nanmean(),
    "summed over features": lambda errors, items: errors.mean(0).sum(),
    "summed over tasks": lambda errors, items: torch.stack([errors.mean(), errors.sqrt().mean()]).sum(),
    "divided first": lambda errors, items: (errors / len(errors)).sum(),
    "of halves": lambda errors, items: (0.5 * errors).sum(1).mean(),
}


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("loss", MEANS.values(), ids=MEANS)
def test_a_mean_is_one_however_it_is_written(loss, batch):
    ours = in_stages(loss, batch=batch, accumulate=8 // batch)
    assert distance(ours, in_stages(loss, batch=8, ours=False)) < 1e-6
    assert warnings() == ["gradient-inflated"]


@pytest.mark.parametrize("count", [2, 4, 7])
def test_a_sum_over_a_count_from_elsewhere_is_a_mean(count):
    """Such as the collator's count of tokens, or the batch size of the arguments."""
    ours = in_stages(lambda errors, items: errors.sum() / (3 * count), batch=4, accumulate=2)
    assert distance(ours, in_stages(lambda errors, items: errors.sum() / (6 * count), batch=8, ours=False)) < 1e-6


def test_a_plain_sum_gets_no_further_pass():
    passes = []
    in_stages(lambda errors, items: passes.append(None) or errors.sum(), accumulate=4)
    assert len(passes) == 4


def test_the_further_passes_log_nothing():
    class LogsItsLoss(Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            self.log({"part": (loss := model(**inputs)["loss"]).item()})
            return loss

    runs = (trained(TakesKeywords(), rows(8), accumulate=4, kind=LogsItsLoss, ours=ours) for ours in (False, True))
    stock, ours = (logged(built, "part") for built in runs)
    assert (ours, warnings()) == (stock, ["gradient-inflated"])


@pytest.mark.parametrize("reduce", [torch.mean, torch.sum])
@pytest.mark.parametrize("seed", range(8))
def test_random_draws_turn_no_mean_into_a_sum_or_back(reduce, seed):
    in_stages(lambda errors, items: reduce(errors * torch.rand_like(errors)), accumulate=4, seed=seed)
    assert warnings() == ["gradient-inflated"] * (reduce is torch.mean)


def test_a_contrastive_loss_is_a_mean_although_it_grows_with_its_rows():
    in_stages(lambda errors, items: -(1e-3 * errors * errors.T).log_softmax(1).diag().mean(), accumulate=4)
    assert warnings() == ["gradient-inflated"]


@pytest.mark.parametrize(("coefficients", "severity"), [([1], "warning"), ([0, 1], "warning"), ([0.005], "info")])
def test_a_mean_that_is_added_to_a_counted_loss_is_named_and_left(coefficients, severity):
    losses = [lambda errors, items, c=c: counted(errors, items) + c * errors.mean() for c in coefficients]
    assert distance(*(in_stages(*losses, accumulate=4, ours=ours) for ours in (False, True))) == 0
    assert (finding("gradient-inflated")["severity"], finding("gradient-inflated")["step"]) == (severity, len(losses))


def test_a_penalty_that_is_added_to_a_counted_loss_is_named():
    in_stages(lambda errors, items: counted(errors, items) + errors.mean(0).sum(), accumulate=4)
    assert finding("gradient-inflated")["action"] == "It is left as it is."


def test_a_count_that_reaches_the_loss_by_another_way_is_seen():
    class Keeps(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            model.divide = lambda total, _: total / num_items_in_batch
            return super().training_step(model, inputs, num_items_in_batch)

    runs = (trained(TakesKeywords(), rows(8), accumulate=4, kind=Keeps, ours=ours) for ours in (False, True))
    assert (distance(*runs), warnings()) == (0, [])


def test_a_loss_whose_value_is_always_zero_is_said_to_be_untested():
    trained(TakesKeywords(lambda total, items: (total - total.detach()).div(2).sin()), rows(64), accumulate=4)
    assert "was 0 or not finite" in finding("correction-unavailable")["message"]


@pytest.mark.parametrize(("loss", "may_be_a_sum"), [(mean, True), (margin, False)])
def test_a_loss_that_may_be_a_sum_after_all_is_told_the_way_out(loss, may_be_a_sum):
    in_stages(loss, accumulate=4)
    assert ('disable="loss-weight"' in finding("gradient-inflated")["action"]) == may_be_a_sum


def test_the_advice_for_a_loss_function_names_it():
    trained(Unlabelled(), rows(8), accumulate=4, init={"compute_loss_func": mean_of})
    assert finding("gradient-inflated")["advice"].startswith("In compute_loss_func")


def test_a_loss_that_takes_a_gradient_is_left_untested():
    def with_a_penalty(model, x, loss):
        return loss + torch.autograd.grad(loss, model.head.weight, create_graph=True)[0].pow(2).sum()

    models = TakesKeywords(), TakesKeywords()
    models[0].spoil = models[1].spoil = with_a_penalty
    stock, ours = (trained(models[ours], rows(8), accumulate=2, ours=ours) for ours in (False, True))
    assert (distance(ours, stock), warnings()) == (0, ["correction-unavailable"])


def test_watching_names_an_inflated_gradient_and_leaves_it():
    stock, ours = (trained(TakesKeywords(), rows(8), accumulate=2, ours=ours) for ours in (False, {"mode": "watch"}))
    assert (distance(ours, stock), ours.model.seen, warnings()) == (0, stock.model.seen, ["gradient-inflated"])
