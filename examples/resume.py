"""Resumes past a checkpoint that a crash cut short, and ends with the weights of the run that never crashed."""

import sys
from pathlib import Path

import torch
from small_job import small_trainer

import observatory

output_dir = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/resume")
saving = {"save_strategy": "steps", "save_steps": 6}

whole = small_trainer(output_dir, observatory.ObservatoryCallback(summary=False), **saving)
whole.train()

for step in (12, 16):
    weights = output_dir / f"checkpoint-{step}" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:1000])

resumed = small_trainer(output_dir, observatory.ObservatoryCallback(), **saving)
resumed.train(resume_from_checkpoint=True)

same = all(map(torch.equal, whole.model.parameters(), resumed.model.parameters()))
print(f"Same weights as the uninterrupted run: {same}")
