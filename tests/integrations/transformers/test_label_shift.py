"""Under label smoothing, a causal model of any class name trains as one that Trainer knows."""

import peft
import pytest
import torch
from transformers import BertForMaskedLM, LlamaForCausalLM

from tests.support.toys import bert, distance, finding, findings, llama, text, trained, trainer


class Mine(LlamaForCausalLM):
    pass


class Overriding(LlamaForCausalLM):
    def forward(self, input_ids, labels=None):
        return {"logits": self.lm_head(self.model(input_ids)[0]).float()}


class ShiftsItself(LlamaForCausalLM):
    def forward(self, input_ids, labels=None):
        return {"logits": super().forward(input_ids).logits.roll(1, 1)}


def made(kind, lora=False):
    config = llama(layers=1, width=16).config
    torch.manual_seed(0)
    model = kind(config)
    return (
        peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"])) if lora else model
    )


def whole():
    return [each | {"labels": each["input_ids"]} for each in text(8, 16)]


def smoothed(model, data, **options):
    return trained(model, data, label_smoothing_factor=0.1, optim="sgd", learning_rate=0.5, max_grad_norm=0, **options)


@pytest.mark.parametrize(("kind", "lora", "accumulate"), [(Mine, False, 2), (Mine, True, 1), (Overriding, False, 1)])
def test_a_subclass_gets_the_weights_of_its_parent(kind, lora, accumulate):
    # Old releases also misweigh a smoothed loss under accumulation, which is corrected for the parent too.
    right = smoothed(made(LlamaForCausalLM, lora), whole(), ours=accumulate > 1, accumulate=accumulate)
    assert distance(smoothed(made(kind, lora), whole(), ours=False, accumulate=accumulate), right) > 1e-4
    assert distance(smoothed(made(kind, lora), whole(), accumulate=accumulate), right) < 1e-6
    assert finding("labels-not-shifted")["corrected"]


def test_an_evaluation_by_itself_is_shifted_too():
    known, mine = (trainer(made(kind), None, label_smoothing_factor=0.1) for kind in (LlamaForCausalLM, Mine))
    data = text(8, 16)
    assert mine.evaluate(data)["eval_loss"] == pytest.approx(known.evaluate(data)["eval_loss"], rel=1e-6)


@pytest.mark.parametrize("settings", [{"disable": "shift-labels"}, {"mode": "watch"}])
def test_it_may_be_only_named(settings):
    assert distance(*(smoothed(made(Mine), whole(), ours=ours) for ours in (False, settings))) == 0
    assert not finding("labels-not-shifted")["corrected"]


class Masked(BertForMaskedLM):
    pass


def masked_model():
    config = bert().config
    torch.manual_seed(0)
    return Masked(config)


@pytest.mark.parametrize(
    ("build", "shift"),
    [(lambda: made(Mine), -1), (lambda: made(ShiftsItself), 0), (lambda: made(LlamaForCausalLM), 0), (masked_model, 0)],
    ids=["shifted by the script", "shifted by the model", "known", "masked"],
)
def test_labels_that_are_in_place_stay(build, shift):
    data = [each | {"labels": each["labels"].roll(shift)} for each in whole()]
    assert distance(*(smoothed(build(), data, ours=ours) for ours in (False, True))) == 0
    assert findings("labels-not-shifted") == []
