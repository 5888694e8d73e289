"""Calls a function of yours with each finding. It could post to a chat or open a ticket."""

import sys

from small_job import small_trainer

import observatory


def notify(finding: observatory.Finding) -> None:
    print(f"[{finding.severity}] step {finding.step}: {finding.code}")


trainer = small_trainer(sys.argv[1] if len(sys.argv) > 1 else "runs/on_finding")
trainer.add_callback(observatory.ObservatoryCallback(on_finding=notify))
trainer.model.transformer.wpe.register_forward_hook(lambda module, args, out: out.detach())
trainer.train()  # the hook above cuts the position embeddings off from the loss
