"""What watch() sees, and that it leaves a pipeline as it was."""

import copy
import functools
import gc
import inspect
import os
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import diffusers
import pytest
import torch
from diffusers.hooks import group_offloading
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from observatory import PlacementError, install, unwatch, watch
from observatory.core.patching import temporarily
from tests.support.pipelines import PIPELINES, generate, image_pipeline, video_pipeline, with_tokenizer
from tests.support.toys import AfterStep, Toy, finding, report, rows, trained, warnings

pytestmark = pytest.mark.usefixtures("uninstalled")


@pytest.mark.parametrize("build", PIPELINES)
def test_a_healthy_pipeline_is_untouched_and_its_steps_are_counted(build):
    right, pipe = generate(build()), build()
    kind, signature = type(pipe), inspect.signature(pipe.__call__)
    assert watch(watch(pipe)) is pipe
    assert torch.equal(generate(pipe), right) and torch.equal(generate(pipe), right)
    assert (type(pipe), inspect.signature(pipe.__call__)) == (kind, signature)
    summary = report()
    assert (summary["kind"], summary["status"], summary["steps"], warnings()) == ("pipeline", "running", 6, [])
    assert (summary["pipeline_calls"], summary["components"]["vae.decode"]["calls"]) == (2, 2)
    assert sum(summary["seconds"].values()) == pytest.approx(summary["wall_seconds"], rel=0.01)


def test_a_call_is_a_trace_and_holds_no_prompt():
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    pipe = watch(with_tokenizer(image_pipeline()), tracer_provider=provider)
    pipe("secret prompt", num_inference_steps=2, guidance_scale=1)
    unwatch(pipe)
    spans = exporter.get_finished_spans()

    def below(parent):
        return sorted(
            (s for s in spans if s.parent and s.parent.span_id == parent.context.span_id), key=lambda s: s.start_time
        )

    children = below(next(span for span in spans if span.name == "pipeline.call"))
    assert [span.name for span in children] == ["text_encoder", "denoising.step", "denoising.step", "vae.decode"]
    assert [span.name for span in below(children[2])] == ["unet", "scheduler"]
    assert "secret" not in Path(report()["path"], "rank-0.jsonl").read_text() + "".join(s.to_json() for s in spans)


def test_nonfinite_latents_are_named_at_their_step_and_the_users_callback_is_kept():
    def spoil(pipe, index, timestep, tensors):
        return {"latents": tensors["latents"] * (float("nan") if index == 1 else 1)}

    generate(watch(image_pipeline()), num_inference_steps=5, callback_on_step_end=spoil)
    assert (finding("nonfinite-latents")["step"], report()["steps"]) == (3, 5)


def test_components_that_come_and_go_are_followed():
    pipe, other = watch(image_pipeline()), image_pipeline(1)
    generate(pipe)
    old, pipe.unet, pipe.text_encoder = weakref.ref(pipe.unet), other.unet, None
    pipe.scheduler = diffusers.EulerDiscreteScheduler.from_config(pipe.scheduler.config)
    generate(pipe)
    assert (report()["steps"], report()["components"]["unet"]["calls"], old()) == (6, 6, None)


def test_saving_copying_and_from_pipe_are_as_they_were(tmp_path):
    image_pipeline().save_pretrained(tmp_path / "stock")
    pipe = watch(image_pipeline())
    right = generate(pipe)
    pipe.save_pretrained(tmp_path / "ours")
    for name in ("model_index.json", "unet/diffusion_pytorch_model.safetensors"):
        assert (tmp_path / "ours" / name).read_bytes() == (tmp_path / "stock" / name).read_bytes()
    for other in (copy.deepcopy(pipe), pickle.loads(pickle.dumps(pipe)), type(pipe).from_pipe(pipe)):
        assert torch.equal(generate(other), right)
    assert report()["pipeline_calls"] == 1


@pytest.mark.parametrize("by", ["unwatch", "dropping it"])
def test_the_hooks_go_and_the_run_ends(by):
    kinds = (diffusers.StableDiffusionPipeline, diffusers.DiffusionPipeline, diffusers.DDIMScheduler, torch.nn.Module)
    pipe = image_pipeline()
    gc.collect()
    before = [dict(vars(kind)) for kind in kinds], set(vars(pipe.unet))
    generate(watch(pipe))
    unet = pipe.unet
    unwatch(pipe) if by == "unwatch" else None
    del pipe
    assert ([dict(vars(kind)) for kind in kinds], set(vars(unet))) == before
    assert report()["status"] == "finished"


def test_a_validation_pipeline_shows_up_within_the_training_run():
    pipe = watch(image_pipeline())
    trained(Toy(), rows(8), AfterStep(lambda step, _: step % 2 or generate(pipe)))
    summary = report()
    assert (summary["kind"], summary["steps"], summary["pipeline_calls"], summary["denoising_steps"]) == (
        "train",
        4,
        2,
        6,
    )
    assert summary["seconds"]["evaluate"] > sum(use["seconds"] for use in summary["components"].values())
    assert len(os.listdir(os.environ["OBSERVATORY_DIR"])) == 1


def test_a_text_encoder_parked_on_meta_does_not_become_the_device():
    right, pipe = generate(video_pipeline()), watch(video_pipeline())
    line = sys._getframe().f_lineno + 1
    pipe.text_encoder.to("meta")
    pipe.vae, vae = None, pipe.vae  # the first component is then the parked one on every release
    assert pipe._execution_device == pipe.device == torch.device("cpu")
    pipe.vae = vae
    assert torch.equal(generate(pipe), right)
    assert f"text_encoder was moved to meta at test_watching.py:{line}" in finding("meta-execution-device")["message"]


def test_a_parked_component_that_is_needed_is_named_with_its_line():
    pipe = watch(with_tokenizer(image_pipeline()))
    pipe.text_encoder.to("meta")
    with pytest.raises(PlacementError, match=r"needs text_encoder, but .* at test_watching.py:\d+"):
        pipe("prompt", num_inference_steps=1)
    assert finding("component-on-meta")["evidence"] == {"component": "text_encoder"}


def test_the_users_error_passes_through():
    with pytest.raises(ValueError, match="divisible by 8"):
        generate(watch(image_pipeline()), height=13, width=13)


def test_what_is_no_pipeline_is_refused():
    with pytest.raises(TypeError, match="not Toy"):
        watch(Toy())


@pytest.mark.newest_only
def test_training_neither_needs_nor_imports_diffusers():
    code = """
import sys
sys.modules["diffusers"] = None
import observatory
from tests.support.toys import Toy, report, rows, trained
observatory.install()
trained(Toy(), rows(4), ours=False)
print(report()["verdict"])
observatory.watch
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "Finished, healthy." in done.stdout
    assert "needs the extra `diffusers`" in done.stderr.splitlines()[-1]


@pytest.mark.breaks_a_part
@pytest.mark.parametrize("fault", ["missing", "another signature"])
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (group_offloading, "_apply_group_offloading"),
        (group_offloading.ModuleGroup, "onload_"),
        (group_offloading.ModuleGroup, "offload_"),
    ],
)
def test_an_internal_that_is_not_as_expected_is_named_and_the_image_is_right(monkeypatch, owner, name, fault):
    right = generate(image_pipeline())
    monkeypatch.delattr(owner, name) if fault == "missing" else monkeypatch.setattr(owner, name, lambda: None)
    assert torch.equal(generate(watch(image_pipeline())), right)
    assert (name in finding("probe-failed")["message"], report()["steps"]) == (True, 3)


def test_a_scheduler_step_that_is_set_on_the_instance_is_counted_once():
    right, pipe = generate(image_pipeline()), image_pipeline()
    own = pipe.scheduler.step = pipe.scheduler.step  # as with torch.compile(pipe.scheduler.step)
    assert torch.equal(generate(watch(pipe)), right)
    assert (report()["steps"], vars(pipe.scheduler)["step"]) == (3, own)
    pipe.scheduler.step = functools.partial(type(pipe.scheduler).step, pipe.scheduler)
    generate(pipe)
    assert report()["steps"] == 6


@pytest.mark.newest_only  # earlier releases need an accelerator for it
def test_group_offloading_may_be_applied_by_keyword():
    right, pipe, cpu = generate(image_pipeline()), watch(image_pipeline()), torch.device("cpu")
    hook = group_offloading._apply_group_offloading
    with temporarily(
        group_offloading, _apply_group_offloading=lambda module, config: hook(module=module, config=config)
    ):
        group_offloading.apply_group_offloading(pipe.unet, cpu, offload_type="leaf_level")
    assert torch.equal(generate(pipe), right)


@pytest.mark.newest_only
def test_a_pipeline_of_ones_own_making_is_watched_too():
    class Codec(torch.nn.Linear):
        @staticmethod
        def decode(latents):
            return 2 * latents

    class Scheduler(diffusers.DDIMScheduler):
        def step(self, latents):
            return {"prev_sample": latents + 1}

    class Own(diffusers.DiffusionPipeline):
        __hash__ = None
        device = property(lambda self: "cpu")

        def __init__(self, codec, scheduler):
            self.register_modules(codec=codec, scheduler=scheduler)

        def to(self, precision):
            return self

        def __call__(self):
            return self.codec.decode(self.scheduler.step(torch.ones(()))["prev_sample"])

    install()
    pipe = Own(Codec(1, 1), Scheduler()).to("float32")
    assert (pipe(), report()["steps"], warnings()) == (4, 1, [])
