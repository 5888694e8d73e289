"""To a script, `type(trainer)` stands for its own class, although the instance has a subclass of ours."""

from unittest import mock

import pytest
from transformers import Trainer

from tests.support.toys import Toy, distance, report, rows, trainer


def patch_a_method(built):
    old = type(built).compute_loss
    type(built).compute_loss = lambda self, *args, **kwargs: -old(self, *args, **kwargs)


def patch_train(built):
    old = type(built).train
    type(built).train = lambda self: setattr(self.args, "learning_rate", 0.1) or old(self)


def delete_a_method(built):
    del type(built).compute_loss


def patch_for_a_while(built):
    with mock.patch.object(type(built), "compute_loss", side_effect=KeyError), pytest.raises(KeyError):
        built.compute_loss()


def negating(built):
    class Negating(type(built)):
        def compute_loss(self, *args, **kwargs):
            return -super().compute_loss(*args, **kwargs)

    assert issubclass(Negating, type(built))
    return Negating


def swap_the_class(built):
    built.__class__ = negating(built)


def build_a_subclass(built):
    return negating(built)(built.model, built.args, None, rows(8), callbacks=built.callback_handler.callbacks[1:])


@pytest.mark.parametrize(
    "change", [patch_a_method, patch_train, delete_a_method, patch_for_a_while, swap_the_class, build_a_subclass]
)
def test_what_a_script_does_to_the_type_works_as_on_stock(change):
    def run(ours):
        class Mine(Trainer):
            calls = 0

            def compute_loss(self, *args, **kwargs):
                type(self).calls += 1
                return super().compute_loss(*args, **kwargs) ** 2

        built = trainer(Toy(), rows(8), kind=Mine, ours=ours)
        built = change(built) or built
        built.train()
        return built, (built.calls, Mine.calls)

    (stock, stock_calls), (built, calls) = run(False), run(True)
    assert (distance(built, stock), calls, report()["steps"]) == (0, stock_calls, 4)
