"""A checkpoint's weights all reach the model, whatever their keys are called."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from observatory import CheckpointError
from tests.support.toys import (
    AfterStep,
    distance,
    finding,
    findings,
    llama,
    text,
    trained,
    warnings,
    weights,
)

SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def vit():
    torch.manual_seed(0)
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=8, patch_size=4, **SMALL))
    return model, [{"pixel_values": torch.randn(3, 8, 8), "labels": i % 2} for i in range(8)]


def mixtral():
    torch.manual_seed(0)
    options = {"vocab_size": 256, "num_key_value_heads": 2, "num_local_experts": 2, "tie_word_embeddings": True}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**options, **SMALL)), text(8, 8)


@pytest.mark.parametrize("job", [vit, mixtral])
def test_a_model_that_is_saved_under_older_names_resumes_exactly(tmp_path, job):
    whole = trained(*job(), out=tmp_path, save_steps=2)
    stock, ours = (trained(*job(), resume=tmp_path / "checkpoint-2", ours=ours) for ours in (False, True))
    assert distance(ours, whole) == 0
    assert bool(findings("weights-not-loaded")) == (distance(stock, whole) > 0)


def test_its_best_model_is_loaded_whole():
    model, data = vit()
    after = {}
    plan = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}
    plan |= {"metric_for_best_model": "early", "greater_is_better": True}
    init = {"eval_dataset": data[:2], "compute_metrics": lambda _: {"early": -abs(len(after) - 2)}}
    trained(model, data, AfterStep(lambda step, _: after.update({step: weights(model)})), init=init, **plan)
    assert (distance(model, after[2]), distance(model, after[4]) > 0) == (0, True)


def test_tied_weights_are_not_taken_for_missing(tmp_path):
    def tied():
        model = llama(1, 16)
        model.config.tie_word_embeddings = True
        model.tie_weights()
        return model

    trained(tied(), text(8, 8), out=tmp_path, save_steps=2)
    file = tmp_path / "checkpoint-2/model.safetensors"
    save_file(load_file(file) | {"left.over": torch.ones(1)}, file)
    trained(tied(), text(8, 8), resume=file.parent)
    assert warnings() == []


def test_keys_that_cannot_be_converted_stop_the_resume_unless_it_is_only_watched(tmp_path):
    trained(llama(1, 16), text(8, 8), out=tmp_path, save_steps=2)
    file = tmp_path / "checkpoint-2/model.safetensors"
    save_file({f"{name}.old": tensor for name, tensor in load_file(file).items()}, file)
    with pytest.raises(CheckpointError, match=r"did not load 12 tensors from checkpoint-2.*from_pretrained does not"):
        trained(llama(1, 16), text(8, 8), resume=file.parent)
    trained(llama(1, 16), text(8, 8), resume=file.parent, ours={"mode": "watch"})
    assert finding("weights-not-loaded")["severity"] == "error"
