"""A user's script that knows nothing of Observatory: MODEL_FOLDER OUTPUT_FOLDER DEVICE_MIB, or `cpu` for the last."""

import gc
import sys

gc.disable()  # while the libraries load, which nearly halves that time
if sys.argv[3] != "cpu":
    from tests.support import simdev

    simdev.install()
    simdev.reset(float(sys.argv[3]) * 2**20, max_alloc=2**20)

import torch  # noqa: E402
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments  # noqa: E402

gc.freeze()
gc.enable()
source, out, size, *others = sys.argv[1:]
placement = {"device_map": "auto"} if "--auto" in others else {}
model = AutoModelForCausalLM.from_pretrained(source, attn_implementation="eager", **placement)
ids = torch.randint(3, 256, (12, 16), generator=torch.Generator().manual_seed(1))
args = TrainingArguments(
    out,
    per_device_train_batch_size=1 if "--ranks" in others else 2,
    num_train_epochs=1,
    max_steps=3,
    report_to=[],
    save_strategy="no",
    use_cpu=size == "cpu",
    dataloader_pin_memory=False,
    optim="sgd",
    learning_rate=0.1,
    average_tokens_across_devices=False,
)
trainer = Trainer(model, args, train_dataset=[{"input_ids": row, "labels": row} for row in ids])
trainer.train()
trainer.save_model()
