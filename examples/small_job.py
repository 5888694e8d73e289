"""A GPT-2 small enough to train in seconds, on the bytes of night_log.txt. The other examples share it."""

from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed


def small_trainer(output_dir, *callbacks, **arguments):
    set_seed(0)
    config = GPT2Config(vocab_size=256, n_positions=32, n_embd=32, n_layer=2, n_head=2, bos_token_id=2, eos_token_id=3)
    text = torch.tensor(list(Path(__file__).with_name("night_log.txt").read_bytes()))
    rows = [{"input_ids": ids, "labels": ids} for ids in text[: 64 * 32].view(64, 32)]
    defaults = {"per_device_train_batch_size": 8, "num_train_epochs": 2, "save_strategy": "no", "report_to": []}
    args = TrainingArguments(str(output_dir), disable_tqdm=True, dataloader_pin_memory=False, **defaults | arguments)
    return Trainer(GPT2LMHeadModel(config), args, train_dataset=rows, callbacks=list(callbacks))
