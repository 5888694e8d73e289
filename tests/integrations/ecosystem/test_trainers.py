"""The Trainers of other libraries: a healthy run is untouched, and the corrections and remedies reach them."""

import datasets
import peft
import pytest
import torch
import transformers
import trl
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer import losses, modules
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer

from observatory import ObservatoryCallback
from tests.support.toys import arguments, bert, distance, finding, llama, report, stop_at, text, warnings

ROWS = 22
SHAPE = {"batch": 4, "accumulate": 4, "num_train_epochs": 2, "save_steps": 1000}  # 6 batches: windows of 4 and 2


def tokenizer(pad="[PAD]"):
    words = {"[PAD]": 0, "[UNK]": 1, "[END]": 2} | {f"w{i}": i for i in range(3, 256)}
    inner = Tokenizer(models.WordLevel(words, "[UNK]"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token=pad, eos_token="[END]")


def sentences(offset=0):
    return [" ".join(f"w{3 + (7 * i + offset + j) % 250}" for j in range(3 + i % 5)) for i in range(ROWS)]


def seq2seq(out, callbacks):
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
    data = [{"input_ids": row["input_ids"], "labels": row["input_ids"][:4]} for row in text(ROWS, 8)]
    args = arguments(Seq2SeqTrainingArguments, out=out, predict_with_generate=True, eval_strategy="epoch", **SHAPE)
    built = Seq2SeqTrainer(model, args, train_dataset=data, eval_dataset=data[:4], callbacks=callbacks)
    # T5 ignores num_items_in_batch. The stock run is told so by hand, and ours must find it out.
    built.model_accepts_loss_kwargs &= bool(callbacks)
    return built


def sft(out, callbacks, pad="[PAD]", **options):
    data = datasets.Dataset.from_dict({"text": sentences()})
    args = arguments(trl.SFTConfig, out=out, bf16=False, **SHAPE | options)
    return trl.SFTTrainer(
        llama(dropout=0.1), args, train_dataset=data, processing_class=tokenizer(pad), callbacks=callbacks
    )


def lora(out, callbacks):
    model = peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj", "v_proj"], lora_dropout=0.1))
    return Trainer(model, arguments(out=out, **SHAPE), train_dataset=text(ROWS, 8), callbacks=callbacks)


def contrastive(out, callbacks):
    folder = out.parent / "encoder"
    bert(2, dropout=0.1).bert.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    model = SentenceTransformer(modules=[modules.Transformer(str(folder)), modules.Pooling(16)], device="cpu")
    model.transformers_model.pooler.requires_grad_(False)
    return SentenceTransformerTrainer(
        model,
        arguments(SentenceTransformerTrainingArguments, out=out, **SHAPE),
        datasets.Dataset.from_dict({"anchor": sentences(), "positive": sentences(1)}),
        loss=losses.MultipleNegativesRankingLoss(model),
        callbacks=callbacks,
    )


def train(build, out, *callbacks, resume=None, spoil=None):
    built = build(out, list(callbacks))
    if spoil:
        layer = next(module for module in built.model.modules() if isinstance(module, torch.nn.Linear))
        layer.register_forward_hook(lambda module, inputs, output: spoil(built, output))
    built.train(resume_from_checkpoint=resume)
    return built


each_trainer = pytest.mark.parametrize("build", [seq2seq, sft, lora, contrastive])


@each_trainer
def test_a_healthy_run_is_untouched_and_counted(build, tmp_path):
    right = train(build, tmp_path / "stock")
    assert distance(train(build, tmp_path / "ours", ObservatoryCallback()), right) == 0
    assert (report()["steps"], report()["samples"], report()["epochs"]) == (4, 2 * ROWS, 2)
    assert warnings() == ["gradient-inflated"] * (build is seq2seq)
    assert report()["tokens"] >= 6 * ROWS


@each_trainer
def test_a_resume_in_mid_epoch_is_bit_identical(build, tmp_path):
    right = train(build, tmp_path / "whole", ObservatoryCallback())
    train(build, tmp_path / "cut", ObservatoryCallback(), stop_at(3))
    assert distance(train(build, tmp_path / "cut", ObservatoryCallback(), resume=True), right) == 0
    assert (report()["steps"], warnings()) == (1, ["gradient-inflated"] * (build is seq2seq))


@each_trainer
def test_an_out_of_memory_error_in_mid_window_is_replayed(build, tmp_path):
    calls = []

    def spoil(built, output):
        calls.append(built.state.global_step)
        if calls.count(1) == 2 and calls[-1] == 1:
            torch.empty(1 << 60, dtype=torch.uint8)

    right = train(build, tmp_path / "stock")
    assert distance(train(build, tmp_path / "ours", ObservatoryCallback(), spoil=spoil), right) == 0
    assert finding("oom-recovered")["evidence"]["exact"]


@pytest.mark.parametrize(("pad", "multiple"), [("[PAD]", None), ("[PAD]", 16), ("[END]", 16)])
def test_a_padding_free_batch_counts_its_samples(tmp_path, pad, multiple):
    built = sft(tmp_path, [ObservatoryCallback()], pad, padding_free=True, max_length=None, pad_to_multiple_of=multiple)
    tokens = sum(map(len, built.train_dataset["input_ids"]))
    built.evaluate(built.train_dataset)
    assert (report()["samples"], report()["tokens"]) == (ROWS, tokens)
    built.train()
    assert (report()["samples"], report()["tokens"]) == (2 * ROWS, 2 * tokens)


def test_a_contrastive_batch_is_not_split(tmp_path):
    def spoil(built, output):
        if len(output) > 2 and torch.is_grad_enabled():
            torch.empty(1 << 60, dtype=torch.uint8)

    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"):
        train(contrastive, tmp_path / "ours", ObservatoryCallback(), spoil=spoil)
    assert "split: its loss is not a sum or mean over rows" in finding("oom-fatal")["action"]
