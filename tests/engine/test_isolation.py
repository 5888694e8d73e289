"""A fault in any plugin, in an event or on either side of a wrapped call, turns that plugin off and nothing else."""

import contextlib
import functools
import importlib
import inspect

import pytest
import torch
from transformers import TrainerCallback
from transformers.trainer_callback import CallbackHandler

import observatory
from observatory import CheckpointError, ObservatoryCallback
from observatory.compat import transformers as compat
from observatory.core.isolation import isolated
from observatory.core.patching import Patches
from observatory.engine.engine import Engine
from observatory.engine.meter import Meter
from observatory.engine.order import PLUGINS
from observatory.engine.plugin import Plugin
from observatory.engine.steps import Steps
from observatory.engine.training_plugin import TrainingPlugin
from observatory.integrations.transformers import model_fit
from observatory.integrations.transformers.checkpoints import TrainerCheckpoints
from observatory.integrations.transformers.evaluation import TrainerEvaluation
from observatory.integrations.transformers.events import TrainerEvents
from observatory.integrations.transformers.hooks import Hooks
from observatory.integrations.transformers.plugins import ALWAYS
from observatory.integrations.transformers.resume.dataloader_checkpoint import DataloaderCheckpoint
from observatory.integrations.transformers.resume.exact import ExactResume
from observatory.integrations.transformers.steps.accounting import StepAccounting
from observatory.memory.evaluation import EvaluationRecovery
from observatory.memory.remedies import gc_schedule, loss_terms
from observatory.memory.replay import StepReplay
from observatory.probes.interval_stats import IntervalStats
from observatory.runtime.run import Run, open_runs
from observatory.telemetry.further_losses import FurtherLosses
from tests.support.toys import Toy, distance, finding, findings, report, rows, stop_at, trained, trainer, weights

pytestmark = pytest.mark.breaks_a_part
KINDS = list(dict.fromkeys((*ALWAYS, *ObservatoryCallback.observatory_plugins)))
EVENTS = [name for name in dir(TrainingPlugin) if name.startswith("on_")]


class Listening(TrainerCallback):
    """Some stages are wrapped only where the script has a callback."""

    on_step_begin = on_substep_end = on_pre_optimizer_step = lambda *args, **kwargs: None


def job(*callbacks, **options):
    evaluated = {"eval_dataset": rows(4), "preprocess_logits_for_metrics": lambda logits, labels: logits}
    plan = {"accumulate": 2, "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2, "logging_steps": 2}
    plan |= {"init": evaluated | {"compute_metrics": lambda _: {}}, "ours": {"summary": False}}
    return trained(Toy(dropout=0.1), rows(16), Listening(), *callbacks, **plan | options)


def broken(*args, **kwargs):
    raise ZeroDivisionError("ours")


def turned_off():
    return [found["evidence"]["part"] for found in findings("probe-failed")]


@pytest.fixture
def stock():
    return weights(job(ours=False))


@pytest.mark.thinned
@pytest.mark.parametrize("kind", KINDS)
def test_a_plugin_may_raise_at_each_event(stock, monkeypatch, kind):
    for event in (event for event in EVENTS if getattr(kind, event) is not getattr(TrainingPlugin, event)):
        heard = []
        with monkeypatch.context() as patch:
            patch.setattr(kind, event, lambda *args, heard=heard: heard.append(1) or broken())
            assert distance(job(), stock) == 0, event
        assert (report()["status"], turned_off()[:1]) == ("finished", [kind.title] * bool(heard)), event


def raising_before(wrapper, call, *args, **kwargs):
    broken()


def raising_after(wrapper, call, *args, **kwargs):
    wrapper(call, *args, **kwargs)
    broken()


def with_wrappers(monkeypatch, change):
    """`change(plugin, stage, wrapper)` gives what is wrapped around the stage in its place."""
    wrap = Engine.wrap
    monkeypatch.setattr(Engine, "wrap", lambda self, *given: wrap(self, *given[:2], change(*given)))


def called_wrappers(monkeypatch, run):
    called = {}

    def noting(plugin, stage, wrapper):
        return lambda *args, **kwargs: called.setdefault((type(plugin), stage)) or wrapper(*args, **kwargs)

    with monkeypatch.context() as patch:
        with_wrappers(patch, noting)
        run()
    return list(called)


def each_wrapper_raising(monkeypatch, run, how, only=lambda kind: True):
    """Yields each plugin's class and stage, with the weights of a run in which that wrapper raised."""
    for target in (each for each in called_wrappers(monkeypatch, run) if only(each[0])):

        def breaking(plugin, stage, wrapper, target=target):
            return functools.partial(how, wrapper) if (type(plugin), stage) == target else wrapper

        with monkeypatch.context() as patch:
            with_wrappers(patch, breaking)
            yield *target, run()


@pytest.mark.parametrize("how", [raising_before, raising_after])
def test_each_wrapper_may_raise(stock, monkeypatch, how):
    outcomes = {
        (kind.__name__, stage.name): (distance(built, stock), report()["status"], kind.title in turned_off())
        for kind, stage, built in each_wrapper_raising(monkeypatch, job, how)
    }
    assert len(outcomes) > 35
    assert {target: got for target, got in outcomes.items() if got != (0, "finished", True)} == {}


@pytest.mark.newest_only
@pytest.mark.parametrize("how", [raising_before, raising_after])
def test_each_wrapper_of_a_resume_may_raise(stock, monkeypatch, tmp_path, how):
    def resume():
        try:
            return distance(job(resume=tmp_path / "checkpoint-2"), stock)
        except CheckpointError as error:
            return 'disable="resume"' in str(error) and "stopped"

    job(stop_at(2), out=tmp_path)
    of_resumes = each_wrapper_raising(monkeypatch, resume, how, lambda kind: ".resume." in kind.__module__)
    outcomes = {(kind.__name__, stage.name): outcome for kind, stage, outcome in of_resumes}
    assert (len(outcomes) > 8, set(map(str, outcomes.values()))) == (True, {"0.0", "stopped"}), outcomes


@pytest.mark.parametrize(
    ("kind", "name"),
    [*((kind, "on_train_start") for kind in (StepAccounting, DataloaderCheckpoint, ExactResume)),
     (ExactResume, "on_step_end"), (TrainerEvents, "_step_end")],
)  # fmt: skip
def test_a_resume_that_cannot_be_finished_stops_and_its_advice_works(monkeypatch, tmp_path, kind, name):
    trained(Toy(), rows(16), stop_at(2), out=tmp_path)
    monkeypatch.setattr(kind, name, broken)
    with pytest.raises(CheckpointError, match='disable="resume"'):
        trained(Toy(), rows(16), resume=tmp_path / "checkpoint-2")
    left_to_trainer = trained(Toy(), rows(16), resume=tmp_path / "checkpoint-2", ours={"disable": "resume"})
    assert len(left_to_trainer.model.seen) == 12


def test_a_fault_after_the_resumed_epoch_does_not_stop_the_run(monkeypatch, tmp_path):
    trained(Toy(), rows(8), stop_at(2), out=tmp_path, num_train_epochs=2)
    monkeypatch.setattr(StepAccounting, "on_step_end", lambda self: self.loop.global_step > 4 and broken())
    resumed = trained(Toy(), rows(8), resume=tmp_path / "checkpoint-2", num_train_epochs=2)
    assert (len(resumed.model.seen), turned_off()) == (12, [StepAccounting.title])


def run_out(*args):
    torch.empty(1 << 60, dtype=torch.uint8)


def fitting_two_rows(model, x, loss):
    return run_out() if len(x) > 2 else loss


class WithOptionalOutput(Toy):
    def forward(self, x, labels=None):
        return super().forward(x, labels) | ({"small": x} if (x < 4).any() else {})


def test_an_evaluation_whose_parts_cannot_be_joined_runs_out_of_memory():
    with pytest.raises(RuntimeError, match="allocate"):
        trainer(WithOptionalOutput(fitting_two_rows), rows(8)).predict(rows(8))
    assert turned_off() == [EvaluationRecovery.title]


def test_a_split_evaluation_is_whole_although_its_finding_fails(monkeypatch):
    monkeypatch.setattr(EvaluationRecovery, "_report", lambda self, failures: failures and broken())
    assert len(trainer(Toy(fitting_two_rows), rows(8)).predict(rows(8)).predictions) == 8
    assert turned_off() == [EvaluationRecovery.title]


@pytest.mark.parametrize(("owner", "name"), [(StepReplay, "_run_pass"), (loss_terms, "outline")])
def test_a_fault_between_the_parts_of_a_micro_batch_makes_no_update(monkeypatch, owner, name):
    built, real = trainer(Toy(fitting_two_rows), rows(4), batch=4), getattr(owner, name)
    bias = built.model.head.bias
    monkeypatch.setattr(owner, name, lambda *args: real(*args) if bias.grad is None else broken())
    with pytest.raises(RuntimeError, match="allocate"):
        built.train()
    assert (distance(built, Toy()), turned_off()) == (0, ["Out-of-memory recovery"])


def test_measuring_that_runs_out_of_memory_costs_no_step(stock, monkeypatch):
    add = IntervalStats.add
    monkeypatch.setattr(IntervalStats, "add", lambda *args: run_out() if args[1] == "loss" else add(*args))
    assert (distance(job(), stock), report()["steps"], turned_off()) == (0, 4, [])


@pytest.mark.parametrize("name", ["_fetch", "_step_end"])
def test_without_trainers_events_all_is_off_and_unchecked(monkeypatch, name):
    def run(ours):
        built = trained(Toy(), rows(24), accumulate=2, num_train_epochs=2, logging_steps=1, ours=ours)
        return [(entry["epoch"], entry.get("loss")) for entry in built.state.log_history]

    real = getattr(TrainerEvents, name)
    monkeypatch.setattr(TrainerEvents, name, lambda *args: broken() if args[0].loop.global_step == 2 else real(*args))
    assert run(ours=True) == run(ours=False)
    assert finding("probe-failed")["action"].startswith("All measuring")
    assert "Not checked: gradients, weights, step count, memory growth" in report()["verdict"]


def test_an_event_that_cannot_be_hooked_leaves_the_guard_on():
    class Handler(CallbackHandler):
        def on_predict(self, args, state, control, *, metrics): ...

    built = trainer(Toy(lambda model, x, loss: loss * float("nan") if 5 in x else loss), rows(8))
    built.callback_handler.__class__ = Handler
    built.train()
    assert (report()["skipped_steps"], "Following evaluations" in turned_off()) == (1, True)


@pytest.mark.parametrize(
    ("owner", "name"),
    [(gc_schedule, "thaw"), (Hooks, "close"), (Run, "wait_for_end"), (compat, "find_trainer"),
     (TrainerCheckpoints, "around_saving"), (Steps, "before_backward"), (TrainerEvaluation, "_new_container"),
     (FurtherLosses, "_forward_ended"), (Meter, "join_interval")],
)  # fmt: skip
def test_code_outside_events_and_wrappers_may_raise(stock, monkeypatch, caplog, owner, name):
    real = getattr(owner, name)
    monkeypatch.setattr("observatory.core.isolation._logged", set())
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: broken(real(*args, **kwargs)))
    assert distance(job(), stock) == 0
    assert ("ZeroDivisionError" in caplog.text, open_runs()) == (True, [])


def test_a_trainer_is_built_although_its_placement_fails_under_install(stock, monkeypatch):
    monkeypatch.setattr(model_fit, "is_offloaded", broken)
    observatory.install()
    try:
        assert distance(job(ours=False), stock) == 0
    finally:
        observatory.uninstall()
    assert (report()["steps"], "Placing a new Trainer's model" in turned_off()) == (4, True)


def test_an_undo_goes_on_after_a_fault_but_not_after_a_ctrl_c():
    def interrupt():
        raise KeyboardInterrupt

    done, faults = [], []
    patches = Patches(faults.append)
    for action in (interrupt, lambda: done.append(1), broken):
        patches.on_undo(action)
    with pytest.raises(KeyboardInterrupt):
        patches.undo()
    assert (done, [type(fault) for fault in faults]) == ([1], [ZeroDivisionError])


class Theirs(Exception):
    def __init__(self, *, row):
        super().__init__("theirs")
        self.row = row


def failing():
    raise Theirs(row=3)


def handling(call):
    try:
        call()
    except Theirs:
        broken()


def swallowing(call):
    with contextlib.suppress(Theirs):
        call()
    broken()


@pytest.mark.parametrize(("wrapper", "is_faulty"), [(lambda call: call(), False), (handling, True), (swallowing, True)])
def test_the_users_error_passes_a_wrapper_with_its_type(wrapper, is_faulty):
    faults = []
    with pytest.raises(Theirs, match="theirs") as raised:
        isolated(wrapper, faults.append, failing)
    assert (raised.value.row, [type(fault) for fault in faults]) == (3, [ZeroDivisionError] * is_faulty)


def subclasses(kind):
    return {each for child in kind.__subclasses__() for each in (child, *subclasses(child))}


@pytest.mark.newest_only  # diffusers does not import with the oldest transformers
def test_the_order_has_each_plugin_and_no_other():
    for loop in ("diffusers.watching", "accelerate.loop"):
        importlib.import_module(f"observatory.integrations.{loop}")
    ours = (kind for kind in subclasses(Plugin) if inspect.getmodule(kind).__name__.startswith("observatory."))
    names = [{base.__name__ for base in kind.__mro__} for kind in ours if "title" in vars(kind)]
    assert ([each for each in names if each.isdisjoint(PLUGINS)], set(PLUGINS).difference(*names)) == ([], set())
