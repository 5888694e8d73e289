"""Unusual jobs that a stock Trainer gets right. They must end the same, and without a false alarm."""

import copy
import dataclasses
import types
from typing import Generic, TypeVar

import pytest
import torch
from datasets.fingerprint import Hasher
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, default_data_collator

from tests.memory.test_own_steps import failing_in_call
from tests.support.toys import (
    AfterStep,
    Toy,
    distance,
    finding,
    nan_at,
    row,
    rows,
    text,
    trained,
    trainer,
    warnings,
    weights,
)

pytestmark = pytest.mark.newest_only


def both(job):
    """The weights under a stock Trainer, and under ours."""
    return [weights(job(ours=ours)) for ours in (False, True)]


def at(event, action):
    """A callback that calls `action(args, state, model)`."""
    method = lambda self, args, state, control, model, **_: (action(args, state, model), None)[1]  # noqa: E731
    return type("At", (TrainerCallback,), {event: method})()


def preparing(prepare, spoil=None, **buffers):
    """A Toy whose input passes through `prepare(model, x)`."""
    model = Toy(spoil)
    for name, value in buffers.items():
        model.register_buffer(name, value, persistent=False)
    model.hidden.register_forward_pre_hook(lambda layer, inputs: prepare(model, inputs[0]))
    return model


def centring(model, x):
    model.mean = x.mean() if model.mean is None else 0.9 * model.mean + 0.1 * x.mean()
    return x - model.mean


def with_own_generator(spoil):
    model = preparing(lambda model, x: x + torch.rand(1, generator=model.noise), spoil)
    model.noise = torch.Generator().manual_seed(0)
    return model, []


def with_a_schedule(spoil):
    cooling = at("on_step_begin", lambda args, state, model: model.heat.fill_(1 / (1 + state.global_step)))
    return preparing(lambda model, x: x * model.heat, spoil, heat=torch.ones(1)), [cooling]


@pytest.mark.parametrize(
    "build",
    [with_own_generator, with_a_schedule, lambda spoil: (preparing(centring, spoil, mean=None), [])],
    ids=["a generator", "a buffer set by a callback", "a buffer that begins as None"],
)
def test_a_replay_rewinds_what_the_model_keeps(build):
    def job(ours):
        model, callbacks = build(failing_in_call(6) if ours else None)
        return trained(model, rows(16), *callbacks, accumulate=2, ours=ours)

    assert (distance(*both(job)), finding("oom-recovered")["evidence"]["exact"]) == (0, True)


@pytest.mark.parametrize("failing", [1, 3])
def test_a_replay_rewinds_the_length_that_dynamic_rope_has_grown_to(failing):
    def job(ours):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        scaling = {"rope_type": "dynamic", "factor": 2.0}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=256, max_position_embeddings=8, rope_scaling=scaling, **sizes))
        fail = failing_in_call(failing if ours else 0)
        model.lm_head.register_forward_hook(lambda layer, inputs, output: fail(model, None, output))
        data = text(2, 16) + text(2, 24)
        return trained(model, data, batch=1, train_sampling_strategy="sequential", ours=ours)

    assert (distance(*both(job)), finding("oom-recovered")["evidence"]["exact"]) == (0, True)


def test_a_replay_names_a_frozen_parameter_that_the_forward_pass_writes_to():
    model = preparing(lambda model, x: x - model.code.lerp_(x.mean(), 0.1), failing_in_call(2))
    model.code = nn.Parameter(torch.zeros(1), requires_grad=False)
    trained(model, rows(8))
    assert "inexact: the forward pass writes to code" in finding("oom-recovered")["action"]


def test_a_replay_that_loses_the_gradients_of_on_step_begin_is_called_inexact():
    penalty = at("on_step_begin", lambda args, state, model: model.head.weight.square().sum().backward())
    trained(Toy(failing_in_call(2)), rows(8), penalty)
    assert finding("oom-recovered")["evidence"]["exact"] is False


class Counting(Toy):
    passes = 0

    def __init__(self, loss_of=lambda errors, items: errors.mean(), spoil=None):
        super().__init__(spoil)
        self.loss_of = loss_of

    def forward(self, x, labels=None, num_items_in_batch=None, **kwargs):
        self.passes += 1
        return {"loss": self.loss_of((super().forward(x, labels)["logits"] - labels).square(), num_items_in_batch)}


def test_a_replay_names_a_counter_that_it_did_not_rewind():
    trained(Counting(spoil=failing_in_call(2)), rows(8))
    assert "unless they depend on passes" in finding("oom-recovered")["action"]


def test_a_skip_leaves_the_counter_of_a_module_with_an_unsaved_buffer_alone():
    model = Counting(lambda errors, items: errors.mean() * (torch.nan if model.passes == 2 else 1))
    model.register_buffer("total", torch.zeros(1), persistent=False)
    model.register_forward_pre_hook(lambda *_: (model.total.add_(1), None)[1])
    trained(model, rows(8))
    assert (model.passes, model.total.item()) == (4, 3)


@pytest.mark.parametrize(
    "loss_of",
    [lambda errors, items: errors.sum() / copy.deepcopy(items), lambda errors, items: (errors / 3).mean()],
    ids=["a copy of the count", "divided before the mean"],
)
def test_a_loss_that_minds_its_window_is_left_alone(loss_of):
    assert distance(*both(lambda ours: trained(Counting(loss_of), rows(12), accumulate=3, ours=ours))) == 0
    assert warnings() == []


def masking(model, x):
    model.mask = torch.full((2, 2), -torch.inf).triu(1)


def with_a_sentinel():
    model = Toy()
    model.register_buffer("best", torch.tensor(torch.nan))
    return model


def with_scripted_batch_norm():
    model = Toy()
    model.dropout = torch.jit.script(nn.BatchNorm1d(4))
    return model


def with_other_dtypes():
    model = preparing(lambda model, x: (x * model.phase).real * model.gain.float())
    model.phase, model.gain = nn.Parameter(torch.ones(1, dtype=torch.cfloat)), nn.Parameter(torch.ones(1).double())
    return model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "model",
    [
        lambda: preparing(masking, mask=None),
        lambda: preparing(lambda *_: None, coo=torch.eye(2).to_sparse(), csr=torch.eye(2).to_sparse_csr()),
        with_a_sentinel,
        pytest.param(with_scripted_batch_norm, marks=pytest.mark.torchscript),
        with_other_dtypes,
    ],
    ids=["a cached mask", "sparse buffers", "a sentinel", "scripted", "complex and double"],
)
def test_the_guards_take_any_kind_of_tensor(tmp_path, model):
    built = model()
    init = {"optimizers": (torch.optim.AdamW(built.parameters()), None)}
    trained(built, rows(8), at("on_pre_optimizer_step", lambda *_: None), init=init, out=tmp_path, save_steps=4)
    assert ((tmp_path / "checkpoint-4").is_dir(), warnings()) == (True, [])


@dataclasses.dataclass
class Series:
    values: torch.Tensor
    labels: torch.Tensor

    def __len__(self):
        return 2

    def __getitem__(self, key):
        return {"x": self.values, "labels": self.labels}[key]

    def __contains__(self, key):
        return False


@pytest.mark.parametrize("pack", [types.MappingProxyType, lambda batch: Series(batch["x"], batch["labels"])])
def test_a_batch_may_be_any_object(pack):
    class Unpacking(Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            return model(inputs["x"], inputs["labels"])["loss"]

    init = {"data_collator": lambda examples: pack(default_data_collator(examples))}
    assert (
        distance(*both(lambda ours: trained(Toy(), rows(8), kind=Unpacking, init=init, accumulate=2, ours=ours))) == 0
    )


@pytest.mark.parametrize(("before", "after"), [(2, 4), (4, 2), (1, 2)])
def test_an_accumulation_that_a_callback_changes_is_left_to_trainer(before, after):
    change = at("on_epoch_end", lambda args, *_: setattr(args, "gradient_accumulation_steps", after))
    job = lambda ours: trained(Toy(), rows(16), change, accumulate=before, num_train_epochs=2, ours=ours)  # noqa: E731
    assert distance(*both(job)) == 0
    assert f"from {before} to {after}" in finding("correction-unavailable")["message"]


def test_an_optimizer_that_a_callback_puts_in_is_guarded_too():
    def replace(step, control):
        if step == 1:
            built.optimizer = torch.optim.SGD(built.model.parameters(), lr=0.1)

    spoil = lambda model, x, loss: loss * (nan_at(3)(model, x, 1.0))  # noqa: E731
    built = trainer(Toy(spoil), rows(10), AfterStep(replace))
    built.train()
    assert all(weight.isfinite().all() for weight in built.model.parameters())
    assert finding("nonfinite-gradients")["step"] == 3


def test_weights_that_step_within_the_backward_pass_are_not_called_untrained():
    def step(weight):
        weight.data.sub_(weight.grad, alpha=0.1)
        weight.grad = None

    model = Toy()
    model.head.weight.register_post_accumulate_grad_hook(step)
    trained(model, rows(8))
    assert warnings() == []


def test_a_subclass_may_train_in_two_stages():
    class TwoStages(Trainer):
        def train(self, *args):
            super().train()
            self.optimizer = self.lr_scheduler = None
            return super().train()

    assert (distance(*both(lambda ours: trained(Toy(), rows(8), kind=TwoStages, ours=ours))), warnings()) == (0, [])


def test_a_registry_of_subclasses_does_not_hear_of_ours():
    heard = []

    class Registering(type):
        def __init__(cls, *args, **kwargs):
            heard.append(cls)

    class Base(Trainer, metaclass=Registering):
        def __init_subclass__(cls, scale=1):
            cls.scale = scale

    class Mine(Base, scale=2):
        pass

    assert (trained(Toy(), rows(4), kind=Mine).scale, heard, warnings()) == (2, [Base, Mine], [])


def test_a_generic_subclass_has_its_resume_corrected(tmp_path):
    class Typed(Generic[TypeVar("T")], Trainer):
        pass

    trained(Toy(), rows(16), kind=Typed, out=tmp_path, save_steps=2)
    assert len(trained(Toy(), rows(16), kind=Typed, batch=4, resume=tmp_path / "checkpoint-2").model.seen) == 12


def test_a_subclass_may_have_checkpoint_files_of_its_own(tmp_path):
    class OwnFiles(Trainer):
        def _save(self, output_dir, state_dict=None):
            (folder := tmp_path / output_dir).mkdir(exist_ok=True)
            torch.save(self.model.state_dict(), folder / "weights.pt")

        def _load_from_checkpoint(self, folder, model=None):
            self.model.load_state_dict(torch.load(f"{folder}/weights.pt"))

    whole = trained(Toy(), rows(8), kind=OwnFiles, out=tmp_path, save_steps=2)
    assert distance(trained(Toy(), rows(8), kind=OwnFiles, resume=tmp_path / "checkpoint-2"), whole) == 0


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_resume_asks_for_no_batch_past_the_end(tmp_path, accumulate):
    class Trusting(Trainer):
        def get_batch_samples(self, epoch_iterator, num_batches, *args):
            return [next(epoch_iterator) for _ in range(num_batches)], None

    def job(**options):
        return trained(Toy(), rows(16), kind=Trusting, accumulate=accumulate, num_train_epochs=2, **options)

    whole = job(out=tmp_path, save_steps=3)
    assert distance(job(resume=tmp_path / "checkpoint-3"), whole) == 0


def test_a_callback_may_copy_the_trainer_hash_the_optimizer_and_call_an_event_by_keyword():
    def meddle(step, control):
        twin = copy.copy(built)
        twin.compute_loss = lambda model, inputs, **kwargs: (torch.tensor(7.0), {"logits": inputs["x"]})
        hashed = built.optimizer if torch.__version__ < "2.16" else None  # later ones cannot be hashed on stock either
        seen.append((twin.evaluate([row(0)])["eval_loss"], Hasher.hash(hashed) == Hasher.hash(hashed)))
        built.callback_handler.on_evaluate(args=built.args, state=built.state, control=control, metrics={})

    built, seen = trainer(Toy(), rows(2), AfterStep(meddle)), []
    built.train()
    assert seen == [(7.0, True)]
