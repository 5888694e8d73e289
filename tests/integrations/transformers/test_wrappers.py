"""What users put around Trainer's methods, and how they call them."""

import functools
import types

import pytest
from transformers import Trainer

from tests.support.toys import Toy, distance, report, rows, trained, trainer, warnings


def bound_again(built, name):
    method = getattr(built, name)
    return types.MethodType(functools.wraps(method)(lambda self, *args, **kwargs: method(*args, **kwargs)), built)


def partly_applied(built, name):
    return functools.update_wrapper(functools.partial(getattr(Trainer, name), built), getattr(Trainer, name))


@pytest.mark.parametrize("wrap", [bound_again, partly_applied])
def test_a_wrapper_whose_signature_is_shifted_loses_no_part(wrap):
    built = trainer(Toy(), rows(8), accumulate=2)
    built.training_step = wrap(built, "training_step")
    built.train()
    assert (report()["samples"], warnings()) == (8, [])


class CallsByKeyword(Trainer):
    def compute_loss(self, model, batch, **kwargs):
        return super().compute_loss(model, batch, **kwargs)

    def training_step(self, model, batch, *args):
        loss = self.compute_loss(model=model, batch=self._prepare_inputs(batch)) / 2
        self.accelerator.backward(loss=loss)
        return loss.detach()


class LeavesAnArgumentOut(Trainer):
    def _save_checkpoint(self, *args):
        return super()._save_checkpoint(args[0], None)

    def training_step(self, *args):
        self._save_checkpoint(self.model)
        return super().training_step(*args)


@pytest.mark.parametrize("kind", [CallsByKeyword, LeavesAnArgumentOut])
def test_a_subclass_may_call_its_own_methods_as_it_likes(kind):
    stock, ours = (trained(Toy(), rows(8), kind=kind, accumulate=2, ours=ours) for ours in (False, True))
    assert (distance(stock, ours), warnings()) == (0, [])
