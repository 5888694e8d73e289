"""An adapter that cannot give the trained model back is named. The oracle is a real reload."""

import gc

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import BertForMaskedLM, BertForSequenceClassification, TrainerCallback

from observatory.runtime import ambient
from tests.support.model_loops import adam, in_torch
from tests.support.toys import Normed, bert, classified, finding, findings, pictures, trained, warnings

DATA = classified(8)
POOLER, NORM = "bert.pooler.dense.weight", "bert.embeddings.LayerNorm.weight"


def adapted(folder, pretrained=BertForMaskedLM, kind=BertForSequenceClassification, **options):
    if not (folder / "base").exists():
        pretrained(bert().config).save_pretrained(folder / "base")
    config = peft.LoraConfig(**{"task_type": "SEQ_CLS", "target_modules": ["query"]} | options)
    return peft.get_peft_model(kind.from_pretrained(folder / "base"), config)


def with_a_trained_norm(folder):
    (model := adapted(folder, BertForSequenceClassification)).get_parameter(f"base_model.model.{NORM}").requires_grad_()
    return model


def reloads(model, folder, adapter):
    base, ids = type(model.get_base_model()).from_pretrained(folder / "base"), DATA[0]["input_ids"][None]
    return torch.equal(peft.PeftModel.from_pretrained(base, adapter).eval()(ids).logits, model.eval()(ids).logits)


class MeanPooled(BertForSequenceClassification):
    def forward(self, input_ids, labels=None, **kwargs):
        logits = self.classifier(self.bert(input_ids).last_hidden_state.mean(1))
        loss = None if labels is None else torch.nn.functional.cross_entropy(logits, labels)
        return transformers.modeling_outputs.SequenceClassifierOutput(loss, logits)


@pytest.mark.parametrize(
    ("build", "missing"),
    [
        (adapted, [POOLER]),
        (lambda folder: adapted(folder, target_modules=["dense"]), [POOLER]),
        (with_a_trained_norm, [NORM]),
        (lambda folder: adapted(folder, modules_to_save=["pooler"]), []),
        (lambda folder: adapted(folder, BertForSequenceClassification, bias="all"), []),
        (lambda folder: adapted(folder, kind=MeanPooled), []),
    ],
    ids=["a new pooler", "under LoRA", "unfrozen by hand", "modules_to_save", "all biases", "a pooler not in use"],
)
def test_an_adapter_is_named_if_it_does_not_reload(build, missing, tmp_path):
    trained(model := build(tmp_path), DATA, out=tmp_path / "out", save_steps=2)
    assert reloads(model, tmp_path, tmp_path / "out" / "checkpoint-4") == (not missing)
    assert [found["evidence"]["tensors"] for found in findings("weights-not-saved")] == [missing] * bool(missing)


@pytest.mark.newest_only
def test_batch_norms_statistics_are_trained_too(tmp_path):
    model = peft.get_peft_model(Normed(1, 4), peft.LoraConfig(target_modules=["stem"], modules_to_save=["head"]))
    trained(model, pictures(4), out=tmp_path, save_steps=2, remove_unused_columns=False)
    assert finding("weights-not-saved")["evidence"]["tensors"] == ["blocks.0.1.running_mean", "blocks.0.1.running_var"]


def test_a_layer_that_was_stored_under_another_name_is_not_new(tmp_path):
    model = adapted(tmp_path, BertForSequenceClassification)
    stored = load_file(file := tmp_path / "base" / "model.safetensors")
    save_file({name.replace("pooler", "older"): tensor.clone() for name, tensor in stored.items()}, tmp_path / "new")
    (tmp_path / "new").replace(file)
    for weight in model.parameters():
        vars(weight).clear()  # as before transformers 5
    trained(model, DATA, out=tmp_path / "out", save_steps=4)
    assert warnings() == []


@pytest.mark.newest_only
def test_a_file_of_the_scripts_own_counts(tmp_path):
    class SavesTheRest(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            torch.save({"norm": model.get_parameter(f"base_model.model.{NORM}").data}, tmp_path / "out" / "rest.pt")

    trained(model := with_a_trained_norm(tmp_path), DATA, SavesTheRest(), out=tmp_path / "out", save_steps=2)
    assert warnings() == []


@pytest.mark.newest_only
@pytest.mark.parametrize("merges", [False, True])
def test_a_save_after_training_is_checked_and_a_merged_model_is_whole(merges, tmp_path):
    stock = vars(peft.PeftModel)["save_pretrained"]
    built = trained(adapted(tmp_path), DATA)
    (built.model.merge_and_unload() if merges else built.model).save_pretrained(tmp_path / "final")
    assert warnings() == ["weights-not-saved"] * (not merges)
    del built
    gc.collect()
    ambient.close()
    assert vars(peft.PeftModel)["save_pretrained"] is stock


@pytest.mark.newest_only
def test_a_plain_loop_is_checked_too(tmp_path):
    model, data = adapted(tmp_path), [row | {"labels": torch.tensor(row["labels"])} for row in DATA]
    in_torch(model, data, adam(), lambda step, _: step == 2 and model.save_pretrained(tmp_path / "out"))
    assert finding("weights-not-saved")["evidence"]["tensors"] == [POOLER]
