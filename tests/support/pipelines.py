"""Tiny real diffusers pipelines: a UNet, an image transformer and a video transformer."""

import diffusers
import torch
import transformers

diffusers.logging.set_verbosity_error()


def _vae(**options):
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    return diffusers.AutoencoderKL(block_out_channels=(32, 64), norm_num_groups=8, **blocks, **options).eval()


def _quiet(pipe):
    pipe.set_progress_bar_config(disable=True)
    return pipe


def image_pipeline(seed=0):
    torch.manual_seed(seed)
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 64),
        layers_per_block=1,
        sample_size=8,
        cross_attention_dim=32,
        norm_num_groups=8,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
    )
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    encoder = transformers.CLIPTextModel(
        transformers.CLIPTextConfig(**sizes, vocab_size=100, bos_token_id=0, eos_token_id=2)
    )
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    parts = (_vae(), encoder.eval(), None, unet.eval(), scheduler, None, None)
    return _quiet(diffusers.StableDiffusionPipeline(*parts, requires_safety_checker=False))


def transformer_pipeline(seed=0):
    """DiT has no callback_on_step_end."""
    torch.manual_seed(seed)
    sizes = {"num_layers": 4, "attention_head_dim": 32, "num_attention_heads": 2, "sample_size": 8}
    transformer = diffusers.DiTTransformer2DModel(**sizes, in_channels=4, out_channels=8, num_embeds_ada_norm=1000)
    return _quiet(diffusers.DiTPipeline(transformer.eval(), _vae(), diffusers.DPMSolverMultistepScheduler()))


def video_pipeline(seed=0):
    """Its denoiser is attached afterwards, as training tools do."""
    torch.manual_seed(seed)
    config = transformers.UMT5Config(vocab_size=32, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    pipe = diffusers.WanPipeline(
        tokenizer=None,
        text_encoder=transformers.UMT5EncoderModel(config).eval(),
        transformer=None,
        vae=diffusers.AutoencoderKLWan(base_dim=3, z_dim=16, dim_mult=[1] * 4, num_res_blocks=1).eval(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )
    sizes = {"text_dim": 32, "freq_dim": 32, "ffn_dim": 256, "num_layers": 6, "rope_max_seq_len": 32}
    pipe.transformer = diffusers.WanTransformer3DModel(num_attention_heads=2, attention_head_dim=24, **sizes).eval()
    return _quiet(pipe)


PIPELINES = [image_pipeline, transformer_pipeline, video_pipeline]


def with_tokenizer(pipe):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({"[PAD]": 0, "secret": 1, "prompt": 2}, "[PAD]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    pipe.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]", model_max_length=8)
    return pipe


def generate(pipe, device="cpu", images=1, **options):
    generator = torch.Generator().manual_seed(0)
    embeds = torch.randn(images, 8, 32, generator=generator).to(device)
    inputs = {"prompt_embeds": embeds, "negative_prompt_embeds": embeds * 0}
    if isinstance(pipe, diffusers.DiTPipeline):
        return torch.as_tensor(pipe([1] * images, generator=generator, num_inference_steps=3, output_type="np")[0])
    if isinstance(pipe, diffusers.WanPipeline):
        inputs |= {"height": 16, "width": 16, "num_frames": 5}
    return pipe(**{"num_inference_steps": 3, "generator": generator, "output_type": "pt"} | inputs | options)[0].cpu()
