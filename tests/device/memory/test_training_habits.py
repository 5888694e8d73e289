"""What people combine with training must come out the same under each rung."""

import copy
import gc
import pickle

import pytest
import torch
from torch.utils._pytree import tree_map_only
from transformers import (
    AutoModelForCausalLM,
    LlamaConfig,
    LlamaForCausalLM,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from observatory import PlacementError
from observatory.memory.remedies.streaming import Streamer
from tests.device.memory.test_recovery import remedies
from tests.device.memory.test_streaming import PLAN, SMALL, heavy, on_a_small_device, run
from tests.support import simdev
from tests.support.toys import (
    MIB,
    RELEASE,
    AfterStep,
    bert,
    classified,
    distance,
    finding,
    findings,
    llama,
    logged,
    text,
    trainer,
    weights,
)

pytestmark = [pytest.mark.usefixtures("uninstalled"), pytest.mark.usefixtures("replay_alone")]
with_peft = pytest.mark.skipif(RELEASE < (5, 0), reason="the newest peft needs the newest transformers")
PROMPT = torch.tensor([[5, 6, 7]])


def lora(model, **options):
    import peft

    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj"]} | options))


def on_both(work, size=SMALL):
    """Its result on a large device under a stock Trainer, and on a small one with us. Below 1, `size` is a share."""
    right = work()
    on_a_small_device(size if size > 1 else size * torch.accelerator.max_memory_allocated())
    return right, work()


def training(**options):
    return lambda: weights(run(ours=False, **options))


class Steering(Trainer):
    def compute_loss(self, model, inputs, **kwargs):
        with model.model.layers[1].self_attn.o_proj.register_forward_hook(lambda module, inputs, output: output + 0.05):
            return super().compute_loss(model, inputs, **kwargs)


def test_checkpointing_computes_again_with_the_hooks_of_the_first_pass():
    assert distance(*on_both(training(model=lambda: llama(4), data=text(32), batch=8, kind=Steering), 0.7)) == 0
    assert remedies() == ["checkpointing"]


@pytest.mark.parametrize("uses_cache", [False, True])
def test_a_cache_that_checkpointing_leaves_out_is_named(uses_cache):
    def model():
        built = llama(4)
        built.config.use_cache = uses_cache
        return built

    options = {"use_cache": uses_cache} if hasattr(TrainingArguments, "use_cache") else {}
    on_both(training(model=model, data=text(32), batch=8, **options), 0.7)
    assert (remedies(), "use_cache=False" in finding("oom-recovered")["action"]) == (["checkpointing"], uses_cache)


@with_peft
def test_a_prefix_is_not_checkpointed_away():
    import peft

    def prefixed():
        return peft.get_peft_model(bert(4, 32), peft.PrefixTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=4))

    data = [row | {"attention_mask": torch.ones(64, dtype=torch.long)} for row in classified(32, 64)]
    assert distance(*on_both(training(model=prefixed, data=data, batch=8, accumulate=1), 0.7)) == 0
    assert remedies() == ["offload-activations"]


@with_peft
def test_a_model_that_only_just_fits_is_streamed_in_its_first_step():
    assert distance(*on_both(training(model=lambda: lora(llama(6, 128)), data=text(8), accumulate=1), 4.7 * MIB)) == 0
    assert finding("offload-fallback")["evidence"].keys() == {"streamed", "exact"}, "it was streamed before the run"


@pytest.mark.newest_only
@pytest.mark.parametrize(
    ("options", "size"), [({"model": lambda: llama(4), "data": text(32), "batch": 8}, 0.7), ({}, SMALL)]
)
def test_the_rungs_stay_on_when_a_callback_replaces_the_optimizer(options, size):
    class Replacing(Trainer):
        def _maybe_log_save_evaluate(self, *args, **kwargs):
            if self.state.global_step == 1:
                self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
            return super()._maybe_log_save_evaluate(*args, **kwargs)

    assert distance(*on_both(training(kind=Replacing, **options), size)) == 0
    assert {found["step"] for found in findings("oom-recovered")} <= {1}


def test_a_paged_optimizers_hooks_run_once_a_step():
    def work():
        built, calls = trainer(heavy(), text(16, 16), ours=False, **PLAN), []
        built.create_optimizer()
        built.optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
        built.optimizer.register_step_post_hook(lambda *_: calls.append("after"))
        built.train()
        return calls

    assert on_both(work) == (["before", "after"] * 4,) * 2


class Adversarial(Trainer):
    def training_step(self, model, inputs, *args):
        weight = model.get_input_embeddings().weight.data
        loss, kept = super().training_step(model, dict(inputs), *args), weight.clone()
        weight.add_(0.5)
        super().training_step(model, dict(inputs), *args)
        weight.copy_(kept)
        return loss


def renormalising():
    model = heavy()
    model.model.embed_tokens.max_norm = 0.1
    return model


def halving(part_of):
    """What `part_of` takes of a weight is changed only once another layer has run."""

    def model():
        built, parts = heavy(), []
        mlp = built.model.layers[0].mlp
        mlp.register_forward_pre_hook(torch.no_grad()(lambda *_: parts.append(part_of(mlp.up_proj.weight))))
        mlp.up_proj.register_forward_pre_hook(torch.no_grad()(lambda *_: (parts.pop().mul_(0.5), None)[1]))
        return built

    return {"model": model}


def scaling_two_slices(between):
    def scale(layer, inputs):
        first, second = layer.weight[:8], layer.weight[:, :8]
        first.mul_(0.5)
        between(layer.weight)
        second.mul_(0.9)

    def model():
        built = heavy()
        built.model.layers[0].mlp.up_proj.register_forward_pre_hook(torch.no_grad()(scale))
        return built

    return {"model": model}


@pytest.mark.parametrize(
    "options",
    [
        {"kind": Adversarial},
        {"model": renormalising},
        halving(lambda weight: weight.data),
        halving(lambda weight: weight.detach()),
        halving(lambda weight: weight.view(-1)[:300]),
        scaling_two_slices(lambda weight: None),
        scaling_two_slices(lambda weight: weight.sum()),
        scaling_two_slices(lambda weight: weight.add_(0.01)),
    ],
    ids=["two passes", "its own layer", "data", "detach", "a view of a view", "two slices", "in turn", "and the whole"],
)
@pytest.mark.newest_only
def test_a_streamed_weight_may_be_written_to_within_a_step(options):
    assert distance(*on_both(training(**options))) == 0


class Projection(torch.autograd.Function):
    @staticmethod
    def forward(context, hidden, weight):
        context.save_for_backward(hidden, weight)
        return hidden @ weight.T

    @staticmethod
    def backward(context, gradient):
        hidden, weight = context.saved_tensors
        return gradient @ weight, gradient.flatten(0, 1).T @ hidden.flatten(0, 1)


def test_a_streamed_weight_may_go_into_an_autograd_function():
    """As the head does in trl's chunked losses."""

    class Chunked(Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            hidden = model.model(inputs["input_ids"]).last_hidden_state
            return Projection.apply(hidden, model.lm_head.weight).logsumexp(-1).mean()

    apply = vars(torch.autograd.Function)["apply"]
    assert distance(*on_both(training(kind=Chunked, accumulate=1))) == 0
    assert (finding("offload-fallback")["evidence"]["streamed"], vars(torch.autograd.Function)["apply"]) == (
        True,
        apply,
    )


class OwnHead(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        logits = model.model(inputs["input_ids"]).last_hidden_state @ model.lm_head.weight.T
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), inputs["labels"].flatten())
        return (loss, {"logits": logits}) if return_outputs else loss


def test_a_loss_may_use_a_streamed_weight_in_evaluation():
    def work():
        plan = {"eval_strategy": "steps", "eval_steps": 2, "accumulate": 1, "per_device_eval_batch_size": 1}
        built = run(ours=False, kind=OwnHead, init={"eval_dataset": text(2, 16)}, **plan)
        return logged(built, "eval_loss"), built.evaluate()["eval_loss"]

    right, got = on_both(work)
    assert got == right


@with_peft
def test_a_merged_model_serves_without_its_wrapper():
    def work():
        model = run(model=lambda: lora(heavy()), ours=False).model.merge_and_unload().eval()
        gc.collect()
        prompt = PROMPT.to(model.device)
        with torch.no_grad():
            scores = model(prompt).logits.gather(-1, prompt[..., None]).cpu()
        return scores.tolist(), model.cpu()(PROMPT).logits.is_cpu, any("_call_impl" in vars(m) for m in model.modules())

    right, got = on_both(work)
    assert got == right


def tied_llama():
    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(**heavy().config.to_dict() | {"tie_word_embeddings": True}))


def with_a_new_head(model):
    torch.manual_seed(0)
    model.lm_head = torch.nn.Linear(128, 256, bias=False)
    return model


def in_16_bits():
    return heavy().bfloat16()


@pytest.mark.parametrize(
    ("base", "change", "size"),
    [
        (tied_llama, with_a_new_head, SMALL),
        pytest.param(
            tied_llama, lambda m: lora(m, modules_to_save=["lm_head", "embed_tokens"]), SMALL, marks=with_peft
        ),
        pytest.param(in_16_bits, lora, 2 * MIB, marks=with_peft),
    ],
)
def test_a_model_may_be_changed_after_device_map_has_offloaded_it(tmp_path, base, change, size):
    base().save_pretrained(tmp_path)

    def loaded():
        return change(AutoModelForCausalLM.from_pretrained(tmp_path, device_map="auto", attn_implementation="eager"))

    assert distance(*on_both(training(model=loaded), size)) == 0
    assert "device_map left" in finding("offload-fallback")["message"]


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.resize_token_embeddings(264, mean_resizing=False),
        lambda model: torch.nn.init.zeros_(model.lm_head.weight),
    ],
)
def test_a_change_that_was_lost_on_meta_is_refused(tmp_path, change):
    heavy().save_pretrained(tmp_path)
    on_a_small_device()
    change(model := AutoModelForCausalLM.from_pretrained(tmp_path, device_map="auto"))
    simdev.resize(64 * MIB)
    with pytest.raises(PlacementError, match=r"done to lm_head.weight on meta was lost; load it without device_map\. "):
        run(model=lambda: model, ours=False)


@pytest.mark.parametrize("made_there", [False, True])
def test_a_streamed_model_computes_in_inference_mode(made_there):
    def work():
        with torch.inference_mode(made_there):
            built = trainer(renormalising(), None, ours=False, per_device_eval_batch_size=1)
        with torch.inference_mode():
            loss = built.evaluate(text(2, 16))["eval_loss"]
            answer = built.model.generate(PROMPT.to(built.model.device), max_new_tokens=2, do_sample=False)
        return loss, answer.tolist(), weights(built)["model.embed_tokens.weight"].tolist()

    right, got = on_both(work)
    assert got == right


@pytest.mark.parametrize(("size", "rung"), [(70 * MIB, "offload-optimizer"), (42 * MIB, "offload-weights")])
def test_training_goes_on_from_a_rung_that_was_climbed_in_inference_mode(size, rung):
    def work(capacity):
        def evaluate(step, control):
            if step == 1:
                torch.accelerator.empty_cache()
                simdev.resize(capacity)
                with torch.inference_mode():
                    built.evaluate(text(1, 768))

        built = trainer(llama(2, 512), text(4, 8), AfterStep(evaluate), **PLAN | {"max_steps": 2})
        built.train()
        return weights(built)

    right = work(1024 * MIB)
    simdev.reset()
    assert distance(work(size), right) == 0
    evidence = findings("oom-recovered")[-1]["evidence"]
    assert (evidence["phase"], rung in evidence["remedies"]) == ("evaluate", True)


def prompted(model):
    import peft

    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4))


def with_a_normed_head(model):
    torch.manual_seed(0)
    model.lm_head = torch.nn.Sequential(torch.nn.BatchNorm1d(16), torch.nn.Linear(128, 256))
    return model


def around_its_body(model):
    other = llama(0, 128)
    other.model, other.config = model.model, model.config
    return other


@pytest.mark.parametrize("change", [pytest.param(prompted, marks=with_peft), with_a_normed_head, around_its_body])
def test_what_is_added_to_a_streamed_model_for_a_second_run_streams_too(change):
    def work():
        model = run(model=lambda: change(run(ours=False, max_steps=1).model), ours=False, max_steps=2).model.eval()
        with torch.no_grad():
            return weights(model) | {"logits": model(torch.arange(16, device=model.device)[None]).logits.cpu()}

    assert distance(*on_both(work)) == 0


@pytest.mark.parametrize("size", [SMALL, 7 * MIB])
def test_a_callback_may_take_a_streamed_model_to_the_host_and_back(size):
    def work():
        def visit(step, control):
            with torch.no_grad():
                answers[f"step {step}"] = model.cpu().eval()(PROMPT).logits
            model.to("npu")

        model, answers = heavy(), {}
        return weights(run(AfterStep(visit), model=lambda: model, ours=False, max_steps=3, accumulate=1)) | answers

    assert distance(*on_both(work, size)) == 0
    assert not findings("probe-failed")


@with_peft
def test_an_interrupted_run_leaves_a_streamed_model_as_a_finished_one_does():
    def interrupt(step, control):
        if step == 2:
            raise KeyboardInterrupt

    def work():
        model = lora(heavy())
        with pytest.raises(KeyboardInterrupt):
            run(AfterStep(interrupt), model=lambda: model, ours=False, accumulate=1)
        return len({weight.device for weight in model.parameters()}), weights(model.merge_and_unload())

    (_, right), (places, got) = on_both(work)
    assert (places, distance(got, right)) == (1, 0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_streamed_model_is_an_ordinary_one(duplicate):
    def work():
        model = run(model=lambda: bert(10, 128), data=classified(16), ours=False, accumulate=1, max_steps=2).model
        with torch.no_grad():
            own = model.eval()(PROMPT.to("npu")).logits.tolist()
            other = duplicate(model)
            return own, other(PROMPT.to(other.device)).logits.tolist()

    right, got = on_both(work)
    assert got == right


@pytest.mark.newest_only
def test_a_streamed_model_may_be_compiled_after_training():
    model = run(ours=False, max_steps=1).model.eval()
    with torch.no_grad():
        right = model(PROMPT.to("npu")).logits.cpu()
    del model
    on_a_small_device()
    compiled = torch.compile(run(max_steps=1).model.eval(), backend="eager")
    try:
        with torch.no_grad():
            assert torch.equal(compiled(PROMPT).logits, right)
    finally:
        torch.compiler.reset()


class RollsBack(TrainerCallback):
    """To one snapshot on the host, twice."""

    def on_step_end(self, args, state, control, optimizer, **kwargs):
        if state.global_step == 1:
            self.saved = tree_map_only(torch.Tensor, lambda t: t.to("cpu", copy=True), optimizer.state_dict())
        elif state.global_step < 4:
            steps = {index: own | {"step": own["step"].clone()} for index, own in self.saved["state"].items()}
            optimizer.load_state_dict(self.saved | {"state": steps})


@pytest.mark.parametrize("size", [SMALL, 0.75])
def test_a_callback_may_load_the_state_of_a_paged_optimizer(size):
    assert distance(*on_both(lambda: weights(run(RollsBack(), ours=False, accumulate=1, max_steps=4)), size)) == 0


@pytest.mark.breaks_a_part
def test_the_users_error_passes_although_the_weights_cannot_be_sent_home(monkeypatch):
    def fail(*_):
        monkeypatch.setattr(Streamer, "leave", lambda _: 1 / 0)  # as after a device-side assert
        raise LookupError("theirs")

    on_a_small_device()
    with pytest.raises(LookupError, match="theirs"):
        run(AfterStep(fail), accumulate=1)
    assert finding("probe-failed")["evidence"]["part"] == "Stepping with streamed weights"


class Snapshots(TrainerCallback):
    """On a device, `cpu()` is a copy."""

    def on_step_end(self, args, state, control, model, optimizer, **kwargs):
        if state.global_step == 2:
            moments = {index: own["exp_avg"] for index, own in optimizer.state_dict()["state"].items()}
            self.saved = {name: tensor.cpu() for name, tensor in (model.state_dict() | moments).items()}


def test_a_snapshot_on_the_host_is_not_trained_on():
    def work():
        run(snapshots := Snapshots(), ours=False, accumulate=1, max_steps=4)
        return snapshots.saved

    assert distance(*on_both(work)) == 0
    assert finding("offload-fallback")["evidence"]["exact"]


def test_a_snapshot_on_the_host_outlasts_a_swap_of_the_weights():
    def work():
        model = run(ours=False, max_steps=1).model
        saved = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
        model.load_state_dict({name: tensor / 2 for name, tensor in saved.items()})
        return saved

    assert distance(*on_both(work)) == 0


def test_loading_some_weights_of_a_streamed_model_copies_no_others():
    on_a_small_device()
    model = run(max_steps=1).model
    held = model.state_dict()
    model.load_state_dict({"lm_head.weight": held["lm_head.weight"] / 2}, strict=False)
    assert [n for n, w in model.named_parameters() if w.data_ptr() != held[n].data_ptr()] == ["lm_head.weight"]


def test_a_streamed_weight_that_nobody_holds_is_updated_in_place():
    on_a_small_device()
    model, places = heavy(), []
    note = AfterStep(lambda *_: places.append({n: w.data_ptr() for n, w in model.named_parameters() if w.is_cpu}))
    run(note, model=lambda: model, accumulate=1, max_steps=8)
    assert places[-1] == places[-2] != {}
