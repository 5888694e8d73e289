"""Each hook and each plugin around loads, moves and pipelines raises in turn. The results stay those of stock."""

import functools
import gc
import inspect
import tempfile

import diffusers
import pytest
import torch
from transformers import AutoModelForCausalLM

import observatory
from observatory.core.patching import Patches
from observatory.engine.plugin import Plugin
from observatory.integrations.diffusers.fallback import Fallback
from observatory.integrations.diffusers.loop import PipelinePlugin
from observatory.runtime import installed
from tests.device.integrations.test_pipeline_habits import fuse, with_lora
from tests.device.integrations.test_pipelines import DEVICE, offload, roomy
from tests.support import simdev
from tests.support.pipelines import generate, image_pipeline, transformer_pipeline
from tests.support.toys import MIB, finding, llama, report, warnings

pytestmark = [pytest.mark.usefixtures("uninstalled"), pytest.mark.breaks_a_part]


class Saboteur:
    """Sees every wrapper and event handler that is put in place, and makes the one named `victim` raise."""

    def __init__(self, monkeypatch):
        self.reached, self.victim, self.when = {}, None, None
        isolate, wrap = Patches._isolated, Plugin.wrap
        monkeypatch.setattr(Patches, "_isolated", lambda patches, around: isolate(patches, self.wrapping(around)))
        monkeypatch.setattr(
            Plugin, "wrap", lambda plugin, stage, wrapper, *rest: wrap(plugin, stage, self.wrapping(wrapper), *rest)
        )
        for kind in PipelinePlugin.__subclasses__():
            for event in [name for name in vars(kind) if name.startswith("on_")]:
                monkeypatch.setattr(kind, event, self.wrapping(vars(kind)[event]))

    def wrapping(self, function):
        name = name_of(function)

        def sabotaged(*args, **kwargs):
            self.reached[name] = True
            if (name, "before") == (self.victim, self.when):
                raise ZeroDivisionError
            result = function(*args, **kwargs)
            if (name, "after") == (self.victim, self.when):
                raise ZeroDivisionError
            return result

        return sabotaged


def name_of(function):
    if isinstance(function, functools.partial):
        return " ".join([name_of(function.func), *(arg for arg in function.args if isinstance(arg, str))])
    if inspect.isfunction(function) and (around := inspect.getclosurevars(function).nonlocals.get("around")):
        return name_of(around)
    return f"{function.__module__.rpartition('.')[2]}.{function.__qualname__}"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    llama(8, 128).save_pretrained(folder / "model")
    transformer_pipeline().save_pretrained(folder / "pipeline")
    return folder


@torch.no_grad()
def load_a_model(saved):
    limits = {0: 3 * MIB, "cpu": 64 * MIB}
    model = AutoModelForCausalLM.from_pretrained(saved / "model", device_map="auto", max_memory=limits)
    return model(torch.tensor([[1, 2]], device=DEVICE)).logits.cpu()


def move_a_model(saved):
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 2).npu().cpu().to(DEVICE)
    return model(torch.ones(2, device=DEVICE)).cpu()


def load_a_pipeline(saved):
    pipe = diffusers.DiffusionPipeline.from_pretrained(saved / "pipeline", device_map=DEVICE.type)
    pipe.set_progress_bar_config(disable=True)
    return generate(pipe)


def call_a_pipeline(saved):
    pipe = fuse(with_lora().to(torch.float32).to(DEVICE))
    return torch.cat([generate(pipe, DEVICE, num_inference_steps=2) for _ in range(2)])


def offload_models(saved):
    pipe = image_pipeline()
    pipe.enable_model_cpu_offload(device=DEVICE)
    return generate(pipe, DEVICE, num_inference_steps=1)


def offload_to_disk(saved):
    pipe = image_pipeline().to(DEVICE)
    weights = {name: value.cpu() for name, value in pipe.vae.state_dict().items()}
    offload(pipe.vae, tempfile.mkdtemp())
    assert pipe.vae.state_dict().keys() == weights.keys()
    pipe.vae.load_state_dict(weights)
    return generate(pipe, DEVICE, num_inference_steps=1)


def run_short_of_memory(saved):
    """Stock's result is that of a large device."""
    pipe = image_pipeline()
    if installed.keywords is not None:
        simdev.reset(1.3 * MIB)
    pipe.to(DEVICE)
    image = generate(pipe, DEVICE, num_inference_steps=1)
    pipe.vae.to(DEVICE)
    return image


CASES = {
    load_a_model: ("loads.", "warmup.", "offload_traffic."),
    move_a_model: ("moves.",),
    load_a_pipeline: ("loading._from_pretrained", "loads.", "warmup."),
    call_a_pipeline: ("loading.", "loop.", "parked.", "recovery.", "timer.", "group_offload."),
    offload_models: ("offload_traffic.", "loop._around_method enable", "recovery.PipelineRecovery.on_user_offload"),
    offload_to_disk: ("group_offload._",),
    run_short_of_memory: ("offload.", "timer.PipelineTimer.on_attempt_failed", "timer.PipelineTimer.on_retry"),
}


@pytest.mark.newest_only
@pytest.mark.parametrize("work", CASES)
def test_a_fault_changes_no_result_and_is_reported_once(work, saved, monkeypatch, caplog):
    """A case has the beginnings of its victims' names."""

    def installed_run():
        caplog.clear()
        observatory.install(summary=False)
        result = work(saved)
        observatory.uninstall()
        gc.collect()
        simdev.reset()
        return torch.equal(result, right), sum("probe-failed" in record.getMessage() for record in caplog.records)

    right, saboteur = work(saved), Saboteur(monkeypatch)
    gc.collect()
    assert installed_run() == (True, 0)
    names, outcomes = [name for name in saboteur.reached if name.startswith(CASES[work])], {}
    assert all(any(name.startswith(start) for name in names) for start in CASES[work])
    for saboteur.victim in names:
        for saboteur.when in ("before", "after"):
            outcomes[saboteur.victim, saboteur.when] = installed_run()
    assert outcomes == dict.fromkeys(outcomes, (True, 1))


@pytest.mark.parametrize("method", ["add_remedy", "can_offload", "give_up"])
def test_a_fault_in_making_room_leaves_the_out_of_memory_error_as_on_stock(method, monkeypatch):
    monkeypatch.setattr(Fallback, method, lambda *_: 1 / 0)
    simdev.reset(2 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        observatory.watch(image_pipeline(), mode="watch" if method == "give_up" else "fix").to(DEVICE)
    assert "ZeroDivisionError" in finding("probe-failed")["message"]


def test_the_offload_that_a_pipeline_needs_stays_on_after_a_fault_in_recovery(monkeypatch):
    right, at_rest, _ = roomy()
    simdev.reset(0.85 * at_rest)
    pipe = observatory.watch(image_pipeline()).to(DEVICE)
    monkeypatch.setattr(Fallback, "before_call", lambda *_: 1 / 0)
    assert [torch.equal(generate(pipe, DEVICE), right) for _ in range(2)] == [True, True]
    assert "Recovering a pipeline" in finding("probe-failed")["message"]


def test_the_hooks_do_not_break_a_graph_that_is_compiled_whole():
    def forward(inputs):
        return layer.to(inputs.device)(inputs)

    layer, inputs = torch.nn.Linear(2, 2).requires_grad_(False), torch.ones(2)
    right, pipe = generate(image_pipeline()), observatory.watch(image_pipeline())
    pipe.vae.decode = torch.compile(pipe.vae.decode, backend="eager", fullgraph=True)
    assert torch.equal(generate(pipe), right)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(generate(pipe), right)
    if torch.__version__ >= "2.13":  # stock 2.11 cannot trace a module's move
        assert torch.equal(torch.compile(forward, backend="eager", fullgraph=True)(inputs), forward(inputs))
    assert (report()["components"]["vae.decode"]["calls"], warnings()) == (2, [])
