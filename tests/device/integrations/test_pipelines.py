"""A pipeline gives its right output, wherever its parts are and however small the device."""

import diffusers
import pytest
import torch
from diffusers.hooks import apply_group_offloading, group_offloading

import observatory
from observatory import unwatch, watch
from tests.support import simdev
from tests.support.pipelines import PIPELINES, generate, image_pipeline, video_pipeline
from tests.support.toys import MIB, AfterStep, Toy, distance, finding, findings, report, rows, trained, weights

pytestmark = pytest.mark.usefixtures("uninstalled")
DEVICE = torch.device("npu", 0)
MODES = {
    "model": lambda pipe, folder: pipe.enable_model_cpu_offload(device=DEVICE),
    "layer": lambda pipe, folder: pipe.enable_sequential_cpu_offload(device=DEVICE),
    "group": lambda pipe, folder: offload(pipe.to(DEVICE).unet),
    "disk": lambda pipe, folder: offload(pipe.to(DEVICE).unet, folder),
}


def offload(model, folder=None, device=DEVICE, **options):
    options = options or {"offload_type": "leaf_level"}
    apply_group_offloading(model, device, torch.device("cpu"), offload_to_disk_path=folder and str(folder), **options)


def roomy(build=image_pipeline, **options):
    """The output, the weights' bytes and the peak on a large device."""
    pipe = build().to(DEVICE)
    at_rest, output = torch.accelerator.memory_allocated(), generate(pipe, DEVICE, **options)
    peak = torch.accelerator.max_memory_allocated()
    del pipe
    simdev.reset()
    return output, at_rest, peak


def remedies():
    return findings("offload-fallback")[-1]["evidence"]["remedies"]


def hold(size):
    torch.accelerator.empty_cache()
    return torch.empty(int(size), dtype=torch.uint8, device=DEVICE)


@pytest.mark.parametrize(
    ("share", "mode"), [(0.85, "model offload"), (0.5, "group offload"), (0.2, "sequential offload")]
)
def test_each_size_of_device_gets_the_cheapest_mode_that_fits(share, mode):
    right, at_rest, _ = roomy()
    simdev.reset(share * at_rest)
    pipe = watch(image_pipeline()).to(DEVICE)
    assert torch.equal(generate(pipe, DEVICE), right)
    errors = torch.accelerator.memory_stats()["num_ooms"]
    assert torch.equal(generate(pipe.to("npu"), DEVICE), right)
    assert (remedies(), torch.accelerator.memory_stats()["num_ooms"], report()["steps"]) == ([mode], errors, 6)


@pytest.mark.parametrize("build", PIPELINES)
def test_every_kind_of_pipeline_runs_on_half_its_peak(build):
    right, _, peak = roomy(build)
    simdev.reset(0.5 * peak)
    assert torch.equal(generate(watch(build()).to(DEVICE), DEVICE), right)
    assert finding("offload-fallback")["evidence"]["exact"]


@pytest.mark.parametrize(
    "scheduler", ["DDPMScheduler", "DPMSolverMultistepScheduler", "EulerAncestralDiscreteScheduler"]
)
@pytest.mark.parametrize("generator", ["own", "global"])
def test_a_failure_in_mid_call_gives_the_same_image(scheduler, generator):
    def run(pipe, armed):
        def arm(pipe, index, timestep, tensors):
            if index == 1 and armed:
                simdev.fail_allocation(armed.pop())
            return tensors

        pipe.scheduler = getattr(diffusers, scheduler).from_config(pipe.scheduler.config)
        torch.manual_seed(1)
        options = {"generator": None} if generator == "global" else {}
        return generate(pipe.to(DEVICE), DEVICE, callback_on_step_end=arm, **options), torch.rand(
            1, device=DEVICE
        ).cpu()

    assert all(map(torch.equal, run(watch(image_pipeline()), [40]), run(image_pipeline(), [])))
    assert (finding("oom-recovered")["evidence"]["remedies"], report()["steps"]) == (["reclaim"], 3)


def test_a_batch_that_does_not_fit_the_decoder_is_sliced():
    options = {"images": 8, "guidance_scale": 1, "height": 32, "width": 32}

    def build():
        pipe = image_pipeline()
        pipe.unet.set_attention_slice(1)
        return pipe

    right, at_rest, peak = roomy(build, **options)
    simdev.reset(at_rest + 0.8 * (peak - at_rest))
    pipe = watch(build().to(DEVICE))
    assert torch.allclose(generate(pipe, DEVICE, **options), right, atol=1e-5)
    assert (remedies(), unwatch(pipe).vae.use_slicing) == (["VAE slicing"], False)
    assert not findings("offload-fallback")[-1]["evidence"]["exact"]


def test_tiling_is_opt_in_and_inexact():
    def run(**settings):
        simdev.reset()
        pipe = watch(image_pipeline().to(DEVICE), **settings)
        pipe.vae.tile_latent_min_size, pipe.vae.tile_sample_min_size = 4, 8
        pipe.vae.decoder.register_forward_pre_hook(lambda _, inputs: hold(1 << 40) if inputs[0].shape[-1] > 4 else None)
        return generate(pipe, DEVICE)

    with pytest.raises(torch.OutOfMemoryError):
        run()
    assert "vae_tiling=True" in finding("oom-fatal")["advice"]
    assert run(vae_tiling=True).shape == (1, 3, 16, 16)
    assert (remedies()[-1], findings("offload-fallback")[-1]["evidence"]["exact"]) == ("VAE tiling", False)


def test_pressure_is_met_before_the_call_and_the_remedy_is_lifted_when_there_is_room():
    right, at_rest, peak = roomy()
    simdev.reset(2 * peak)
    pipe = watch(image_pipeline().to(DEVICE))
    generate(pipe, DEVICE)
    neighbour = hold(2 * peak - at_rest - 0.3 * (peak - at_rest))
    assert torch.equal(generate(pipe, DEVICE), right)
    assert (remedies(), torch.accelerator.memory_stats()["num_ooms"]) == (["model offload"], 0)
    del neighbour
    assert all(torch.equal(generate(pipe, DEVICE), right) for _ in range(3))
    assert (finding("remedy-lifted")["evidence"]["remedy"], pipe.unet.device) == ("model offload", DEVICE)
    assert not hasattr(pipe.unet, "_hf_hook")


def test_a_smaller_call_that_fits_is_not_offloaded_for_the_need_of_a_larger_one():
    right, at_rest, peak = roomy()
    simdev.reset(20 * peak)
    pipe = watch(image_pipeline().to(DEVICE))
    generate(pipe, DEVICE, images=8)
    neighbour = hold(20 * peak - at_rest - 2 * (peak - at_rest))
    assert torch.equal(generate(pipe, DEVICE), right)
    assert (findings("offload-fallback"), pipe.unet.device, neighbour.device) == ([], DEVICE, DEVICE)


def test_a_host_without_room_bars_offload():
    pipe = watch(image_pipeline().to(DEVICE), host_memory_limit="1MiB")
    simdev.reset(torch.accelerator.memory_allocated() + MIB / 8)
    with pytest.raises(torch.OutOfMemoryError):
        generate(pipe, DEVICE)
    assert "the host has" in finding("oom-fatal")["action"]


def test_the_users_own_mode_is_respected_and_replaces_ours():
    right, at_rest, _ = roomy()
    simdev.reset(0.5 * at_rest)
    pipe = watch(image_pipeline()).to(DEVICE)
    generate(pipe, DEVICE)
    pipe.enable_model_cpu_offload(device=DEVICE)
    with pytest.raises(torch.OutOfMemoryError):
        generate(pipe, DEVICE)
    assert "you chose model offload" in finding("oom-fatal")["action"]
    pipe.enable_sequential_cpu_offload(device=DEVICE)
    assert torch.equal(generate(pipe, DEVICE), right)


def test_a_pipeline_under_our_offload_saves_whole_and_keeps_its_parameter_objects(tmp_path):
    simdev.reset(1.3 * MIB)
    pipe = watch(image_pipeline())
    right, objects = weights(pipe.unet), list(pipe.unet.parameters())
    generate(pipe.to(DEVICE), DEVICE)
    pipe.save_pretrained(tmp_path)
    assert (remedies(), distance(type(pipe.unet).from_pretrained(tmp_path / "unet"), right)) == (
        ["sequential offload"],
        0,
    )
    assert all(a is b for a, b in zip(pipe.to("cpu").unet.parameters(), objects, strict=True))


def test_within_training_the_weights_are_back_on_the_device_after_each_call(tmp_path):
    right, at_rest, peak = roomy()
    simdev.reset(at_rest + 0.5 * (peak - at_rest))
    pipe, seen = watch(image_pipeline().to(DEVICE)), []

    def validate(step, control):
        output = generate(pipe, DEVICE)
        pipe.save_pretrained(tmp_path)
        seen.append((torch.equal(output, right), next(pipe.unet.parameters()).device, hasattr(pipe.unet, "_hf_hook")))

    trained(Toy(), rows(4), AfterStep(validate))
    assert (seen, len(findings("offload-fallback")), report()["steps"]) == ([(True, DEVICE, False)] * 2, 1, 2)


def test_watching_explains_the_error_and_changes_nothing():
    simdev.reset(2 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        watch(image_pipeline(), mode="watch").to(DEVICE)
    assert finding("oom-fatal")["evidence"]["weights_bytes"]["unet"] > 2 * MIB


def test_each_component_has_its_peak_although_an_older_one_is_higher():
    _, at_rest, peak = roomy()
    hold(100 * MIB)
    generate(watch(image_pipeline().to(DEVICE)), DEVICE)
    measured = max(use["peak"] for use in report()["components"].values())
    assert at_rest + 0.5 * (peak - at_rest) < measured <= 1.01 * peak


@pytest.mark.parametrize("via", MODES)
def test_what_each_kind_of_offload_moves_is_counted(via, tmp_path):
    right, pipe = roomy()[0], watch(image_pipeline())
    unet = sum(weight.nbytes for weight in pipe.unet.parameters())
    MODES[via](pipe, tmp_path / "disk")
    assert torch.equal(generate(pipe, DEVICE), right)
    onload = next(way for way in report()["transfers"] if (way["via"], way["direction"]) == (via, "onload"))
    least = unet if via == "model" else 3 * unet
    assert (least <= onload["bytes"] <= least + 3 * MIB, onload["seconds"] > 0) == (True, True)
    assert not findings("device-bouncing")


@pytest.mark.parametrize("watched_first", [True, False])
def test_group_offload_with_meta_as_its_onload_device(tmp_path, watched_first):
    right, pipe = roomy()[0], image_pipeline().to(DEVICE)
    if watched_first:
        watch(pipe)
    elif not diffusers.__version__.startswith("0.35"):
        pytest.skip("this release refuses meta at once")
    offload(pipe.unet, tmp_path, torch.device("meta"))
    assert torch.equal(generate(watch(pipe), DEVICE), right)
    assert "onload_device" in finding("meta-execution-device")["message"]


def test_a_parked_encoder_does_not_stand_in_the_way_of_a_move_or_of_offload():
    right, _, peak = roomy(video_pipeline)
    simdev.reset(0.6 * peak)
    pipe = watch(video_pipeline())
    pipe.text_encoder.to("meta")
    assert torch.equal(generate(pipe.to(DEVICE), DEVICE), right)


def test_another_models_offload_files_are_not_run_and_not_deleted(tmp_path):
    right, folder = roomy(lambda: image_pipeline(1))[0], tmp_path / "disk"
    offload(image_pipeline().unet, folder)
    theirs = {path: path.read_bytes() for path in folder.iterdir()}
    observatory.install()
    for _ in range(2):
        pipe = image_pipeline(1).to(DEVICE)
        offload(pipe.unet, folder)
        assert torch.equal(generate(pipe, DEVICE), right)
        assert (len(findings("offload-files-foreign")), len(list(folder.iterdir())) <= 2 * len(theirs)) == (1, True)
    assert all(path.read_bytes() == content for path, content in theirs.items())


def test_watching_names_another_models_offload_files_and_writes_none(tmp_path):
    offload(image_pipeline().unet, tmp_path / "disk")
    files, pipe = set((tmp_path / "disk").iterdir()), watch(image_pipeline(seed=1), mode="watch")
    offload(pipe.unet, tmp_path / "disk")
    assert set((tmp_path / "disk").iterdir()) == files
    pipe.to("cpu")
    assert "watch" in finding("offload-files-foreign")["action"]


def test_a_models_own_files_are_used_again_without_a_word(tmp_path):
    offload(image_pipeline().unet, tmp_path / "disk")
    pipe = watch(image_pipeline().to(DEVICE))
    offload(pipe.unet, tmp_path / "disk")
    generate(pipe, DEVICE)
    assert {found["code"] for found in report()["findings"]} <= {"offload-bound"}  # as on a busy machine


def test_decode_gets_the_weights_that_only_forward_would_onload():
    right, pipe = roomy(video_pipeline)[0], watch(video_pipeline().to(DEVICE))
    offload(pipe.vae, offload_type="block_level", num_blocks_per_group=1, **_no_known_blocks())
    assert torch.equal(generate(pipe, DEVICE), right)
    assert "AutoencoderKLWan.decode()" in finding("offload-hook-bypassed")["message"]
    assert next(pipe.vae.decoder.parameters()).is_cpu


def _no_known_blocks():
    return {"block_modules": []} if "block_modules" in apply_group_offloading.__code__.co_varnames else {}


def test_a_model_on_disk_saves_its_real_weights(tmp_path):
    pipe = watch(image_pipeline())
    right = weights(pipe.unet)
    offload(pipe.unet, tmp_path / "disk")
    pipe.save_pretrained(tmp_path / "saved")
    assert distance(type(pipe.unet).from_pretrained(tmp_path / "saved/unet"), right) == 0


def test_a_model_that_was_on_disk_before_it_was_watched_saves_its_real_weights(tmp_path):
    pipe = image_pipeline()
    right = weights(pipe.unet)
    offload(pipe.unet, tmp_path / "disk")
    watch(pipe).save_pretrained(tmp_path / "saved")
    assert distance(type(pipe.unet).from_pretrained(tmp_path / "saved/unet"), right) == 0


def test_an_internal_that_has_gained_an_argument_gets_it(monkeypatch):
    def onload(group, urgently=False):
        seen.append(urgently)

    seen = []
    monkeypatch.setattr(group_offloading.ModuleGroup, "onload_", onload)
    pipe = watch(image_pipeline())
    offload(pipe.unet)
    pipe.unet.conv_in._diffusers_hook.get_hook("group_offloading").group.onload_(urgently=True)
    assert seen == [True]
