"""Loading models, placing them, and running pipelines."""

from observatory.core.catalog.kind import Kind

FINDINGS = {
    "warmup-failed": Kind(
        "warning",
        "The allocator warmup of `from_pretrained` could not allocate the model as one block.",
        "Load the model on the host and move it, which needs no large block.",
    ),
    "device-bouncing": Kind(
        "warning",
        "A model is moved back and forth between devices.",
        "Move it once, outside the loop, and move the inputs to it.",
    ),
    "offload-fallback": Kind(
        "warning",
        "Weights did not fit the device, or were offloaded for inference only, so Observatory offloads them itself.",
        "Use a larger device, or load the model in bfloat16.",
    ),
    "placement-impossible": Kind(
        "error",
        "The model cannot train on its device, and cannot be offloaded.",
        "Train fewer parameters, as with LoRA, load the model in bfloat16, or use a larger device.",
    ),
    "meta-execution-device": Kind(
        "warning",
        "A pipeline, or its group offload, chose `meta` as its execution device.",
        "Set a component that you are done with to None, rather than moving it to meta.",
    ),
    "component-on-meta": Kind(
        "error",
        "A pipeline needs a component whose weights were discarded by a move to `meta`.",
        'Pass what it would compute, such as prompt_embeds and negative_prompt_embeds, or park it on "cpu".',
    ),
    "offload-files-foreign": Kind(
        "warning",
        "The offload folder holds files of another model, and diffusers would load those weights instead.",
        "Give each model an offload_to_disk_path of its own.",
    ),
    "offload-hook-bypassed": Kind(
        "info",
        "A component is used or changed by a method other than `forward`, which group offload does not cover.",
        'Use offload_type="leaf_level" for this component.',
    ),
    "offloaded-weights-saved": Kind(
        "info",
        "A model was saved while its weights were on disk, and only placeholders in memory.",
        "Save the model before you offload it to disk.",
    ),
    "nonfinite-latents": Kind(
        "warning",
        "The latents of a denoising step were NaN or infinite.",
        "Check any LoRA or fine-tuned weights for NaN and huge values, and the call's inputs.",
    ),
}
