"""An Accelerate loop, as diffusers' training scripts are."""

import gc
import os
import subprocess
import sys
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from observatory.runtime.run import open_runs
from tests.support import processes
from tests.support.cli import ROOT
from tests.support.scripts import accelerate_loop, installed, is_finite, spoiled_row, torch_loop
from tests.support.toys import Toy, distance, finding, llama, recorded, report, rows, text, trained, warnings, weights

pytestmark = [pytest.mark.newest_only, pytest.mark.usefixtures("uninstalled")]


@pytest.mark.parametrize("options", [{}, {"accumulate": 2}, {"accumulate": 3, "mixed_precision": "bf16"}])
def test_a_healthy_loop_is_untouched_and_counted(options):
    stock = weights(accelerate_loop(llama(1, 16, dropout=0.1), text(14, 8), epochs=2, **options))
    with installed():
        ours = weights(accelerate_loop(llama(1, 16, dropout=0.1), text(14, 8), epochs=2, **options))
    assert (distance(ours, stock), warnings()) == (0, [])
    steps = 2 * -(-7 // options.get("accumulate", 1))
    assert [report()[key] for key in ("steps", "samples", "tokens", "epochs")] == [steps, 28, 224, 2]


def test_a_steps_loss_is_the_mean_of_its_micro_batches():
    losses = []
    with installed():
        accelerate_loop(Toy(lambda model, x, loss: losses.append(loss.item()) or loss), rows(10), accumulate=3)
    assert [line["loss"] for line in recorded("step")] == pytest.approx([sum(losses[:3]) / 3, sum(losses[3:]) / 2])


def test_one_bad_batch_is_skipped():
    with installed():
        model = accelerate_loop(Toy(spoiled_row(7)), rows(20), accumulate=2, shuffle=False)
    assert (is_finite(model), finding("nonfinite-gradients")["step"], report()["skipped_steps"]) == (True, 2, 1)


def test_a_scalers_own_skips_are_normal():
    def train():
        return weights(accelerate_loop(Toy(), rows(16), scaler=torch.amp.GradScaler("cpu", 2.0**127)))

    stock = train()
    with installed():
        assert distance(train(), stock) == 0
    assert (warnings(), report()["steps"], report()["skipped_steps"] > 0) == ([], 8, True)


def test_checkpoints_and_what_is_logged_have_their_step(tmp_path):
    def save_and_log(step, accelerator, model):
        if step % 2 == 0:
            accelerator.save_state(tmp_path / str(step))
        accelerator.log({"reward": step / 2, "note": "a text", "kl": torch.tensor(1.0)}, step=step)

    with installed():
        accelerate_loop(Toy(), rows(8), after_step=save_and_log)
    assert [line["save"] for line in recorded("save")] == [2, 4]
    logged = [(line.get("step") or line["between"], line["logged"]["reward"]) for line in recorded("logged")]
    assert (logged, report()["logged"]) == ([(1, 0.5), (2, 1), (3, 1.5), (4, 2)], {"reward": 2, "kl": 1})


def test_the_run_ends_at_end_training():
    def end(step, accelerator, model):
        if step == 2:
            accelerator.end_training()
            assert (open_runs(), report()["status"], report()["steps"]) == ([], "finished", 2)

    with installed():
        assert len(accelerate_loop(Toy(), rows(4), after_step=end).seen) == 4


def test_a_look_at_the_data_before_prepare_does_not_hide_the_accelerator():
    with installed():
        accelerator, model, loader = Accelerator(gradient_accumulation_steps=2), Toy(), DataLoader(rows(8), 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        next(iter(loader))
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        for inputs in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**inputs)["loss"])
                optimizer.step()
        accelerator.end_training()
        assert not open_runs()
    assert (len(os.listdir(os.environ["OBSERVATORY_DIR"])), report()["steps"], report()["samples"]) == (1, 2, 8)


def test_a_validation_pipeline_belongs_to_the_run_and_has_its_step():
    from tests.support.pipelines import generate, image_pipeline

    with installed():
        pipe = image_pipeline()
        pipe.unet.conv_out.bias.data.fill_(float("nan"))
        model = accelerate_loop(Toy(), rows(6))
        generate(pipe)
    found = finding("nonfinite-latents")
    assert (found["step"], "float16" in found["advice"], len(model.seen)) == (3, False, 6)
    assert [report()[key] for key in ("kind", "steps", "evaluations", "pipeline_calls")] == ["train", 3, 1, 1]


def test_a_trainer_is_not_counted_again_through_accelerate_and_torch():
    with installed():
        trained(Toy(), rows(8), ours=False)
    assert (len(os.listdir(os.environ["OBSERVATORY_DIR"])), report()["steps"], report()["samples"]) == (1, 4, 8)


def on_a_rank(kind):
    """One rank has a bad row, and the other is slow."""

    def spoil(model, x, loss):
        time.sleep(0.04 * dist.get_rank())
        return loss * float("nan") if dist.get_rank() == 0 and len(model.seen) == 4 else loss

    with installed():
        if kind == "accelerate":
            model = accelerate_loop(Toy(spoil), rows(160), cpu=True)
        else:
            model = torch_loop(DistributedDataParallel(Toy(spoil)), rows(160)[dist.get_rank() :: 2])
            reducer, model = weakref.ref(model.reducer), model.module
            assert (reducer(), len(open_runs())) == (None, 1)
    return weights(model)


@pytest.mark.parametrize("kind", ["accelerate", "torch"])
def test_two_ranks_are_one_run_and_skip_together(kind):
    first, second = processes.on_ranks(on_a_rank, kind)
    assert distance(first, second) == 0
    assert [report()[key] for key in ("ranks", "steps", "skipped_steps", "samples")] == [[0, 1], 40, 1, 156]
    assert report()["by_rank"][0]["seconds_per_step"]["waiting"] > 0
    assert finding("straggler")["evidence"]["rank"] == 1


def test_the_example_under_torchrun():
    launch = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = ["-m", "observatory", "run", sys.executable, "-m", *launch, ROOT / "examples/accelerate_loop.py"]
    environment = os.environ | {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, *command], check=True, env=environment, capture_output=True)
    assert (report()["ranks"], report()["status"], report()["skipped_steps"]) == ([0, 1], "finished", 1)


def sharded(clips):
    def train(spoil=None):
        model = fully_shard(Toy(spoil), mesh=init_device_mesh("cpu", (2,)))
        torch_loop(model, rows(16)[dist.get_rank() :: 2], clip=clips and torch.nn.utils.clip_grad_norm_)
        return {name: weight.full_tensor() for name, weight in model.named_parameters()}

    stock = train()
    with installed():
        assert distance(train(), stock) == 0
    with installed():
        return all(weight.isfinite().all() for weight in train(spoiled_row(5)).values())


@pytest.mark.parametrize("clips", [True, False])
def test_sharded_gradients_are_guarded_where_the_script_clips_them(clips):
    assert processes.on_ranks(sharded, clips) == [clips, clips]
    assert ("gradients" in report()["unchecked"]) != clips


def test_a_second_accelerator_begins_a_run_of_its_own_while_the_first_job_is_kept():
    kept = []
    with installed():
        for _ in range(2):
            accelerate_loop(Toy(), rows(4), after_step=lambda step, *job: kept.append(job))
    assert (len(os.listdir(os.environ["OBSERVATORY_DIR"])), report()["steps"]) == (2, 2)


@pytest.mark.parametrize(("beside", "padding"), [("pixel_values", None), ("labels", 24)])
def test_a_pictures_prompt_is_not_counted_as_padding(beside, padding):
    class Model(torch.nn.Linear):
        def forward(self, **inputs):
            return {"loss": super().forward(inputs[beside]).sum()}

    prompt = {"input_ids": torch.arange(8), "attention_mask": torch.arange(8) < 2}
    with installed():
        accelerate_loop(Model(1, 1), [prompt | {beside: torch.ones(1)}] * 4)
    assert (report()["tokens"], report()["padding"]) == (8, padding)


def test_a_model_under_mixed_precision_is_freed_once_the_script_has_dropped_all():
    model = Toy()
    weight = weakref.ref(next(model.parameters()))
    with installed():
        accelerate_loop(model, rows(4), mixed_precision="bf16")
        del model
        gc.collect()
        assert weight() is None
    assert (report()["status"], report()["steps"]) == ("finished", 2)
