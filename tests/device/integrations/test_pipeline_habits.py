"""What users do with a pipeline works as before, once a remedy is on."""

import gc
import weakref

import diffusers
import peft
import pytest
import torch
import transformers
from diffusers.hooks import HookRegistry, ModelHook

import observatory
from observatory import watch
from observatory.integrations.diffusers.offload import is_misplaced
from tests.device.integrations.test_pipelines import DEVICE, hold, offload, remedies, roomy
from tests.support import simdev
from tests.support.pipelines import generate, image_pipeline, transformer_pipeline, with_tokenizer
from tests.support.toys import AfterStep, Toy, finding, findings, rows, trained

pytestmark = pytest.mark.usefixtures("uninstalled")


def with_lora():
    pipe = image_pipeline()
    pipe.unet.add_adapter(peft.LoraConfig(target_modules=["to_q", "to_v"], init_lora_weights=False))
    return pipe


def fuse(pipe):
    pipe.fuse_lora()
    pipe.unload_lora_weights()
    return pipe


def load_other_weights(pipe):
    pipe.unet.load_state_dict({name: 0.9 * value.cpu() for name, value in with_lora().unet.state_dict().items()})
    return pipe


@pytest.mark.parametrize("edit", [fuse, load_other_weights])
def test_an_edit_of_the_weights_is_kept_under_sequential_offload(edit):
    right, at_rest, _ = roomy(lambda: edit(with_lora()))
    simdev.reset(0.2 * at_rest)
    pipe = watch(with_lora()).to(DEVICE)
    generate(pipe, DEVICE)
    assert remedies() == ["sequential offload"]
    assert torch.equal(generate(edit(pipe), DEVICE), right)


def fuse_and_unfuse(pipe):
    pipe.fuse_lora()
    pipe.unfuse_lora()
    return pipe


@pytest.mark.parametrize("edit", [fuse, fuse_and_unfuse, load_other_weights])
def test_an_edit_of_weights_that_are_on_disk_is_kept_in_files_of_its_own(edit, tmp_path):
    right, unedited = roomy(lambda: edit(with_lora()))[0], roomy(with_lora)[0]
    pipes = [watch(with_lora()).to(DEVICE), with_lora().to(DEVICE)]
    for pipe in pipes:
        offload(pipe.unet, tmp_path / "disk")
    assert torch.equal(generate(edit(pipes[0]), DEVICE), right)
    assert findings("offload-hook-bypassed")[0]["evidence"]["bytes"] > 0
    assert torch.equal(generate(pipes[1], DEVICE), unedited)


def test_a_call_that_nothing_saves_leaves_no_remedy_behind():
    right, pipe = roomy()[0], watch(image_pipeline().to(DEVICE))
    with pytest.raises(torch.OutOfMemoryError):
        generate(pipe, DEVICE, callback_on_step_end=lambda *_: hold(1 << 40))
    assert {weight.device for weight in pipe.unet.parameters()} == {DEVICE}
    assert (torch.equal(generate(pipe, DEVICE), right), has_hooks(pipe)) == (True, False)


def has_hooks(pipe):
    return any("_diffusers_hook" in vars(layer) or "_hf_hook" in vars(layer) for layer in pipe.unet.modules())


def test_a_retry_turns_on_again_what_the_callback_turned_off():
    def run(pipe, armed):
        def cut_off(pipe, index, timestep, tensors):
            if index == 1:
                pipe.disable_lora()
                armed and simdev.fail_allocation(armed.pop())
            return tensors

        return generate(pipe.to(DEVICE), DEVICE, callback_on_step_end=cut_off)

    assert torch.equal(run(watch(with_lora()), [40]), run(with_lora(), []))
    assert finding("oom-recovered")["evidence"]["exact"]


class Halving(ModelHook):
    """It replaces `forward`, as the caches' hooks do."""

    def new_forward(self, module, *args, **kwargs):
        return self.fn_ref.original_forward(*args, **kwargs) / 2


def halving(pipe):
    HookRegistry.check_if_exists_or_initialize(pipe.unet.conv_in).register_hook(Halving(), "halving")
    return pipe


def test_a_hook_that_was_put_on_over_our_offload_outlasts_it():
    right, at_rest, _ = roomy(lambda: halving(image_pipeline()))
    simdev.reset(0.2 * at_rest)
    pipe = watch(image_pipeline()).to(DEVICE)
    generate(pipe, DEVICE)
    halving(pipe).to("cpu")
    simdev.reset()
    assert torch.equal(generate(pipe.to(DEVICE), DEVICE), right)


def test_loading_a_lora_does_not_make_our_offload_the_users():
    right, at_rest, _ = roomy(with_lora)
    lora = peft.get_peft_model_state_dict(with_lora().unet)
    simdev.reset(0.85 * at_rest)
    pipe = watch(image_pipeline()).to(DEVICE)
    pipe.load_lora_weights({f"unet.{name}": value for name, value in lora.items()})
    neighbour = hold(0.4 * at_rest)
    assert torch.equal(generate(pipe, DEVICE), right)
    assert remedies() != ["model offload"]
    del neighbour


@pytest.mark.parametrize("first_is_kept", [True, False])
def test_pipelines_that_share_components_can_each_fall_back(first_is_kept):
    right, at_rest, _ = roomy()
    simdev.reset(0.85 * at_rest)
    observatory.install()
    first = image_pipeline().to(DEVICE)
    second = diffusers.StableDiffusionPipeline(**first.components, requires_safety_checker=False)
    second.set_progress_bar_config(disable=True)
    pipes, neighbour = [second, first, second] if first_is_kept else [second], hold(0.4 * at_rest)
    del first
    assert all(torch.equal(generate(pipe, DEVICE), right) for pipe in pipes)
    assert findings("oom-fatal") == []
    del neighbour


def test_a_retry_leaves_the_attention_processors_as_they_were():
    def run(prepare, armed):
        def arm(pipe, index, timestep, tensors):
            armed and simdev.fail_allocation(armed.pop())
            return tensors

        pipe = prepare(diffusers.StableDiffusionPAGPipeline.from_pipe(image_pipeline(), pag_applied_layers="mid"))
        generate(pipe.to(DEVICE), DEVICE, callback_on_step_end=arm)
        return generate(pipe, DEVICE, images=3, pag_scale=0)

    assert torch.equal(run(watch, [40]), run(lambda pipe: pipe, []))
    assert finding("oom-recovered")["evidence"]["exact"]


@pytest.mark.parametrize("share", [0.85, 0.5])
def test_the_device_is_the_one_that_the_pipeline_was_moved_to(share):
    """Generators and latents are made on it, and the host's random stream is another."""
    simdev.reset(share * roomy()[1])
    pipe, seen = watch(image_pipeline()).to(DEVICE), set()
    seen.add(pipe.device)
    generate(pipe, DEVICE, callback_on_step_end=lambda pipe, index, timestep, tensors: seen.add(pipe.device) or tensors)
    assert seen | {pipe.device} == {DEVICE}
    assert pipe.to("cpu").device.type == "cpu"


def add_adapter(pipe):
    torch.manual_seed(1)
    pipe.unet.add_adapter(peft.LoraConfig(target_modules=["to_q"], init_lora_weights=False))
    return pipe


def fuse_projections(pipe):
    pipe.fuse_qkv_projections()
    return pipe


@pytest.mark.parametrize("edit", [add_adapter, fuse_projections])
def test_layers_that_are_added_under_sequential_offload_are_offloaded_too(edit):
    right, at_rest, _ = roomy(lambda: edit(image_pipeline()))
    simdev.reset(0.2 * at_rest)
    pipe = watch(image_pipeline()).to(DEVICE)
    generate(pipe, DEVICE)
    assert remedies() == ["sequential offload"]
    assert torch.equal(generate(edit(pipe), DEVICE), right)


def with_codebook():
    """Its quantizer reads the weight of an embedding that it has not called."""
    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
    unet = diffusers.UNet2DModel(8, block_out_channels=(32, 64), layers_per_block=1, norm_num_groups=8, **blocks)
    return diffusers.LDMPipeline(diffusers.VQModel(block_out_channels=(32,)), unet, diffusers.DDIMScheduler())


def with_prior():
    """In diffusers 0.35 it scales the result by weights of its own, outside its forward pass."""
    torch.manual_seed(0)
    prior = diffusers.PriorTransformer(4, 16, num_layers=8, embedding_dim=32, num_embeddings=8)
    torch.nn.init.ones_(prior.clip_std)
    config = transformers.CLIPTextConfig(vocab_size=8, hidden_size=32, intermediate_size=1024, projection_dim=32)
    encoder = transformers.CLIPTextModelWithProjection(config)
    return with_tokenizer(
        diffusers.KandinskyV22PriorPipeline(prior, None, encoder, None, diffusers.UnCLIPScheduler(), None)
    )


@pytest.mark.parametrize(
    ("build", "inputs"), [(with_codebook, {}), (with_prior, {"prompt": "", "negative_prompt": ""})]
)
def test_a_component_that_uses_a_weight_outside_its_layer_is_offloaded_in_larger_parts(build, inputs):
    def run(pipe):
        return pipe(**inputs, generator=torch.Generator().manual_seed(0), num_inference_steps=2, output_type="np")[0]

    pipe = build().to(DEVICE)
    at_rest, right = torch.accelerator.memory_allocated(), run(pipe)
    del pipe
    simdev.reset(0.5 * at_rest)
    pipe = watch(build()).to(DEVICE)
    assert (run(pipe) == right).all() and (run(pipe) == right).all()
    assert remedies() == ["sequential offload"]


@pytest.mark.parametrize("share", [0.5, 0.2])
def test_a_remedy_that_was_applied_in_inference_mode_works_outside_it(share):
    def run(pipe):
        return generate(pipe, DEVICE, prompt="secret", prompt_embeds=None, negative_prompt_embeds=None)

    right, at_rest = run(with_tokenizer(image_pipeline()).to(DEVICE)), roomy()[1]
    simdev.reset(share * at_rest)
    pipe = watch(with_tokenizer(image_pipeline()))
    with torch.inference_mode():
        assert torch.equal(run(pipe.to(DEVICE)), right)
    assert torch.equal(run(pipe), right)


def test_weights_still_train_after_a_validation_in_inference_mode():
    _, at_rest, peak = roomy()
    simdev.reset(at_rest + 0.5 * (peak - at_rest))
    pipe = watch(image_pipeline().to(DEVICE))
    trained(Toy(), rows(2), AfterStep(torch.inference_mode()(lambda *_: generate(pipe, DEVICE))))
    assert remedies() == ["model offload"]
    pipe.unet.conv_in(torch.ones(1, 4, 8, 8, device=DEVICE)).sum().backward()
    assert pipe.unet.conv_in.weight.grad.any()


def test_removing_all_hooks_does_not_leave_the_pipeline_to_compute_on_the_host():
    right, at_rest, _ = roomy()
    simdev.reset(0.85 * at_rest)
    pipe = watch(image_pipeline()).to(DEVICE)
    assert remedies() == ["model offload"]
    pipe.remove_all_hooks()
    assert (has_hooks(pipe), torch.equal(generate(pipe, DEVICE), right)) == (True, True)


def loaded(folder, **options):
    return diffusers.DiffusionPipeline.from_pretrained(folder, **options)


@pytest.mark.parametrize("share", [0.85, 0.5, 0.2])
def test_a_device_map_that_names_the_device_is_no_choice_against_offload(share, tmp_path):
    transformer_pipeline().save_pretrained(tmp_path)
    right, at_rest, _ = roomy(lambda: loaded(tmp_path))
    pipe = watch(loaded(tmp_path, device_map=DEVICE.type))
    simdev.resize(share * at_rest)
    assert [torch.equal(generate(pipe), right) for _ in range(2)] == [True, True]
    assert remedies()[-1].endswith("offload")


def test_a_pipeline_that_is_loaded_to_a_device_too_small_falls_back(tmp_path):
    transformer_pipeline().save_pretrained(tmp_path)
    right, at_rest, _ = roomy(lambda: loaded(tmp_path))
    simdev.reset(0.5 * at_rest)
    observatory.install(mode="watch")
    with pytest.raises(torch.OutOfMemoryError):
        loaded(tmp_path, device_map=DEVICE.type)
    observatory.uninstall()
    observatory.install()
    pipe = loaded(tmp_path, device_map=DEVICE.type)
    assert (pipe.device, torch.equal(generate(pipe, DEVICE), right)) == (DEVICE, True)
    assert finding("offload-fallback")["evidence"]["exact"]


def test_another_error_that_speaks_of_a_device_is_not_retried():
    def fail(*_):
        attempts.append(1)
        raise RuntimeError("CUDA error: device-side assert triggered")

    simdev.reset(0.2 * roomy()[1])
    pipe, attempts = watch(image_pipeline()).to(DEVICE), []
    generate(pipe, DEVICE)
    pipe.unet.conv_in.register_forward_hook(fail)
    with pytest.raises(RuntimeError, match="device-side"):
        generate(pipe, DEVICE)
    assert (attempts, findings("oom-fatal")) == ([1], [])


@pytest.mark.parametrize("share", [0.5, 0.2])
def test_a_cast_that_also_names_the_device_is_kept_under_a_group_mode(share):
    def cast(pipe):
        pipe.vae.to(DEVICE, torch.bfloat16).to(device=DEVICE, dtype=torch.float32)
        return pipe

    right, at_rest, _ = roomy(lambda: cast(image_pipeline()))
    simdev.reset(share * at_rest)
    pipe = watch(image_pipeline()).to(DEVICE)
    generate(pipe, DEVICE)
    assert torch.equal(generate(cast(pipe), DEVICE), right)
    assert "to" not in vars(pipe.to("cpu").vae)


@pytest.mark.parametrize("share", [0.85, 0.2])
def test_a_new_component_computes_on_the_device_once_the_pipeline_is_moved_again(share):
    @torch.no_grad()
    def decode(pipe):
        pipe.vae = image_pipeline(seed=1).vae
        return pipe.to(DEVICE).vae.decode(torch.ones(1, 4, 4, 4, device=DEVICE)).sample.cpu()

    right = decode(image_pipeline())
    simdev.reset(share * roomy()[1])
    pipe = watch(image_pipeline()).to(DEVICE)
    generate(pipe, DEVICE)
    assert torch.equal(decode(pipe), right)


def is_freed_when_dropped(pipe, name):
    dropped = weakref.ref(getattr(pipe, name))
    setattr(pipe, name, None)
    gc.collect()
    return dropped() is None


@pytest.mark.parametrize("share", [0.5, 0.2])
def test_a_component_that_is_dropped_under_a_group_mode_is_freed(share):
    right, at_rest, _ = roomy()
    simdev.reset(share * at_rest)
    pipe = watch(image_pipeline()).to(DEVICE)
    generate(pipe, DEVICE)
    weight = weakref.ref(next(pipe.text_encoder.parameters()))
    assert (is_freed_when_dropped(pipe, "text_encoder"), weight() is None) == (True, True)
    assert torch.equal(generate(pipe, DEVICE), right)


def test_a_vae_that_is_replaced_under_slicing_is_freed_and_the_next_is_sliced_in_turn():
    def with_greedy_vae(pipe):
        pipe.vae = image_pipeline().vae.to(DEVICE)
        pipe.vae.decoder.register_forward_pre_hook(lambda _, inputs: hold(1 << 40) if len(inputs[0]) > 1 else None)
        return pipe

    pipe = watch(image_pipeline().to(DEVICE))
    for _ in range(2):
        generate(with_greedy_vae(pipe), DEVICE, images=2)
        assert (remedies(), is_freed_when_dropped(pipe, "vae")) == (["VAE slicing"], True)


def test_a_component_that_was_called_alone_is_no_reason_for_a_remedy():
    right, at_rest, _ = roomy()
    simdev.reset(0.85 * at_rest)
    pipe = watch(image_pipeline()).to(DEVICE)
    generate(pipe, DEVICE)
    with torch.no_grad():
        pipe.vae.decode(torch.ones(1, 4, 4, 4, device=DEVICE))
    assert torch.equal(generate(pipe, DEVICE), right)
    assert remedies() == ["model offload"]


def compile_blocks(pipe):
    pipe.unet.compile_repeated_blocks(backend="eager", fullgraph=True)
    return pipe


def compile_whole(pipe):
    pipe.unet.compile(backend="eager", fullgraph=True)
    return pipe


@pytest.mark.parametrize(("compiled", "share"), [(compile_blocks, 0.2), (compile_whole, 0.5)])
def test_a_graph_that_must_be_whole_runs_uncompiled_under_offload(compiled, share):
    right, at_rest, _ = roomy()
    simdev.reset(share * at_rest)
    pipe = watch(compiled(image_pipeline())).to(DEVICE)
    assert [torch.equal(generate(pipe, DEVICE), right) for _ in range(2)] == [True, True]
    assert not findings("offload-fallback")[-1]["evidence"]["exact"]


def test_exact_does_not_turn_compilation_off():
    simdev.reset(0.2 * roomy()[1])
    pipe = watch(compile_blocks(image_pipeline()), exact=True).to(DEVICE)
    with pytest.raises(torch._dynamo.exc.Unsupported):
        generate(pipe, DEVICE)
    assert "fullgraph=True" in finding("oom-fatal")["action"]


@pytest.mark.parametrize(("weight", "is_on_host"), [("torch.FloatTensor", True), ("torch.cuda.HalfTensor", False)])
def test_a_convolutions_weight_on_the_host_is_told_from_one_of_another_dtype(weight, is_on_host):
    error = RuntimeError(f"Input type (torch.cuda.FloatTensor) and weight type ({weight}) should be the same")
    assert is_misplaced(error) == is_on_host
