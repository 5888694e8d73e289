"""A model whose weights do not fit trains all the same, to the weights it would have had on a larger device."""

import copy

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer

import observatory
from observatory import ObservatoryCallback, PlacementError
from tests.support import simdev
from tests.support.toys import (
    MIB,
    RELEASE,
    AfterStep,
    Normed,
    arguments,
    bert,
    classified,
    distance,
    finding,
    findings,
    llama,
    logged,
    pictures,
    report,
    stop_at,
    text,
    trained,
    trainer,
    weights,
)

pytestmark = pytest.mark.usefixtures("uninstalled")
PLAN = {"batch": 1, "accumulate": 2, "max_steps": 4, "optim": "adamw_torch_fused"}
SMALL = 3 * MIB  # for 5.3 MiB of weights


def heavy():
    return llama(8, 128, dropout=0.1)


def tied():
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "n_positions": 16, "n_embd": 96, "n_layer": 10, "n_head": 4}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, attn_implementation="eager"))


def mostly_embedding():
    """Its one tensor of 2 MiB has no room for an optimizer's step in one piece."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 4099, "n_positions": 16, "n_embd": 128, "n_layer": 2, "n_head": 4}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, attn_implementation="eager"))


class Reaching(torch.nn.Module):
    """It uses weights outside their own modules, and asks them where they are."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = torch.nn.Embedding(256, 128)
        self.layers = torch.nn.ModuleList(torch.nn.MultiheadAttention(128, 4, batch_first=True) for _ in range(20))

    def forward(self, input_ids, labels):
        hidden = self.table(input_ids) + torch.ones(128, device=self.table.weight.device)
        for layer in self.layers:
            hidden = hidden + layer(hidden, hidden, hidden)[0]
        logits = hidden @ self.table.weight.T
        return {"loss": torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())}


def run(*extra, model=heavy, data=None, **options):
    return trained(model(), data or text(16, 16), *extra, **PLAN | options)


def on_a_small_device(size=SMALL):
    observatory.install()
    simdev.reset(size)


def moved(via, direction):
    return sum(way["bytes"] for way in report()["transfers"] if (way["via"], way["direction"]) == (via, direction))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bf16": True},
        {"fp16": True, "optim": "adamw_torch"},
        {"gradient_checkpointing": True, "bf16": True},
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
        {"model": tied, "optim": "adafactor"},
        {"model": tied, "bf16": True, "max_grad_norm": 0},
        {"model": lambda: heavy().bfloat16(), "size": SMALL / 2},
        {"model": mostly_embedding, "size": 6 * MIB},
        {"model": mostly_embedding, "size": 6 * MIB, "optim": "rmsprop"},
        {"model": Reaching, "optim": "sgd", "learning_rate": 1e-4},
        {"model": lambda: bert(10, 128, 0.1), "data": classified(16), "accumulate": 1},
        {"model": lambda: Normed(30, 64), "data": pictures(16, 2), "batch": 2},
    ],
    ids=[
        "decoder", "bf16", "fp16", "checkpointing", "reentrant", "tied", "tied bf16", "16-bit weights",
        "embedding", "embedding rmsprop", "reaching", "encoder", "batchnorm",
    ],
)  # fmt: skip
@pytest.mark.thinned
def test_a_model_larger_than_the_device_ends_bit_identical(options):
    size = options.pop("size", SMALL)
    right = weights(run(ours=False, **options))
    on_a_small_device(size)
    assert distance(run(ours={"exact": True}, **options), right) == 0
    assert finding("offload-fallback")["evidence"]["exact"]
    assert (report()["placement"]["fits"], simdev.allocations() > 1000) == (False, True)
    assert len(findings("oom-recovered")) <= 1, "the share of resident weights does not settle"


@pytest.mark.newest_only
def test_a_trial_of_a_search_is_streamed_and_clipped_with_its_new_accelerator():
    def build(ours):
        init = {"model_init": heavy, "eval_dataset": text(2, 16)}
        return trainer(None, text(16, 16), ours=ours, init=init, logging_steps=1, **PLAN)

    (built := build(ours=False)).train()
    right, built = logged(built, "grad_norm"), None
    on_a_small_device()
    (built := build(ours={"exact": True})).hyperparameter_search(lambda trial: {}, n_trials=1, backend="optuna")
    assert (logged(built, "grad_norm"), len(right), report()["seconds"]["backward"] > 0) == (right, 4, True)


def test_the_more_room_the_more_stays_resident():
    def on_the_device(model):
        return sum(weight.nbytes for weight in model.parameters() if not weight.is_cpu)

    uploads, resident = [], []
    for size in (3 * MIB, 9 * MIB):
        on_a_small_device(size)
        model = heavy()
        run(AfterStep(lambda *_, model=model: resident.append(on_the_device(model))), model=lambda model=model: model)
        uploads.append(moved("weights", "onload"))
    assert 0.5 * size < 2 * resident[-1] < size
    assert uploads[1] < 0.75 * uploads[0]


def test_it_is_a_rung_when_a_neighbour_takes_the_room_and_is_lifted_when_that_has_gone():
    right = weights(run(ours=False, max_steps=16, accumulate=1))
    simdev.reset(32 * MIB)

    def neighbour(step, control):
        torch.accelerator.empty_cache()
        simdev.resize(9 * MIB if 2 <= step < 4 else 96 * MIB)

    built = run(AfterStep(neighbour), max_steps=16, accumulate=1)
    assert distance(built, right) == 0
    assert "offload-weights" in findings("oom-recovered")[-1]["evidence"]["remedies"]
    assert (finding("offload-fallback")["step"], finding("remedy-lifted")["evidence"]["remedy"]) == (
        3,
        "offload-weights",
    )
    assert not any(weight.is_cpu for weight in built.model.parameters())
    assert not any("_call_impl" in vars(module) for module in built.model.modules())


def test_evaluation_saving_and_resuming(tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 2, "init": {"eval_dataset": text(4, 16)}, "model": tied}
    options |= {"per_device_eval_batch_size": 2}
    whole = run(ours=False, **options)
    right, loss = weights(whole), whole.evaluate()["eval_loss"]
    del whole
    on_a_small_device()
    run(stop_at(2), out=tmp_path, **options)
    on_a_small_device()
    resumed = run(out=tmp_path, resume=True, **options)
    assert (distance(resumed, right), resumed.evaluate()["eval_loss"]) == (0, loss)
    resumed.save_model(tmp_path / "saved")
    assert distance(AutoModelForCausalLM.from_pretrained(tmp_path / "saved"), right) == 0


def test_the_model_still_serves_after_training_and_a_move_ends_the_streaming():
    prompt = torch.tensor([[5, 6, 7]])
    right = run(ours=False).model.eval().generate(prompt.to("npu"), max_new_tokens=4, do_sample=False).cpu()
    on_a_small_device()
    model = run().model.eval()
    assert torch.equal(model.generate(prompt.to(model.device), max_new_tokens=4, do_sample=False).cpu(), right)
    assert {type(weight) for weight in model.parameters()} == {torch.nn.Parameter}
    model.cpu()
    assert model(prompt).logits.is_cpu
    assert copy.deepcopy(model)(prompt).logits.is_cpu


def test_an_encoder_decoder_generates_in_evaluation():
    def predictions():
        torch.manual_seed(0)
        sizes = {"vocab_size": 256, "d_model": 128, "d_kv": 32, "d_ff": 256, "num_layers": 4, "num_heads": 4}
        model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
        data = [{"input_ids": row["input_ids"], "labels": row["input_ids"][:4]} for row in text(4, 8)]
        args = arguments(Seq2SeqTrainingArguments, predict_with_generate=True, generation_max_length=5, max_steps=2)
        built = Seq2SeqTrainer(model, args, train_dataset=data, callbacks=[ObservatoryCallback()])
        built.train()
        return built.predict(data).predictions.tolist()

    right = predictions()
    on_a_small_device()
    assert predictions() == right


def test_model_init():
    def build():
        built = Trainer(model_init=heavy, args=arguments(**PLAN), train_dataset=text(16, 16))
        built.train()
        return weights(built)

    right = build()
    on_a_small_device()
    assert distance(build(), right) == 0


def test_an_optimizer_that_cannot_be_paged_steps_on_the_host_and_is_called_inexact():
    class Own(torch.optim.SGD):
        pass

    options = {"init": {"optimizer_cls_and_kwargs": (Own, {"lr": 0.01})}}
    right = weights(run(ours=False, **options))
    on_a_small_device()
    assert distance(run(**options), right) < 1e-6
    assert "Own steps on the host" in finding("offload-fallback")["action"]
    with pytest.raises(PlacementError, match="exact=True forbids"):
        run(ours={"exact": True}, **options)


@pytest.fixture
def saved(tmp_path):
    def load(model=None, **placement):
        if model:
            model.save_pretrained(tmp_path / "model")
        return AutoModelForCausalLM.from_pretrained(tmp_path / "model", attn_implementation="eager", **placement)

    return load


@pytest.mark.parametrize("model", [heavy, tied])
@pytest.mark.parametrize("place", ["host", "disk"])
def test_what_device_map_offloads_trains(saved, model, place, tmp_path):
    right = weights(run(model=lambda: saved(model()), ours=False))
    on_a_small_device(4 * MIB)
    limits = {"max_memory": {0: 2 * MIB, "cpu": MIB}, "offload_folder": tmp_path / "disk"} if place == "disk" else {}
    loaded = saved(device_map="auto", **limits)
    assert report()["placement"]["places"][place] > MIB
    with torch.no_grad():
        loaded(torch.tensor([[5, 6]], device="npu"))  # its hooks replace the parameters
    run(model=lambda: loaded, ours=False).save_model(tmp_path / "out")
    assert distance(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), right) == 0
    assert "device_map left" in finding("offload-fallback")["message"]


@pytest.mark.parametrize("cast", [None, torch.float32, torch.float16])
def test_what_a_model_keeps_in_float32_is_not_rounded_on_its_way_from_the_disk(tmp_path, cast):
    def started(**placement):
        model = kind.from_pretrained(tmp_path / "model", torch_dtype=torch.float16, **placement)
        return run(
            model=lambda: model.type(cast) if cast else model, ours=False, max_steps=1, optim="sgd", learning_rate=0.0
        )

    kind, sizes = transformers.T5ForConditionalGeneration, {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_heads": 2}
    model = kind(transformers.T5Config(vocab_size=256, num_layers=1, decoder_start_token_id=0, **sizes))
    model.save_pretrained(tmp_path / "model")
    right = weights(started())
    observatory.install()
    places = dict.fromkeys(("shared", "decoder", "lm_head", "encoder.embed_tokens", "encoder.final_layer_norm"), 0)
    places["encoder.block"] = "disk"
    ours = weights(started(device_map=places, offload_folder=tmp_path / "disk"))
    assert (distance(ours, right), [w.dtype for w in ours.values()]) == (0, [w.dtype for w in right.values()])
    assert finding("offload-fallback")["evidence"]["exact"]


@pytest.mark.skipif(RELEASE < (5, 0), reason="the newest peft needs the newest transformers")
@pytest.mark.parametrize("installed", [True, False])
def test_lora_on_an_offloaded_model(saved, installed):
    import peft

    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))

    right = weights(run(model=lambda: adapted(saved(heavy())), ours=False, bf16=True))
    on_a_small_device(4 * MIB) if installed else simdev.reset(4 * MIB)
    built = run(model=lambda: adapted(saved(device_map="auto")), bf16=True)
    assert all(weight.any() for name, weight in built.model.named_parameters() if "lora_B" in name)
    assert (distance(built, right) == 0, finding("offload-fallback")["evidence"]["exact"]) == (installed, installed)


def test_a_host_that_is_too_small_as_well_is_an_error_before_the_first_step(saved):
    saved(heavy())
    on_a_small_device(4 * MIB)
    with pytest.raises(PlacementError, match=r"device_map left .* the host has .* too little"):
        run(model=lambda: saved(device_map="auto"), ours={"host_memory_limit": "1MiB"})
    evidence = finding("placement-impossible")["evidence"]
    assert (evidence["argument"], evidence["missing_bytes"] > 10 * MIB, report()["steps"]) == ("device_map", True, 0)


def test_watching_explains_what_does_not_fit_and_changes_nothing():
    on_a_small_device(12 * MIB)
    simdev.resize(4 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        run(ours={"mode": "watch"})
    found = finding("placement-impossible")
    assert 'mode="watch"' in found["message"]
    assert found["evidence"]["missing_bytes"] == pytest.approx(17.2 * MIB, rel=0.05)


@pytest.mark.skipif(RELEASE < (5, 0), reason="Trainer() refuses such a model before any callback is heard")
@pytest.mark.parametrize("how", ["late", "watching"])
def test_with_the_callback_alone_a_run_never_finishes_half_trained_unnamed(saved, how):
    saved(heavy())
    offloaded = saved(device_map="auto", max_memory={0: 3 * MIB, "cpu": 64 * MIB})
    built = trainer(offloaded, text(16, 16), ours=how == "watching" and {"mode": "watch"}, **PLAN | {"optim": "sgd"})
    if how == "late":
        built.add_callback(ObservatoryCallback())
        with pytest.raises(PlacementError, match="came too late"):
            built.train()
    else:
        built.train()
    assert finding("placement-impossible")["severity"] == "error"
