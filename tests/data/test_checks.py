"""Each check of the data names its fault, and stays quiet on the healthy runs that look like it."""

import random

import peft
import pytest
import torch
import transformers
from torch.utils.data import IterableDataset, get_worker_info

from observatory.data.checks import EndToken
from observatory.data.checks.fingerprints import fingerprints
from tests.support.toys import Stream, Toy, bert, distance, finding, findings, llama, row, text, trained
from tests.support.words import END, codes, packed, sentences, tokenizer, truncated


def small(**options):
    return llama(layers=1, width=16, **options)


def collated(data, pad="<2>", model=None, mlm=False, **special):
    words = tokenizer(eos_token="<2>", pad_token=pad, **special)
    collator = transformers.DataCollatorForLanguageModeling(words, mlm=mlm)
    return trained(model or small(), data, batch=8, init={"data_collator": collator})


@pytest.mark.parametrize(("rows", "ending"), [(48, [END]), (48, []), (8, [END])])
def test_an_end_token_that_is_masked_as_padding_is_named(rows, ending):
    collated(sentences(rows, ending))
    assert (codes(), finding("eos-never-learned")["step"] <= 3) == (["eos-never-learned"], True)


@pytest.mark.newest_only
def test_the_models_own_end_token_serves_without_a_tokenizer():
    data = text(24, 16)
    for each in data:
        each["input_ids"][-1], each["labels"][-1] = END, -100
    trained(small(), data, batch=8)
    assert codes() == ["eos-never-learned"]


@pytest.mark.newest_only
@pytest.mark.parametrize("kind", ["own pad token", "end of turn", "concatenated", "masked model"])
def test_other_ends_are_healthy(kind):
    if kind == "own pad token":
        collated(sentences(48), pad="<0>")
    elif kind == "end of turn":
        collated(sentences(48, [1, 9]), additional_special_tokens=["<1>"])
    elif kind == "concatenated":
        stream = [token for each in sentences(200) for token in each["input_ids"]]
        collated([{"input_ids": stream[at : at + 16]} for at in range(0, 1600, 16)])
    else:  # many of its rows also draw no mask
        collated(sentences(96), model=transformers.BertForMaskedLM(bert().config), mlm=True, mask_token="<1>")
    assert codes() == []


def test_answers_that_were_cut_off_are_named_and_nothing_changes():
    runs = [trained(small(), truncated(48), batch=16, ours=ours) for ours in (False, True)]
    assert (codes(), distance(*runs)) == (["rows-without-labels"], 0)
    assert "truncation" in finding("rows-without-labels")["message"]


@pytest.mark.newest_only
def test_a_template_that_is_never_found_is_named():
    data = [
        each | {"labels": torch.full((16,), -100), "attention_mask": torch.arange(16) < 12} for each in text(32, 16)
    ]
    trained(small(), data, batch=16)
    assert "finds the answer" in finding("rows-without-labels")["advice"]


@pytest.mark.newest_only
@pytest.mark.parametrize("kind", ["short answers", "one bad row", "blank lines", "another loss"])
def test_few_labels_are_healthy(kind):
    data = truncated(64) if kind == "another loss" else text(64, 16)
    for i, each in enumerate(data):
        if kind == "short answers":
            each["labels"][:-1] = -100
        elif kind == "another loss":
            each["class_label"] = i % 2
        elif i == 0 or (kind == "blank lines" and i % 3 == 0):
            each["labels"][:] = -100
        each["attention_mask"] = torch.arange(len(each["labels"])) < (1 if kind == "blank lines" and i % 3 == 0 else 99)

    trained(small(), data, batch=16, remove_unused_columns=False)
    assert codes() == []


def block_diagonal():
    sequence = (packed(1)[0]["position_ids"] == 0).cumsum(0)
    sees = (sequence[:, None] == sequence).tril()
    return torch.zeros(1, 16, 16).masked_fill(~sees, torch.finfo(torch.float32).min)


@pytest.mark.parametrize("kernel", ["eager", "sdpa"])
@pytest.mark.parametrize(
    ("more", "use_cache"),
    [({"attention_mask": torch.ones(16, dtype=torch.long)}, False), ({}, False), ({}, True),
     ({"attention_mask": block_diagonal()}, False)],
)  # fmt: skip
def test_packed_rows_are_named_just_if_they_see_each_other(kernel, more, use_cache):
    model, data = small(), packed(6, **more)
    model.config._attn_implementation, model.config.use_cache = kernel, use_cache
    trained(model, data)
    batch = transformers.default_data_collator(data[:1])
    last = model(**batch).logits[:, -4:]
    are_apart = torch.allclose(last, model(batch["input_ids"][:, -4:]).logits, atol=1e-5)
    assert codes() == ([] if are_apart else ["packed-rows-attend"])
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.newest_only
@pytest.mark.parametrize(
    ("positions", "mask", "expected"),
    [([1, 1, 1, *range(13)], [0] * 3 + [1] * 13, []), ([*range(12), 0, 1, 2, 3], [1] * 12 + [0] * 4, []),
     (range(16), [1] * 8 + [2] * 8, ["packed-rows-attend"])],
)  # fmt: skip
def test_padding_is_no_sequence_but_a_number_in_the_mask_is(positions, mask, expected):
    trained(small(), packed(6, position_ids=torch.tensor(positions), attention_mask=torch.tensor(mask)))
    assert codes() == expected


@pytest.mark.thinned
@pytest.mark.parametrize(
    ("resizing", "token", "lora", "is_frozen"),
    [({}, 257, {}, True), ({"mean_resizing": False}, 257, {}, True), ({}, 5, {}, False),
     ({}, 257, {"modules_to_save": ["embed_tokens", "lm_head"]}, False), (None, 255, {}, False),
     ({}, 257, {"modules_to_save": ["embed_tokens"]}, True)],
)  # fmt: skip
def test_added_tokens_are_named_if_they_are_labels_and_frozen(tmp_path, resizing, token, lora, is_frozen):
    small().save_pretrained(tmp_path / "base")
    base, data = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base"), text(4, 16)
    if resizing is not None:
        base.resize_token_embeddings(260, **resizing)
    for each in data:
        each["input_ids"][-2] = each["labels"][-2] = token
    trained(peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], **lora)), data)
    assert [found["evidence"]["first_id"] for found in findings("new-tokens-frozen")] == [256] * is_frozen


class Drawn(IterableDataset):
    def __init__(self, order):
        self.order = order

    def __iter__(self):
        worker = get_worker_info().id
        return map(row, self.order(worker, random.Random(worker)))


@pytest.mark.thinned
@pytest.mark.parametrize(
    ("stream", "repeats"),
    [(Stream(80), True), (Drawn(lambda worker, own: own.sample(range(80), 80)), True),
     (Drawn(lambda worker, own: range(worker, 40, 2)), False),
     (Drawn(lambda worker, own: own.choices(range(60), k=80)), False),
     (Drawn(lambda worker, own: [] if worker else [*range(40)] * 4), False)],
    ids=["whole", "whole and shuffled", "split", "with replacement", "one shard, cycled"],
)  # fmt: skip
def test_workers_that_each_read_the_whole_stream_are_named(stream, repeats):
    trained(Toy(), stream, batch=8, max_steps=20, dataloader_num_workers=2)
    assert [found["evidence"]["between"] for found in findings("rows-repeated")] == ["workers"] * repeats


@pytest.mark.newest_only
def test_the_checks_are_no_wait_for_data(monkeypatch):
    phases = []
    monkeypatch.setattr(EndToken, "on_batch", lambda self, batch: phases.append(self.run.timeline.phase))
    trained(small(), text(8, 16))
    assert set(phases) == {"other"}


@pytest.mark.newest_only
def test_rows_that_differ_only_in_a_text_are_told_apart():
    first, second = (fingerprints({"index": torch.arange(2), "text": texts}) for texts in (["a", "b"], ["a", "c"]))
    assert (first[0] == second[0], first[1] == second[1]) == (True, False)


@pytest.mark.newest_only
def test_rows_that_differ_only_in_a_picture_are_told_apart():
    pictures = torch.tensor([0.0, 0.0, 1.0])[:, None, None].expand(3, 4, 4)
    first, second, third = fingerprints({"input_ids": torch.ones(3, 8, dtype=torch.long), "pixel_values": pictures})
    assert first == second != third
