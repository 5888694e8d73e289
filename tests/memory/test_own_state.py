"""A step that changes more than gradients is rewound, or said not to be."""

import copy
import io
from collections import deque

import pytest
import torch
from torch.nn.utils import prune
from transformers import Trainer, TrainerCallback

from tests.integrations.transformers.test_loss_weight import InStages, counted
from tests.memory.test_own_steps import failing_in_call
from tests.support.toys import Stream, Toy, distance, finding, llama, rows, text, trained, trainer, warnings


class Keeping(Trainer):
    """`term(trainer, model, inputs)` is added to the loss, and comes first."""

    def __init__(self, **options):
        super().__init__(**options)
        self.bank, self.center = deque(maxlen=4), torch.zeros(1)
        self.teacher = Toy().requires_grad_(False)

    def compute_loss(self, model, inputs, num_items_in_batch=None):
        term = self.term(model, inputs)
        extra = {"num_items_in_batch": num_items_in_batch} if isinstance(model, InStages) else {}
        return term + model(**inputs, **extra)["loss"]


class WithABank(Keeping):
    def term(self, model, inputs):
        self.bank.append(inputs["x"].mean())
        return (model.head.bias - sum(self.bank)).square().mean()


class WithACenter(Keeping):
    def term(self, model, inputs):
        return (model.head.bias - self.center.lerp_(inputs["x"].mean(), 0.5)).square().mean()


class WithATeacher(Keeping):
    def term(self, model, inputs):
        self.teacher.head.bias.lerp_(model.head.bias.detach() + 1, 0.5)
        return (model.head.bias - self.teacher.head.bias).square().mean()


class WithASecondLoader(Keeping):
    def __init__(self, **options):
        super().__init__(**options)
        self.rehearsed = iter(range(100))

    def term(self, model, inputs):
        return (model.head.bias - next(self.rehearsed)).square().mean()


class WithWeightNoise(Keeping):
    def term(self, model, inputs):
        with torch.no_grad():
            model.hidden.bias.add_(0.1)
        return 0


class WithANoveltyBonus(Keeping):
    def __init__(self, **options):
        super().__init__(**options)
        self.met = set()

    def term(self, model, inputs):
        novel = set(inputs["x"].flatten().tolist()) - self.met
        self.met |= novel
        return (model.head.bias - len(novel)).square().mean()


class WithAPool(Keeping):
    def __init__(self, **options):
        super().__init__(**options)
        self.pool = set(range(100))
        for number in set(range(100)) - {7, 8}:  # its table stays large, so a copy has another order
            self.pool.remove(number)

    def term(self, model, inputs):
        return (model.head.bias - next(iter(self.pool))).square().mean()


@pytest.mark.parametrize("kind", [WithABank, WithANoveltyBonus, WithAPool])
def test_a_queue_or_a_set_of_the_trainers_is_rewound(kind):
    right = trained(Toy(), rows(8), kind=kind, ours=False)
    assert distance(trained(Toy(failing_in_call(2)), rows(8), kind=kind), right) == 0


@pytest.mark.parametrize(
    ("kind", "name", "exact"),
    [
        (WithACenter, "Trainer.center", True),
        (WithATeacher, "Trainer.teacher.head.bias", False),
        (WithWeightNoise, "hidden.bias", False),
        (WithASecondLoader, "Trainer.rehearsed", True),
    ],
)
def test_what_a_replay_changes_again_is_named(kind, name, exact):
    trained(Toy(failing_in_call(2)), rows(8), kind=kind)
    assert (name in finding("oom-recovered")["action"], finding("oom-recovered")["evidence"]["exact"]) == (True, exact)


def test_a_tensor_or_a_list_that_a_module_keeps_is_named():
    class Centring(Toy):
        def forward(self, x, labels=None):
            self.center = 0.9 * getattr(self, "center", 0) + 0.1 * x.mean()
            return super().forward(x - self.center, labels)

    trained(Centring(failing_in_call(2)), rows(8))
    assert "unless they depend on center, seen" in finding("oom-recovered")["action"]


@pytest.mark.parametrize("kind", [WithABank, WithACenter, WithATeacher, WithASecondLoader])
def test_a_loss_with_a_state_moves_on_as_on_stock(kind):
    plan = {"kind": kind, "accumulate": 4, "max_steps": 2}
    runs = (trained(InStages(counted, counted), Stream(16), ours=ours, **plan) for ours in (False, True))
    assert (distance(*runs), warnings()) == (0, [])


def test_an_open_file_and_a_derived_weight_are_no_state():
    model = llama(1, 16)
    prune.l1_unstructured(model.lm_head, "weight", 0.5)
    model.lm_head.register_forward_hook(failing_in_call(2))
    built = trainer(model, text(8, 8))
    built.log_file = io.StringIO()
    built.train()
    assert finding("oom-recovered")["action"].endswith("The weights are unaffected.")


class Perturbing(Trainer):
    """Its backward passes go past accelerate."""

    def training_step(self, model, inputs, *args):
        (loss := model(**inputs)["loss"]).backward()
        kept = model.hidden.weight.data.clone()
        model.hidden.weight.data.add_(model.hidden.weight.grad.sign())
        model(**inputs)["loss"].backward()
        model.hidden.weight.data.copy_(kept)
        return loss.detach()


@pytest.mark.parametrize(("failing", "exact"), [(1, True), (2, False), (3, True), (4, False)])
def test_a_replay_after_a_backward_pass_that_we_did_not_see_is_inexact(failing, exact):
    ours = trained(Toy(failing_in_call(failing)), rows(8), kind=Perturbing)
    assert finding("oom-recovered")["evidence"]["exact"] == exact
    assert (distance(ours, trained(Toy(), rows(8), kind=Perturbing, ours=False)) == 0) == exact


def fatal_action(model, *callbacks, out):
    model.spoil = lambda model, x, loss: torch.empty(1 << 60, dtype=torch.uint8) if len(model.seen) == 4 else loss
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"):
        trained(model, rows(8), *callbacks, out=out)
    return finding("oom-fatal")["action"]


def test_a_last_checkpoint_is_not_called_whole_with_a_momentum_encoder_that_has_moved_on(tmp_path):
    class Momentum(Toy):
        def forward(self, x, labels=None):
            self.keys.bias.lerp_(self.head.bias.detach() + 1, 0.1)
            return super().forward(x, labels)

    model = Momentum()
    model.keys = copy.deepcopy(model.head).requires_grad_(False)
    assert "saved with keys.bias as the failed step had left it" in fatal_action(model, out=tmp_path / "run")


def test_a_last_checkpoint_says_that_the_next_step_had_begun_for_callbacks(tmp_path):
    class Decays(TrainerCallback):
        def on_step_begin(self, *args, model, **kwargs):
            model.head.bias.data.mul_(0.9)

    assert "on_step_begin" in fatal_action(Toy(), Decays(), out=tmp_path / "run")
