"""A fault in any plugin, in an event or on either side of a wrapped call, turns that plugin off and nothing else."""

import contextlib
import functools
import importlib
import inspect

import pytest
from transformers import TrainerCallback

from observatory import ObservatoryCallback
from observatory.core.isolation import isolated
from observatory.engine.engine import Engine
from observatory.engine.order import PLUGINS
from observatory.engine.plugin import Plugin
from observatory.engine.training_plugin import TrainingPlugin
from observatory.integrations.transformers.plugins import ALWAYS
from tests.support.toys import Toy, distance, findings, report, rows, stop_at, trained, weights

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
def test_each_wrapper_of_a_resume_may_raise(monkeypatch, tmp_path, how):
    job(stop_at(2), out=tmp_path)
    resume = functools.partial(job, resume=tmp_path / "checkpoint-2")
    of_resumes = each_wrapper_raising(monkeypatch, resume, how, lambda kind: ".resume." in kind.__module__)
    steps = {(kind.__name__, stage.name): built.state.global_step for kind, stage, built in of_resumes}
    assert (len(steps) > 8, set(steps.values())) == (True, {4}), steps


class Theirs(Exception):
    pass


def failing():
    raise Theirs("theirs")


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
    with pytest.raises(Theirs, match="theirs"):
        isolated(wrapper, faults.append, failing)
    assert [type(fault) for fault in faults] == [ZeroDivisionError] * is_faulty


def subclasses(kind):
    return {each for child in kind.__subclasses__() for each in (child, *subclasses(child))}


def test_the_order_has_each_plugin_and_no_other():
    importlib.import_module("observatory.integrations.diffusers.watching")
    ours = (kind for kind in subclasses(Plugin) if inspect.getmodule(kind).__name__.startswith("observatory."))
    assert sorted(kind.__name__ for kind in ours if "title" in vars(kind)) == sorted(PLUGINS)
