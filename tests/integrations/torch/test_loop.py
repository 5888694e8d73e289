"""A plain PyTorch loop is measured and guarded under install(), and otherwise left as it is."""

import copy
import gc
import io
import itertools
import os
import pickle
import threading
import time
import weakref

import pytest
import torch
from torch.nn.utils import clip_grad_norm_
from torch.utils.data import DataLoader

from observatory import NonFiniteError
from observatory.guards.weights import WeightGuard
from observatory.integrations.torch.progress import Progress
from observatory.runtime.run import open_runs
from tests.support.scripts import installed, is_finite, spoiled_row, torch_loop
from tests.support.toys import (
    SlowRows,
    Stream,
    Toy,
    distance,
    finding,
    findings,
    llama,
    recorded,
    report,
    rows,
    slowly,
    text,
    trained,
    warnings,
    weights,
)

pytestmark = [pytest.mark.newest_only, pytest.mark.usefixtures("uninstalled")]


def runs():
    folder = os.environ["OBSERVATORY_DIR"]
    return len(os.listdir(folder)) if os.path.exists(folder) else 0


def summed(*keys):
    return tuple(report()[key] for key in keys)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def step(model, optimizer, inputs):
    model(**inputs)["loss"].backward()
    optimizer.step()
    optimizer.zero_grad()


def batches(n):
    return list(DataLoader(rows(2 * n), 2))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"accumulate": 3, "clip": clip_grad_norm_, "shuffle": True},
        {"num_workers": 1, "persistent_workers": True, "shuffle": True},
    ],
)
def test_a_healthy_loop_is_untouched_and_counted(options):
    stock = weights(torch_loop(llama(1, 16, dropout=0.1), text(12, 8), epochs=2, **options))
    with installed():
        ours = weights(torch_loop(llama(1, 16, dropout=0.1), text(12, 8), epochs=2, **options))
    assert (distance(ours, stock), warnings()) == (0, [])
    assert summed("steps", "samples", "tokens", "epochs") == (12 // options.get("accumulate", 1), 24, 192, 2)
    assert report()["unchecked"] == ["step count"]


def test_time_goes_to_its_phase():
    with installed():
        torch_loop(Toy(slowly(0.01)), SlowRows(8, 0.01))
    assert (report()["seconds"]["data"] >= 0.08, report()["seconds"]["forward"] >= 0.04) == (True, True)


@pytest.mark.parametrize("is_scaled", [False, True])
def test_the_loss_the_norm_before_clipping_and_the_rate_are_the_scripts(is_scaled):
    model = Toy()
    (loss := model(**next(iter(DataLoader(rows(4), 4))))["loss"]).backward()
    norm = clip_grad_norm_(model.parameters(), 0.01)
    with installed():  # `clip_grad_norm_` was imported before
        scaler = torch.amp.GradScaler("cpu", enabled=is_scaled)
        torch_loop(Toy(), rows(4), accumulate=2, clip=clip_grad_norm_, scaler=scaler)
    assert summed("loss", "grad_norm", "learning_rate") == pytest.approx((loss.item(), norm.item(), 0.01), rel=1e-5)


@pytest.mark.parametrize("options", [{}, {"clip": clip_grad_norm_}, {"accumulate": 2}])
def test_one_bad_batch_is_skipped(options):
    assert not is_finite(torch_loop(Toy(spoiled_row(7)), rows(16), **options))
    with installed():
        model = torch_loop(Toy(spoiled_row(7)), rows(16), **options)
    assert (is_finite(model), report()["skipped_steps"]) == (True, 1)
    assert finding("nonfinite-gradients")["step"] == 4 // options.get("accumulate", 1)


def test_clipping_a_part_says_nothing_of_the_rest():
    with installed():
        model = Toy()
        model.head.bias.register_hook(lambda gradient: gradient * float("nan") if len(model.seen) == 6 else gradient)
        torch_loop(model, rows(8), clip=lambda _, most: clip_grad_norm_(model.hidden.parameters(), most))
    assert (is_finite(model), finding("nonfinite-gradients")["step"]) == (True, 3)


def test_a_scalers_own_skips_are_normal():
    def train():
        return weights(torch_loop(Toy(), rows(16), scaler=torch.amp.GradScaler("cpu", 2.0**127)))

    stock = train()
    with installed():
        assert distance(train(), stock) == 0
    assert (warnings(), report()["steps"], report()["skipped_steps"] > 0) == ([], 8, True)


def test_a_loop_that_only_yields_nan_is_stopped():
    model = Toy(lambda model, x, loss: loss * float("nan"))
    with installed(), pytest.raises(NonFiniteError):
        torch_loop(model, rows(40))
    assert (is_finite(model), report()["status"], finding("training-diverged")["step"]) == (True, "failed", 5)


def test_nan_weights_are_named_although_the_script_has_dropped_its_model():
    with installed(mode="watch"):
        torch_loop(Toy(spoiled_row(7)), rows(16))
        assert not open_runs()
    assert "nonfinite-weights" in warnings()


def test_a_loop_without_a_loader():
    with installed():
        model, data = Toy(slowly(0.01)), batches(4)
        optimizer = sgd(model)
        for inputs in data:
            step(model, optimizer, inputs)
    assert (report()["steps"], report()["seconds"]["forward"] >= 0.03, report()["loss"] > 0) == (4, True, True)
    assert [line.get("rows") for line in recorded("step")][1:] == [2, 2, 2]


@pytest.mark.parametrize("source", ["cycle", "anew", "stream", "zip"])
def test_other_ways_to_fetch(source):
    with installed():
        model, loader = Toy(), DataLoader(Stream(6) if source == "stream" else rows(6), 2)
        optimizer = sgd(model)
        endless = {
            "anew": (next(iter(loader)) for _ in range(7)),
            "zip": (pair[0] for _ in range(7) for pair in zip(loader, DataLoader(rows(6), 2), strict=True)),
        }.get(source, (inputs for _ in range(7) for inputs in loader))
        for inputs in itertools.islice(endless, 7):
            step(model, optimizer, inputs)
    assert summed("steps", "samples", "evaluations") == (7, 28 if source == "zip" else 14, 0)
    assert [line["step"] for line in recorded("step")] == [*range(1, 8)]


@pytest.mark.parametrize("sign", ["eval", "no_grad", "none"])
def test_an_evaluation_is_no_training(sign):
    model, loader = Toy(), DataLoader(SlowRows(4, 0.01), 2)

    def evaluate(step):
        if step % 3 == 0:
            model.train(sign != "eval")
            with torch.set_grad_enabled(sign != "no_grad"):
                for inputs in loader:
                    model(**inputs)
            model.train()

    with installed():
        torch_loop(model, rows(8), epochs=2, after_step=evaluate)
    assert summed("steps", "samples", "evaluations", "epochs") == (8, 16, 2, 2)
    assert [line["evaluate"] for line in recorded("evaluate")] == [3, 6]
    assert report()["seconds"]["evaluate"] >= 0.08


def test_the_files_saved_after_one_step_are_one_checkpoint():
    model = Toy()
    with installed():
        torch_loop(model, rows(8), after_step=lambda step: step % 2 or [torch.save(model, io.BytesIO()) for _ in "ab"])
    assert [line["save"] for line in recorded("save")] == [2, 4]


@pytest.mark.parametrize("critics", [1, 3])
def test_a_gan_takes_one_step_a_batch_and_each_optimizer_is_guarded(critics):
    def train(bad):
        torch.manual_seed(0)
        generator, critic = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
        of_generator, of_critic, average = sgd(generator), sgd(critic), copy.deepcopy(generator)
        for index, inputs in enumerate(DataLoader(rows(12), 2), 1):
            of_critic.zero_grad()
            (critic(generator(inputs["x"]).detach()) - critic(inputs["labels"])).tanh().mean().backward()
            of_critic.step()
            if index % critics == 0:
                of_generator.zero_grad()
                (critic(generator(inputs["x"])).tanh().mean() * (float("nan") if index == bad else -1)).backward()
                of_generator.step()
                average.weight.data.lerp_(generator.weight.data, 0.1)
        return torch.nn.ModuleList([generator, critic, average])

    stock = weights(train(None))
    with installed():
        assert distance(train(None), stock) == 0
    assert (summed("steps", "samples"), list(report()["losses"]), warnings()) == ((6, 12), ["loss_2"], [])
    with installed():
        assert is_finite(train(3))
    assert finding("nonfinite-gradients")["step"] == 3


@pytest.mark.parametrize(("kind", "is_guarded"), [(torch.optim.Adam, True), (torch.optim.LBFGS, False)])
def test_a_step_with_a_closure(kind, is_guarded):
    def train(spoil=None):
        optimizer = kind((model := Toy(spoil)).parameters(), 0.01)
        for inputs in DataLoader(rows(8), 2):

            def closure(inputs=inputs):
                optimizer.zero_grad()
                (loss := model(**inputs)["loss"]).backward()
                return loss

            assert optimizer.step(closure).dim() == 0
        return model

    stock = weights(train())
    with installed():
        assert distance(train(), stock) == 0
    assert (summed("steps", "samples"), "gradients" not in report()["unchecked"]) == ((4, 8), is_guarded)
    with installed():
        assert is_finite(train(spoiled_row(3))) == is_guarded
    assert ("nonfinite-weights" in warnings()) != is_guarded


def test_an_optimizer_that_may_clean_its_gradients_is_left_to_it():
    class Cleaning(torch.optim.SGD):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.grad.nan_to_num_(1.0)
            super().step()

    def train():
        optimizer = Cleaning((model := Toy(spoiled_row(3))).parameters(), 0.1)
        for inputs in DataLoader(rows(8), 2):
            step(model, optimizer, inputs)
        return weights(model)

    stock = train()
    with installed():
        assert distance(train(), stock) == 0
    assert (report()["steps"], finding("nonfinite-gradients")["severity"]) == (4, "info")


def test_a_dropped_model_is_freed_at_once_and_the_next_is_a_run_of_its_own():
    gc.disable()
    try:
        with installed():
            for _ in range(2):
                weight = weakref.ref(torch_loop(Toy(), rows(8)).head.weight)
                assert weight() is None
    finally:
        gc.enable()
    assert (runs(), report()["steps"]) == (2, 4)


def test_models_that_are_kept_get_a_run_each_and_bare_tensors_share_one():
    with installed():
        kept = [torch_loop(Toy(), rows(8)) for _ in range(2)]
    assert (runs(), len(kept)) == (2, 2)
    with installed():
        for _ in range(5):
            optimizer = torch.optim.SGD([latent := torch.ones(2, requires_grad=True)], 0.1)
            latent.square().sum().backward()
            optimizer.step()
    assert (runs(), report()["steps"]) == (3, 5)


def test_a_process_that_trains_nothing_has_no_run():
    with installed():
        model = Toy()
        for inputs in DataLoader(rows(4), 2):
            model(**inputs)["loss"].backward()
        assert not open_runs()
    assert runs() == 0


def test_a_look_at_the_data_before_a_trainer_leaves_no_run():
    with installed():
        optimizer = sgd(model := Toy())
        next(iter(DataLoader(rows(4), 2)))
        assert open_runs()
        trained(model, rows(8), ours=False, init={"optimizers": (optimizer, None)})
    assert (runs(), report()["steps"], report()["verdict"]) == (1, 4, "Finished, healthy.")


@pytest.mark.torchscript
def test_the_model_can_be_copied_scripted_and_saved_in_mid_run():
    with installed():
        optimizer = sgd(model := torch.nn.Sequential(torch.nn.Linear(1, 1)))
        for inputs in DataLoader(rows(4), 2):
            model(inputs["x"]).sum().backward()
            optimizer.step()
            torch.save(model, saved := io.BytesIO())
            assert b"observatory" not in saved.getvalue()
            copies = copy.deepcopy(model), torch.jit.script(model), torch.jit.trace(model, inputs["x"])
            assert all(torch.equal(each(inputs["x"]), model(inputs["x"])) for each in copies)


@pytest.mark.parametrize("part", ["model", "forward", *["update"] * (torch.__version__ >= "2.12")])  # stock's breaks
def test_compiling_gets_no_new_graph_or_break(part):
    def train():
        torch.compiler.reset()
        graphs = []
        options = {"backend": lambda graph, _: graphs.append(1) or graph.forward, "fullgraph": part != "update"}
        torch.manual_seed(0)
        optimizer = sgd(model := torch.nn.Sequential(torch.nn.Linear(1, 1)))
        forward, update = lambda x: model(x), lambda: (clip_grad_norm_(model.parameters(), 1.0), optimizer.step())
        forward = model if part == "update" else torch.compile(model if part == "model" else forward, **options)
        update = torch.compile(update, **options) if part == "update" else update
        for inputs in DataLoader(rows(8), 2):
            forward(inputs["x"]).sum().backward()
            update()
        return weights(model), len(graphs)

    stock, graphs = train()
    with installed():
        ours, our_graphs = train()
    assert (distance(ours, stock), our_graphs) == (0, graphs)
    assert ("gradients" in report()["unchecked"]) == (part == "update")


def test_on_a_torch_that_cannot_compile_a_hooked_model_the_hook_goes_first(monkeypatch):
    def train():
        torch.compiler.reset()
        torch.manual_seed(0)
        optimizer, hooked = sgd(model := torch.nn.Sequential(torch.nn.Linear(1, 1))), []
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        for step, inputs in enumerate(DataLoader(rows(8), 2)):
            (compiled if step else model)(inputs["x"]).sum().backward()
            optimizer.step()
            hooked.append("_call_impl" in vars(model))
        return weights(model), hooked

    monkeypatch.setattr("observatory.integrations.torch.loop.CAN_COMPILE_HOOKED_CALL", False)
    stock, _ = train()
    with installed():
        ours, hooked = train()
    assert (distance(ours, stock), hooked, report()["steps"]) == (0, [True, False, False, False], 4)


def test_a_hang_in_an_epoch_is_a_stall_and_a_pause_after_it_is_none():
    def hang(model, x, loss):
        deadline = time.monotonic() + 20
        while 6 in x and not open_runs()[0].worker.watchdog.stalled and time.monotonic() < deadline:
            time.sleep(0.02)
        return loss

    with installed(stall_after=0.5):
        model = torch_loop(Toy(hang), rows(8))
        open_runs()[0].timeline.progressed -= 1000
        open_runs()[0].flush()
        assert not open_runs()[0].worker.watchdog.stalled
    assert (4, "forward") in [(found["step"], found["evidence"]["phase"]) for found in findings("stall")]
    assert len(model.seen) == 8


def test_another_thread_that_trains_is_said_to_be_unseen():
    def elsewhere(step):
        if step == 1:
            (thread := threading.Thread(target=torch_loop, args=(Toy(), rows(8)))).start()
            thread.join()

    with installed():
        torch_loop(Toy(), rows(4), after_step=elsewhere)
    assert (runs(), report()["steps"], "gradients" in report()["unchecked"]) == (1, 2, True)


@pytest.mark.breaks_a_part
@pytest.mark.parametrize("method", ["__init__", "start_step", "before_update", "after_update", "end_step", "end_epoch"])
def test_a_fault_of_ours_does_not_reach_the_script(monkeypatch, method):
    stock = weights(torch_loop(Toy(dropout=0.1), rows(8), epochs=2, shuffle=True))
    monkeypatch.setattr("observatory.runtime.ambient._broken", set())
    monkeypatch.setattr(Progress, method, lambda *args: 1 / 0)
    with installed():
        assert distance(torch_loop(Toy(dropout=0.1), rows(8), epochs=2, shuffle=True), stock) == 0
    assert "probe-failed" in warnings()


def test_pickling_a_tensor_is_no_checkpoint():
    with installed():
        torch_loop(Toy(), rows(8), after_step=lambda step: pickle.dumps(torch.ones(1)))
    assert recorded("save") == []


def test_the_weights_are_checked_once_for_all_the_files_of_a_step(monkeypatch):
    checked = []
    monkeypatch.setattr(WeightGuard, "_spoiled", lambda guard: checked.append(guard.steps.number))
    with installed():
        torch_loop(Toy(), rows(4), after_step=lambda step: [torch.save({}, io.BytesIO()) for _ in range(3)])
    assert checked == [1, 2, 2]  # the last is that of the run's end


@pytest.mark.parametrize("has_adapter", [False, True])
def test_save_pretrained_is_a_checkpoint(has_adapter, tmp_path):
    model = llama(1, 16)
    if has_adapter:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    with installed():
        torch_loop(model, text(4, 8), after_step=lambda step: model.save_pretrained(tmp_path / "saved"))
    assert [line["save"] for line in recorded("save")] == [1, 2]


def test_a_replica_of_data_parallel_computes_with_its_own_weights():
    with installed():
        optimizer = sgd(model := torch.nn.Linear(2, 1))
        model(torch.ones(2)).backward()
        optimizer.step()
        replica = model._replicate_for_data_parallel()  # `replicate` itself needs two GPUs
        replica.weight, replica.bias = torch.zeros(1, 2), None
        assert replica(torch.ones(2)).item() == 0


@pytest.mark.torchscript
def test_tracing_the_model_for_an_export_is_no_forward_pass():
    with installed():
        optimizer = sgd(model := torch.nn.Linear(2, 1))
        model(torch.ones(4, 2)).sum().backward()
        optimizer.step()
        graph = str(torch.jit.trace(model, torch.ones(4, 2), check_trace=False).graph)
    assert (warnings(), graph.count("aten::")) == ([], 1)


def test_bare_tensors_are_freed_with_their_optimizer():
    with installed():
        optimizer = torch.optim.SGD([latent := torch.ones(2, requires_grad=True)], 0.1)
        latent.sum().backward()
        optimizer.step()
        reference = weakref.ref(latent)
        del latent, optimizer
        gc.collect()
        assert reference() is None


@pytest.mark.parametrize("is_made_early", [False, True])
def test_an_iterator_that_is_kept_for_evaluating_takes_no_samples_from_training_and_adds_none(is_made_early):
    def evaluate():
        with torch.no_grad():
            kept[:] = kept if is_made_early else [iter(loader)]
            model(**next(kept[0]))

    with installed():
        optimizer, loader, train_loader = sgd(model := Toy()), DataLoader(rows(16), 2), DataLoader(rows(8), 2)
        training = iter(train_loader)
        kept = [iter(loader)] if is_made_early else []
        for inputs in training:
            step(model, optimizer, inputs)
            evaluate()
    assert summed("steps", "samples") == (4, 8)


def test_the_scripts_own_error_passes_and_ends_the_run():
    with pytest.raises(KeyError), installed():
        torch_loop(Toy(lambda model, x, loss: {}[0] if 5 in x else loss), rows(8))
    assert (report()["status"], report()["steps"], report()["death"]["phase"]) == ("failed", 2, "forward")
