"""Steps that do more than a forward and a backward pass."""

import copy
import io
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file
from transformers import BatchEncoding, Trainer, TrainerCallback, default_data_collator

from tests.support.toys import MIB, AfterStep, Toy, distance, finding, llama, rows, text, trained, trainer

NAN = float("nan")


def failing_in_call(*numbers):
    calls = []

    def spoil(model, x, loss):
        calls.append(1)
        return torch.empty(1 << 60, dtype=torch.uint8) if len(calls) in numbers else loss

    return spoil


class Adversarial(Trainer):
    def training_step(self, model, *args):
        loss, weight = super().training_step(model, *args), model.hidden.weight
        kept = weight.data.clone()
        weight.data.add_(weight.grad.sign())
        super().training_step(model, *args)
        weight.data.copy_(kept)
        return loss


def test_an_adversarial_step_is_replayed_only_before_it_has_perturbed_the_weights(tmp_path):
    right = trained(Toy(), rows(8), kind=Adversarial, ours=False)
    assert distance(trained(Toy(failing_in_call(3)), rows(8), kind=Adversarial), right) == 0
    assert "was changed again" in finding("oom-recovered")["action"]
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"):
        trained(Toy(failing_in_call(4)), rows(8), kind=Adversarial, out=tmp_path / "run")
    assert "had made a backward pass" in finding("oom-fatal")["action"]
    assert not list(tmp_path.glob("run/checkpoint-*"))


class Halving(Toy):
    rows_before = 0

    def forward(self, x, labels=None):
        return super().forward(x.div_(2) if len(self.seen) >= self.rows_before else x, labels)


@pytest.mark.parametrize("step", [1, 100])
def test_the_replay_of_a_step_that_writes_to_its_batch_is_called_inexact(step):
    model = Halving(failing_in_call(step))
    model.rows_before = 2 * (step - 1)
    trained(model, rows(204))
    assert finding("oom-recovered")["evidence"]["exact"] is False


def test_a_write_to_a_nested_batch_is_seen():
    class Views(Halving):
        def forward(self, views, labels=None):
            return super().forward(views[0], labels)

    def collate(examples):
        batch = default_data_collator(examples)
        return {"views": [batch["x"]], "labels": batch["labels"]}

    trained(Views(failing_in_call(2)), rows(8), init={"data_collator": collate}, remove_unused_columns=False)
    assert finding("oom-recovered")["evidence"]["exact"] is False


@pytest.mark.parametrize(("pack", "failing"), [(dict, None), (BatchEncoding, None), (dict, 2)])
def test_the_loop_sees_the_entries_that_a_step_replaces_in_its_batch(pack, failing):
    class Shortening(Trainer):
        def get_train_dataloader(self):
            batches = [pack(default_data_collator(text(2, 16))) for _ in range(2)]
            return torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)

        def training_step(self, model, inputs, *args):
            inputs.update({name: value[:, :-2] for name, value in inputs.items()})
            return super().training_step(model, inputs, *args)

    def run(ours, spoil):
        model = llama(1, 16)
        model.lm_head.register_forward_hook(spoil)
        options = {"accumulate": 2, "num_train_epochs": 2, "include_num_input_tokens_seen": True}
        return trained(model, text(4), kind=Shortening, ours=ours, **options)

    stock, ours = run(False, failing_in_call(None)), run(True, failing_in_call(failing))
    assert ours.state.num_input_tokens_seen == stock.state.num_input_tokens_seen
    assert ours.state.total_flos == stock.state.total_flos
    assert distance(ours, stock) == 0


def test_an_entry_of_a_batch_is_asked_for_no_attribute():
    class Fields:
        def to(self, *args, **kwargs):
            return self

        def __getattr__(self, name):
            return {"source": "web"}[name]

    class Described(Toy):
        def forward(self, x, labels=None, fields=None):
            return super().forward(x, labels)

    init = {"data_collator": lambda examples: default_data_collator(examples) | {"fields": Fields()}}
    stock, ours = (trained(Described(), rows(4), init=init, ours=ours) for ours in (False, True))
    assert ours.evaluate(rows(4))["eval_loss"] == stock.evaluate(rows(4))["eval_loss"]


def test_an_unsaved_buffer_that_is_written_through_data_is_put_back():
    class Centring(Toy):
        def __init__(self, spoil=None):
            super().__init__(spoil)
            self.register_buffer("mean", torch.zeros(1), persistent=False)

        def forward(self, x, labels=None):
            self.mean.data.lerp_(x.mean(), 0.1)
            return super().forward(x - self.mean, labels)

    assert distance(trained(Centring(failing_in_call(4)), rows(16)), trained(Centring(), rows(16), ours=False)) == 0


class BetweenBatches(TrainerCallback):
    def __init__(self, clips_from):
        self.clips_from = clips_from

    def on_substep_end(self, args, state, control, model, **kwargs):
        if state.global_step >= self.clips_from:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)


@pytest.mark.parametrize(("kind", "callbacks"), [(Halving, []), (Toy, [BetweenBatches(0)])])
def test_exact_forbids_such_a_replay_and_leaves_a_checkpoint_that_ends_right(tmp_path, kind, callbacks):
    def run(spoil=None, **options):
        return trained(kind(spoil), rows(16), *callbacks, accumulate=2, **options)

    right = run(ours=False)
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"):
        run(failing_in_call(6), out=tmp_path / "run", ours={"exact": True})
    assert "exact=True forbids it" in finding("oom-fatal")["action"]
    assert distance(run(out=tmp_path / "run", resume=True), right) == 0


def never_fitting_in_step_three(model, x, loss):
    return torch.empty(1 << 60, dtype=torch.uint8) if len(model.seen) == 4 else loss


def test_an_update_between_two_steps_does_not_cost_the_last_checkpoint(tmp_path):
    once_more = AfterStep(lambda *_: built.optimizer.step())
    built = trainer(Toy(never_fitting_in_step_three), rows(8), once_more, out=tmp_path / "run")
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"):
        built.train()
    assert "Step 2 was saved whole" in finding("oom-fatal")["action"]


class Remembering(Toy):
    def __init__(self, spoil, bank_bytes):
        super().__init__(spoil)
        self.register_buffer("bank", torch.zeros(bank_bytes, dtype=torch.uint8))

    def forward(self, x, labels=None):
        self.bank[0] += 1
        return super().forward(x, labels)


@pytest.mark.parametrize(("bank_bytes", "is_copied"), [(8, True), (65 * MIB, False)])
def test_a_last_checkpoint_is_called_whole_only_if_its_buffers_are(tmp_path, bank_bytes, is_copied):
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"):
        trained(Remembering(never_fitting_in_step_three, bank_bytes), rows(8), out=tmp_path / "run")
    saved = load_file(tmp_path / "run/checkpoint-2/model.safetensors")["bank"][0].item()
    assert ("saved whole" in finding("oom-fatal")["action"], saved == 2) == (is_copied, is_copied)


@pytest.mark.parametrize(("bank_bytes", "is_copied"), [(8, True), (65 * MIB, False)])
def test_a_skip_says_whether_the_buffers_are_back(bank_bytes, is_copied):
    built = trained(
        Remembering(lambda model, x, loss: loss * (NAN if len(model.seen) == 4 else 1), bank_bytes), rows(8)
    )
    said = "as before it" in finding("nonfinite-gradients")["action"]
    assert (said, built.model.bank[0].item() == 3) == (is_copied, is_copied)


@pytest.mark.parametrize(
    ("clips_from", "failing", "exact"), [(0, 4, False), (0, 3, True), (1000, 4, True), (99, 200, False)]
)
def test_a_replay_that_loses_a_callbacks_edit_of_the_gradients_is_called_inexact(clips_from, failing, exact):
    right = trained(Toy(), rows(404), BetweenBatches(clips_from), accumulate=2, ours=False)
    got = trained(Toy(failing_in_call(failing)), rows(404), BetweenBatches(clips_from), accumulate=2)
    assert (finding("oom-recovered")["evidence"]["exact"], distance(got, right) == 0) == (exact, exact)


def test_an_edit_of_the_gradients_in_an_earlier_step_does_not_bar_an_exact_replay():
    class Once(BetweenBatches):
        def on_substep_end(self, args, state, control, **kwargs):
            if state.global_step == 0:
                super().on_substep_end(args, state, control, **kwargs)

    right = trained(Toy(), rows(16), Once(0), accumulate=2, ours=False)
    assert distance(trained(Toy(failing_in_call(6)), rows(16), Once(0), accumulate=2, ours={"exact": True}), right) == 0


def test_a_write_to_the_batch_is_seen_beside_a_tensor_that_was_made_in_inference_mode():
    def collate(examples):
        batch = default_data_collator(examples)
        return batch | {"labels": torch.inference_mode()(torch.clone)(batch["labels"])}

    trained(Halving(failing_in_call(2)), rows(8), init={"data_collator": collate})
    assert finding("oom-recovered")["evidence"]["exact"] is False


@pytest.mark.parametrize("length", [8, 65 * MIB, None])
def test_a_table_that_was_replaced_steps_earlier_does_not_bar_an_exact_replay(length):
    def run(spoil, ours):
        model = Toy(spoil)
        model.register_buffer("table", torch.ones(4), persistent=False)
        table = length and torch.ones(length, dtype=torch.uint8)
        return trained(
            model, rows(16), AfterStep(lambda step, _: step == 3 and setattr(model, "table", table)), ours=ours
        )

    assert distance(run(failing_in_call(6), {"exact": True}), run(None, False)) == 0


def test_what_a_subclass_keeps_of_each_batch_is_not_held_for_the_whole_window():
    alive, most = weakref.WeakSet(), []

    class Keeping(Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            vars(self).setdefault("features", {})["last"] = features = torch.ones(1)
            alive.add(features)
            most.append(len(alive))
            return super().compute_loss(model, inputs, **kwargs)

    trained(Toy(), rows(64), kind=Keeping, accumulate=16)
    assert max(most) <= 3


def test_a_table_that_a_subclass_holds_is_not_copied_for_each_batch():
    document, references = object(), []

    class Retrieving(Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            references.append(sys.getrefcount(document))
            return super().compute_loss(model, inputs, **kwargs)

    built = trainer(Toy(), rows(4), kind=Retrieving)
    built.negatives = {query: [document] for query in range(1000)}
    built.train()
    built.evaluate(rows(4))
    assert max(references) < 1100


def test_another_thread_may_write_to_what_a_subclass_holds():
    class Busy(Trainer):
        pass

    def between_lines(frame, event, argument):
        """Where another thread could get its turn."""
        if frame.f_code.co_filename.endswith(("transformers/snapshot.py", "containers.py")):
            built.pending[len(built.pending)] = None
            return between_lines
        return None

    built = trainer(Toy(), rows(4), kind=Busy)
    built.pending, before = {0: None}, sys.gettrace()
    sys.settrace(between_lines)
    try:
        loss = built.evaluate(rows(4))["eval_loss"]
    finally:
        sys.settrace(before)
    assert len(built.pending) > 1
    assert loss == trainer(Toy(), None, ours=False).evaluate(rows(4))["eval_loss"]


def test_batches_that_threads_evaluate_at_once_keep_their_own_counts_of_labels():
    class Pooled(Trainer):
        def evaluate(self, batches):
            self.together = threading.Barrier(len(batches), timeout=20)
            with ThreadPoolExecutor(len(batches)) as pool:
                return list(pool.map(lambda batch: self.prediction_step(self.model, batch), batches))

        def prediction_step(self, model, inputs):
            self.together.wait()
            return super().prediction_step(model, inputs, prediction_loss_only=True)[0].item()

        def _get_num_items_in_batch(self, *args):
            self.together.wait()
            return super()._get_num_items_in_batch(*args)

    batches = [default_data_collator([example]) for example in text(3, 16)]
    stock, ours = (trainer(llama(1, 16), None, kind=Pooled, ours=ours).evaluate(batches) for ours in (False, True))
    assert ours == stock


def through_a_pickle(model):
    torch.save(model, file := io.BytesIO())
    assert b"observatory.probes" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_a_pickle])
def test_a_teacher_can_be_made_of_the_model_in_mid_step(duplicate):
    class Distilling(Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            self.teacher = getattr(self, "teacher", None) or duplicate(model).requires_grad_(False)
            output = model(**inputs)
            return output["loss"] + (output["logits"] - self.teacher(**inputs)["logits"]).pow(2).mean()

    assert distance(*(trained(Toy(), rows(8), kind=Distilling, ours=ours) for ours in (False, True))) == 0
