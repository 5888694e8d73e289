"""What a run did is measured truly."""

import collections
import gc
import time

import pytest
import torch
from transformers import DataCollatorWithFlattening, Trainer, TrainerCallback

from observatory.core.events import PHASES
from tests.support.toys import (
    Toy,
    bert,
    classified,
    distance,
    llama,
    logged,
    recorded,
    report,
    row,
    rows,
    text,
    trained,
    trainer,
    warnings,
)


@pytest.mark.parametrize(
    ("model", "data", "options"),
    [
        (lambda: llama(dropout=0.1), text(24, 16), {"accumulate": 2}),
        (lambda: llama(dropout=0.1), text(24, 16), {"accumulate": 3, "bf16": True, "max_grad_norm": 0}),
        (lambda: bert(dropout=0.1), classified(24), {"eval_strategy": "epoch", "save_strategy": "epoch"}),
    ],
)
def test_a_healthy_run_is_untouched(model, data, options):
    def run(ours):
        init = {"eval_dataset": data[:4]}
        return trained(model(), data, ours=ours, num_train_epochs=2, logging_steps=1, init=init, **options)

    stock, ours = run(False), run(True)
    assert distance(ours, stock) == 0
    for key in ("loss", "epoch", "learning_rate", "grad_norm", "eval_loss", "total_flos"):
        assert logged(ours, key) == logged(stock, key)
    summary = report()
    assert (summary["status"], summary["steps"], summary["samples"]) == ("finished", stock.state.global_step, 48)
    assert (summary["epochs"], warnings()) == (2, [])


def test_each_step_has_the_numbers_that_trainer_logs():
    built = trained(llama(), text(8, 16), accumulate=2, logging_steps=1, lr_scheduler_type="constant")
    steps = recorded("step")
    assert [step["step"] for step in steps] == [1, 2]
    assert [step["loss"] for step in steps] == pytest.approx(logged(built, "loss"), abs=1e-4)
    assert [step["norm"] for step in steps] == pytest.approx(logged(built, "grad_norm"))
    assert [(step["lr"], step["rows"], step["tok"]) for step in steps] == [(0.01, 4, 64)] * 2


def test_a_callback_that_clips_a_part_leaves_the_gradient_norm_as_trainer_logs_it():
    class ClipsTheHead(TrainerCallback):
        def on_pre_optimizer_step(self, *args, model, **kwargs):
            built.accelerator.clip_grad_norm_(model.head.parameters(), 0.01)

    built = trainer(Toy(), rows(8), ClipsTheHead(), logging_steps=1)
    built.train()
    assert [step["norm"] for step in recorded("step")] == pytest.approx(logged(built, "grad_norm"))


def test_the_gradient_norm_is_known_with_clipping_off():
    trained(Toy(), rows(2), max_grad_norm=0)
    model = Toy()
    model(**torch.utils.data.default_collate(rows(2)))["loss"].backward()
    assert report()["grad_norm"] == pytest.approx(
        float(torch.cat([p.grad.flatten() for p in model.parameters()]).norm())
    )


def test_padding_is_not_counted_as_tokens():
    trained(llama(), [r | {"attention_mask": torch.tensor([1] * 5 + [0] * 11)} for r in text(8, 16)])
    assert report()["tokens"] == 40


def test_without_a_mask_padding_is_known_by_its_id():
    trained(bert(), [{"input_ids": torch.tensor([7, 8, 9, 0, 0]), "labels": 1}] * 4)
    assert report()["tokens"] == 12


def test_a_padding_free_batch_counts_its_samples():
    data = [{"input_ids": list(range(5, 8 + i))} for i in range(8)]
    trained(llama(), data, batch=4, init={"data_collator": DataCollatorWithFlattening()})
    assert (report()["samples"], report()["tokens"]) == (8, sum(range(3, 11)))


def ones(*shape):
    return torch.ones(shape, dtype=torch.long)


def counted(batch):
    class Ignoring(Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            return model(**row(1))["loss"]

    trained(Toy(), rows(4), batch=4, kind=Ignoring, init={"data_collator": lambda examples: batch})
    return report()


BOXES = [{"class_labels": ones(7), "boxes": ones(7, 4)}] * 4


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    ("batch", "samples"),
    [
        (lambda: {"pixel_values": ones(4, 3, 8, 8), "labels": BOXES}, 4),
        (lambda: {"query": {"input_ids": ones(4, 3)}, "passages": {"input_ids": ones(8, 3)}}, 4),
        (lambda: [{"input_ids": ones(4, 3)}, {"input_ids": ones(8, 3)}], 4),
        (lambda: [ones(4, 3), ones(4)], 4),
        (lambda: {"task": torch.tensor(1), "views": [ones(4, 3)] * 2, "y": ones(4)}, 4),
        (lambda: {"input_ids": ones(30), "cu_seqlens": torch.tensor([0, 5, 10, 20, 30])}, 4),
        (lambda: {"input_ids": ones(2, 15), "cu_seq_lens_q": torch.tensor([0, 5, 15, 20, 30])}, 4),
        (lambda: {"audio": ones(4, 80), "labels": ones(23), "label_lengths": ones(4)}, 4),
        (lambda: {"audio": ones(80, 4), "audio_lens": ones(4), "labels": ones(23)}, 4),
        (lambda: {"atoms": ones(50), "bond_lengths": torch.rand(90), "labels": ones(4)}, 4),
        (lambda: {"images": [ones(3, 8, 8)] * 4, "targets": BOXES}, None),
        (lambda: [{"image": ones(3, 8, 8)}] * 4, None),
        (lambda: {"input_ids": [ones(5), ones(6), ones(7), ones(8)]}, None),
        (lambda: {"nodes": ones(50, 3), "edges": ones(2, 90), "y": ones(4)}, None),
        (lambda: {"x": torch.nested.nested_tensor([ones(2), ones(3), ones(4), ones(5)])}, 4),
    ],
)
def test_the_samples_of_any_batch_are_true_or_absent(batch, samples):
    assert counted(batch())["samples"] == samples


def test_tokens_are_absent_where_only_a_square_mask_tells_the_padding():
    assert counted({"input_ids": ones(4, 3), "attention_mask": ones(4, 1, 3, 3).tril(-1)})["tokens"] is None


def test_what_was_not_measured_is_absent():
    trained(Toy(), rows(4))
    assert [report()[key] for key in ("tokens", "mfu", "device_memory", "gpu")] == [None] * 4


def test_other_losses_keep_their_names():
    class TwoLosses(Toy):
        def forward(self, x, labels=None):
            output = super().forward(x, labels)
            return output | {"aux_loss": x.mean(), "kl": output["loss"] * 0 + 2, "loss_dict": {"loss_box": x.sum()}}

    trained(TwoLosses(), rows(4), accumulate=2)
    assert report()["losses"] == {"aux_loss": 1.5, "kl": 2, "loss_box": 3}


def test_other_losses_are_the_mean_of_the_passes_that_train():
    class Weighted(Toy):
        def forward(self, x, labels=None, aux=1.0):
            return super().forward(x, labels) | {"aux_loss": aux}

    class WithReference(Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            loss = model(**inputs)["loss"] + model(**inputs, aux=3.0)["loss"]
            with torch.no_grad():
                model(**inputs, aux=100.0)
            return loss

    trained(Weighted(), rows(4), kind=WithReference)
    assert report()["losses"] == {"aux_loss": 2}


def test_the_learning_rate_of_a_step_that_updates_twice_is_not_doubled():
    class Twice(Trainer):
        def training_step(self, *args):
            super().training_step(*args)
            self.optimizer.step()
            return super().training_step(*args)

    trained(Toy(), rows(4), kind=Twice, lr_scheduler_type="constant")
    assert report()["learning_rate"] == 0.01


def test_a_metric_that_one_evaluation_gives_twice_is_the_last_and_no_mean():
    class TwoSets(Trainer):
        def evaluate(self):
            super().evaluate(rows(2))
            return super().evaluate(rows(6))

    loss = trainer(Toy(), None, kind=TwoSets).evaluate()["eval_loss"]
    assert report()["evaluation"]["eval_loss"] == pytest.approx(loss)


def test_mfu_follows_from_the_tokens_the_weights_and_the_stated_peak():
    model = llama()
    trained(model, text(8, 16), ours={"peak_flops": "1 TFLOPS"})
    flops = 6 * (model.num_parameters() - model.get_input_embeddings().weight.numel())
    assert report()["mfu"] == pytest.approx(report()["tokens_per_second"] * flops / 1e12, rel=1e-3)


def test_time_goes_to_the_right_phase():
    spent = collections.Counter()

    def spend(phase, work, *args):
        start = time.perf_counter()
        work(*args)
        spent[phase] += time.perf_counter() - start

    class SlowRows(torch.utils.data.Dataset):
        def __len__(self):
            return 16

        def __getitem__(self, i):
            spend("data", time.sleep, 0.02)
            return row(i)

    class Slow(TrainerCallback):
        def on_log(self, *args, **kwargs):
            spend("log", time.sleep, 0.03)

        def on_save(self, *args, **kwargs):
            spend("save", time.sleep, 0.2)

        def on_step_end(self, *args, **kwargs):
            spend("other", time.sleep, 0.05)

    def spoil(model, x, loss):
        spend("forward", time.sleep, 0.04)
        loss.register_hook(lambda _: spend("backward", time.sleep, 0.06))
        return loss

    built = trainer(Toy(spoil), SlowRows(), Slow(), logging_steps=1, save_steps=8)
    built.create_optimizer().register_step_pre_hook(lambda *_: spend("optimizer", time.sleep, 0.03))
    built.train()
    summary = report()
    # The phases add up to the wall time, so one that took another's time would leave that one short.
    for phase, seconds in spent.items():
        assert summary["seconds"][phase] >= 0.97 * seconds - summary["seconds"]["gc"], phase
    assert sum(summary["seconds"].values()) == pytest.approx(summary["wall_seconds"], rel=0.01)


def test_an_upload_in_on_save_is_no_part_of_the_next_step():
    class Upload(TrainerCallback):
        def on_save(self, *args, **kwargs):
            time.sleep(0.05)

    trained(Toy(), rows(12), Upload(), save_steps=2)
    assert not any(step["us"][PHASES.index("save")] for step in recorded("step"))
    assert (report()["checkpoints"], report()["seconds"]["save"] >= 0.14) == (3, True)


def test_an_evaluation_in_on_save_and_a_checkpoint_without_on_save_keep_their_own_intervals():
    class Own(TrainerCallback):
        def on_save(self, *args, **kwargs):
            built.evaluate(rows(2))

        def on_epoch_end(self, *args, **kwargs):
            built._save_checkpoint(built.model, None)

    built = trainer(Toy(), rows(6), Own(), save_steps=2, num_train_epochs=2)
    built.train()
    assert [[line[kind] for line in recorded(kind)] for kind in ("save", "evaluate")] == [[2, 3, 4, 6, 6], [2, 4, 6]]
    assert all(step["us"][PHASES.index("forward")] for step in recorded("step"))


def test_a_gc_cycle_has_its_generation_objects_and_phase():
    def spoil(model, x, loss):
        gc.disable()
        for _ in range(5000):
            cycle = []
            cycle.append(cycle)
        del cycle
        gc.collect()
        gc.enable()
        return loss

    trained(Toy(spoil), rows(6))
    [cycles] = [entry for entry in report()["gc"] if (entry["generation"], entry["phase"]) == (2, "forward")]
    assert cycles["cycles"] == 3
    assert cycles["collected"] >= 15000
    assert report()["seconds"]["gc"] >= 0.99 * cycles["seconds"] > 0


def test_evaluations_and_checkpoints_are_counted_apart_from_the_steps():
    init = {"eval_dataset": {"a": rows(4), "b": rows(6)}}
    built = trained(Toy(), rows(8), eval_strategy="steps", eval_steps=2, save_steps=2, init=init)
    summary = report()
    assert [summary[key] for key in ("steps", "samples", "evaluations", "checkpoints")] == [4, 8, 2, 2]
    assert summary["evaluation"]["eval_b_loss"] == pytest.approx(logged(built, "eval_b_loss")[-1])
    assert [(line["evaluate"], line["rows"]) for line in recorded("evaluate")] == [(2, 10), (4, 10)]


@pytest.mark.parametrize("kind", ["evaluate", "predict"])
def test_a_stand_alone_call_is_a_run(kind):
    getattr(trainer(Toy(), None), kind)(rows(20))
    assert [report()[key] for key in ("kind", "status", "steps", "samples")] == [kind, "finished", 0, 20]


def test_the_summary_puts_the_verdict_first(capsys):
    trained(Toy(), rows(4))
    lines = capsys.readouterr().err.splitlines()
    assert lines[0] == "Observatory: Finished, healthy."
    assert "2 steps, 1.00 epochs, 4 samples" in lines[2]
    trained(Toy(), rows(4), ours={"summary": "no"})
    assert capsys.readouterr().err == ""


def test_the_record_needs_no_set_up(monkeypatch, tmp_path):
    monkeypatch.delenv("OBSERVATORY_DIR")
    trained(Toy(), rows(4), out=tmp_path / "my run")
    assert len(list((tmp_path / "my run" / "_observatory").glob("*/rank-0.jsonl"))) == 1
