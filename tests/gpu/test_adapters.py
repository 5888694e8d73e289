"""LoRA, on 16-bit and on quantized weights, as most fine-tunes on one GPU are made."""

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import observatory
from tests.gpu.sizes import DEVICE, HEAVY, SIMULATED, deep, limit, roomy, run
from tests.support.toys import distance, finding, warnings

pytestmark = pytest.mark.gpu
BITS = {
    16: {},
    8: {"load_in_8bit": True},
    4: {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.bfloat16},
}


def needs_bitsandbytes():
    if SIMULATED:
        pytest.skip("bitsandbytes has no kernels for the simulated device")
    pytest.importorskip("bitsandbytes")


def with_lora(folder, bits):
    def build():
        options = {"quantization_config": BitsAndBytesConfig(**BITS[bits])} if BITS[bits] else {}
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, device_map={"": DEVICE}, **options)
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1))

    if BITS[bits]:
        needs_bitsandbytes()
    deep().save_pretrained(folder)
    return {"model": build, "bf16": True}


@pytest.mark.parametrize("bits", BITS)
def test_a_healthy_run_is_untouched(tmp_path, bits):
    options = with_lora(tmp_path / "base", bits)
    right, _ = roomy(**options)
    observatory.install()
    assert (distance(run(**options), right), warnings()) == (0, [])


@pytest.mark.parametrize("rung", ["checkpointing", "offload-activations"])
@pytest.mark.parametrize("bits", BITS)
def test_a_step_that_does_not_fit_ends_bit_identical(tmp_path, bits, rung):
    options = with_lora(tmp_path / "base", bits)
    right, peak = roomy(**options)
    limit(0.6 * peak)
    others = {"checkpointing", "offload-activations", "split", "retry-operator"} - {rung}
    assert distance(run(ours={"disable": others}, **options), right) == 0
    assert finding("oom-recovered")["evidence"]["exact"]


def test_an_8_bit_optimizer_that_does_not_fit_ends_bit_identical():
    needs_bitsandbytes()
    options = HEAVY | {"optim": "adamw_bnb_8bit"}
    right, peak = roomy(**options)
    limit(0.9 * peak)
    assert distance(run(**options), right) == 0
    assert finding("oom-recovered")["evidence"]["exact"]
