"""A micro-batch is split only where the loss of training is a sum or mean over its rows."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.device.memory.test_recovery import DEVICE, only, remedies, roomy, run
from tests.support import simdev
from tests.support.toys import bert, classified, distance, finding, llama, text

PLAN = {"data": classified(32, 64), "batch": 16, "accumulate": 1, "max_steps": 2, "optim": "sgd", "max_grad_norm": 0}


class Encoder(nn.Module):
    """In training its loss is `loss_of(model, vectors, losses)`, from the rows' embeddings and cross-entropies."""

    def __init__(self, loss_of, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.dropout, self.head = nn.Embedding(256, 256), nn.Dropout(dropout), nn.Linear(256, 2)
        self.register_buffer("queue", torch.zeros(256))
        self.loss_of, self.seen = loss_of, []

    def forward(self, input_ids, labels=None):
        vectors = self.dropout(self.embed(input_ids).tanh()).mean(1)
        losses = functional.cross_entropy(self.head(vectors).float(), labels, reduction="none")
        self.seen.append(len(labels))
        return {"loss": self.loss_of(self, vectors.float(), losses) if self.training else losses.mean()}


def contrast(vectors, reduction="mean"):
    return functional.cross_entropy(vectors @ vectors.T, torch.arange(len(vectors), device=DEVICE), reduction=reduction)


def with_a_queue(model, vectors, losses):
    loss = (losses + vectors @ model.queue.clone()).mean()
    model.queue.copy_(vectors.detach().mean(0))
    return loss


COUPLED = {
    "contrastive": lambda model, vectors, losses: losses.mean() + contrast(vectors),
    "weight of zero": lambda model, vectors, losses: losses.mean() + 0 * contrast(vectors),
    "small, by row": lambda model, vectors, losses: (losses + 1e-3 * contrast(vectors, "none")).mean(),
    "with gradients only": lambda model, vectors, losses: (
        losses.mean() + (torch.is_grad_enabled() and contrast(vectors))
    ),
    "variance": lambda model, vectors, losses: losses.mean() - 1e-4 * vectors.var(0).mean(),
    "balance": lambda model, vectors, losses: losses.mean() + 1e-4 * vectors.softmax(1).mean(0).square().sum(),
    "root": lambda model, vectors, losses: losses.mean().sqrt(),
    "ratio": lambda model, vectors, losses: losses.sum() / vectors.norm(dim=1).sum(),
    "detached weights": lambda model, vectors, losses: (losses * losses.detach() / losses.detach().mean()).mean(),
    "hardest": lambda model, vectors, losses: losses.topk(max(len(losses) // 2, 1)).values.mean(),
    "warming up, by row": lambda model, vectors, losses: (losses + 0.0 * contrast(vectors, "none")).mean(),
    "the eight hardest": lambda model, vectors, losses: losses[losses >= losses.sort().values[-8:][0]].mean(),
    "mixup": lambda model, vectors, losses: (losses + 1e-9 * vectors[torch.randperm(len(losses))].sum(1)).mean(),
    "normalised": lambda model, vectors, losses: losses.mean() / losses.mean().detach(),
    "earlier rows": lambda model, vectors, losses: (losses + 1e-3 * vectors.cumsum(0).sum(1)).mean(),
    "queue": with_a_queue,
}


def on_half_the_peak(**options):
    right, peak = roomy(**options)
    simdev.reset(0.5 * peak)
    return run(ours=only("split"), **options), right


@pytest.mark.parametrize("name", COUPLED)
@pytest.mark.thinned
def test_a_loss_that_couples_the_rows_in_training_is_not_split(name):
    with pytest.raises(torch.OutOfMemoryError):
        on_half_the_peak(model=lambda: Encoder(COUPLED[name], dropout=0.1), bf16=True, **PLAN)
    assert "split: its loss is not a sum or mean over rows" in finding("oom-fatal")["action"]


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda model, vectors, losses: losses.mean(),
        lambda model, vectors, losses: losses.sum() / 16,
        lambda model, vectors, losses: (0.5 * losses.mean() + vectors.norm(dim=1).mean()).mean(),
    ],
    ids=["mean", "a sum in training alone", "a penalty on each row"],
)
def test_a_loss_of_each_row_alone_is_split(loss_of):
    assert distance(*on_half_the_peak(model=lambda: Encoder(loss_of), **PLAN)) < 1e-6
    assert remedies() == ["split"]


def test_a_term_that_sets_in_later_ends_the_splitting():
    def after_a_warmup(model, vectors, losses):
        return losses.mean() + contrast(vectors) if len(model.seen) > 6 else losses.mean()

    with pytest.raises(torch.OutOfMemoryError):
        on_half_the_peak(model=lambda: Encoder(after_a_warmup), **PLAN | {"max_steps": 8})
    assert "gained or lost a term" in finding("oom-fatal")["action"]
    assert finding("oom-recovered")["step"] < finding("oom-fatal")["step"]


def padded(data):
    return [row | {"attention_mask": (torch.arange(64) < 64 - 4 * (i % 3)).long()} for i, row in enumerate(data)]


def with_sdpa(model):
    model.config._attn_implementation = "sdpa"
    return model


@pytest.mark.parametrize(
    "options",
    [
        {"model": lambda: bert(2, 32, 0.1), "data": padded(classified(32, 64)), "bf16": True},
        {"model": lambda: llama(2, dropout=0.1), "data": padded(text(32)), "label_smoothing_factor": 0.1},
        {"model": lambda: with_sdpa(llama(2, dropout=0.1)), "data": padded(text(32))},
    ],
    ids=["encoder", "label smoothing", "sdpa"],
)
def test_dropout_and_padding_do_not_stand_in_the_way(options):
    on_half_the_peak(**PLAN | options)
    assert remedies() == ["split"]
