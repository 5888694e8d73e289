"""Trainer's tokenizer, for the checks that import no framework."""

from observatory.data.checks.check import DataCheck
from observatory.data.checks.tokens import KnownTokenizer
from observatory.integrations.transformers.plugin import TrainerPlugin


class TrainerTokenizer(DataCheck, TrainerPlugin):
    title = "Finding the tokenizer"

    def on_train_start(self) -> None:
        for holder in (self.trainer.processing_class, self.trainer.data_collator):
            if hasattr(tokenizer := getattr(holder, "tokenizer", holder), "all_special_ids"):
                self.share(KnownTokenizer(tokenizer), self.train_patches)
                return
