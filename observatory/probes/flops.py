"""The two sides of MFU: what a token costs, and what the device can do. Either may be unknown."""

import re

import torch

# Dense 16-bit tensor FLOP/s from the makers' data sheets. The first match counts.
_PEAKS = (
    (r"H100.*PCIe", 756e12),
    (r"H[12]00.*NVL", 835e12),
    (r"\bG?H[12]00\b", 989e12),
    (r"\bA100\b", 312e12),
    (r"\bL40S\b", 362e12),
    (r"\bL4\b", 121e12),
    (r"\bA10\b", 125e12),
    (r"V100-SXM", 125e12),
    (r"\bT4\b", 65e12),
    (r"\bMI300X\b", 1307e12),
)


def peak_flops(device_name: str) -> float | None:
    if "MIG" in device_name:
        return None
    return next((peak for pattern, peak in _PEAKS if re.search(pattern, device_name)), None)


def flops_per_token(model: torch.nn.Module) -> float | None:
    """2 for the forward pass of each weight, 2 to pass the gradient on, 2 more if it trains. Attention is left out.

    None where that would mislead: not every weight meets every token, or the weights are packed or sharded.
    """
    config = getattr(model, "config", None)
    if config is None or getattr(config, "is_encoder_decoder", False) or hasattr(config, "vision_config"):
        return None
    total = 0
    for module_name, module in model.named_modules():
        for name, weight in module.named_parameters(recurse=False):
            is_plain = type(weight) is torch.nn.Parameter and weight.is_floating_point() and weight.numel()
            if "expert" in module_name + name or not is_plain:
                return None
            if not isinstance(module, torch.nn.Embedding):
                total += weight.numel() * (6 if weight.requires_grad else 4)
    return total or None
