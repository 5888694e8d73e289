"""The checks of the data in loops other than Trainer's, where a loader may also be one of an evaluation."""

import os

import lightning
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import observatory
from tests.support.processes import on_ranks
from tests.support.toys import Stream, Toy, finding, llama, rows, text
from tests.support.words import codes, packed, sentences, tokenizer, truncated

pytestmark = [pytest.mark.newest_only, pytest.mark.usefixtures("uninstalled")]


def plain(model, loader, first=()):
    """It evaluates on `first` before it trains, in a way that does not show until that loader has ended."""
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for batch in first:
        with torch.no_grad():
            model(**batch)
    for batch in loader:
        model(**batch)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()


def accelerated(model, loader):
    accelerator = Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1e-3), loader)
    for batch in loader:
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
        optimizer.zero_grad()


def fitted(model, loader):
    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.inner(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-3)

    module = Module()
    module.inner = model
    lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True).fit(module, loader)


def named(loop, *args):
    observatory.install(summary=False)
    loop(*args)
    observatory.uninstall()
    if dist.is_initialized():
        dist.barrier()
    return codes()


def masking_the_end():
    collator = transformers.DataCollatorForLanguageModeling(tokenizer(eos_token="<2>", pad_token="<2>"), mlm=False)
    return DataLoader(sentences(32), 8, collate_fn=collator)


LOADERS = {
    "eos-never-learned": masking_the_end,
    "rows-without-labels": lambda: DataLoader(truncated(48), 16),
    "packed-rows-attend": lambda: DataLoader(packed(8, attention_mask=torch.ones(16, dtype=torch.long)), 2),
    "rows-repeated": lambda: DataLoader(Stream(32), 8, num_workers=2),
}
each_loop = pytest.mark.parametrize("loop", [plain, accelerated, fitted])


@each_loop
@pytest.mark.parametrize("code", LOADERS)
def test_a_fault_is_named_in_each_loop(loop, code):
    assert named(loop, Toy() if code == "rows-repeated" else llama(1, 16), LOADERS[code]()) == [code]


@each_loop
def test_a_spike_has_its_rows_in_each_loop(loop):
    model = Toy(lambda model, x, loss: loss + 1000 * (len(model.seen) == 39 * 16))
    assert named(loop, model, DataLoader(rows(800), 16, shuffle=True)) == ["loss-spike"]
    spike = finding("loss-spike")
    assert (spike["step"], spike["evidence"]["rows"]) == (40, model.seen[39 * 16 : 40 * 16])


@pytest.mark.parametrize(
    ("evaluated", "data", "expected"), [(truncated, text, []), (text, truncated, ["rows-without-labels"])]
)
def test_only_what_is_trained_on_is_judged(evaluated, data, expected):
    assert named(plain, llama(1, 16), DataLoader(data(48), 16), DataLoader(evaluated(48), 16)) == expected


def test_a_batch_may_be_a_tuple_of_tokens_mask_and_labels():
    def loop(model, loader):
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for ids, mask, labels in loader:
            model(ids, mask, labels=labels).loss.backward()
            optimizer.step()

    data = [(each["input_ids"], torch.ones_like(each["input_ids"]), each["labels"]) for each in truncated(48)]
    assert named(loop, llama(1, 16), DataLoader(data, 16)) == ["rows-without-labels"]


def splits(folder):
    data, found = rows(64), []
    whole, split = DataLoader(data, 8), DataLoader(data, 8, sampler=DistributedSampler(data))
    jobs = [(plain, whole), (plain, split, whole), (accelerated, whole), (accelerated, split)]
    for number, (loop, *loaders) in enumerate(jobs):
        os.environ["OBSERVATORY_DIR"] = str(folder / str(number))
        found.append(named(loop, DistributedDataParallel(Toy()) if loop is plain else Toy(), *loaders))
    return found


def test_the_split_between_ranks_is_judged(tmp_path):
    assert on_ranks(splits, tmp_path)[0] == [["rows-repeated"], [], [], ["rows-dropped"]]
