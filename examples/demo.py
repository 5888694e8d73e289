"""Fine-tunes distilgpt2 on night_log.txt, with two faults planted for Observatory to find."""

import argparse
from pathlib import Path

import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import observatory

MODEL = "distilbert/distilgpt2"
BAD_STEP = 12

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output-dir", default="runs/demo")
output_dir = parser.parse_args().output_dir

transformers.logging.set_verbosity_error()
tokenizer = AutoTokenizer.from_pretrained(MODEL)
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(MODEL)
lines = Path(__file__).with_name("night_log.txt").read_text().splitlines()
rows = [tokenizer(line + tokenizer.eos_token) for line in lines]
rows = [{**row, "labels": row["input_ids"]} for row in rows]

trainer = Trainer(
    model,
    TrainingArguments(
        output_dir,
        per_device_train_batch_size=4,
        num_train_epochs=5,
        learning_rate=1e-4,
        logging_steps=8,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
    ),
    data_collator=transformers.DataCollatorForSeq2Seq(tokenizer),  # masks the padding, and not the end token
    train_dataset=rows,
    callbacks=[observatory.ObservatoryCallback()],  # the one line
)

kept = []


def overflow_once(module, inputs, output):
    return output * float("inf") if trainer.state.global_step + 1 == BAD_STEP else output


def keep_embeddings(module, inputs, output):
    kept.append(module.weight[:24_000].detach().clone())


model.transformer.ln_f.register_forward_hook(overflow_once)
model.lm_head.register_forward_hook(keep_embeddings)
print(f"Planted: an overflow at step {BAD_STEP}, which would make every weight NaN, and a list that keeps embeddings.")

trainer.train()

prompt = tokenizer("The dome opens", return_tensors="pt").to(model.device)
words = model.eval().generate(**prompt, max_new_tokens=14, do_sample=False, pad_token_id=tokenizer.eos_token_id)
print(f"\nThe model now writes: {tokenizer.decode(words[0], skip_special_tokens=True)}")
print(f"Read the run again with: .venv/bin/observatory report {output_dir}")
