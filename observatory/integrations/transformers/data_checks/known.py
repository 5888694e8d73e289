"""What Trainer knows, for the checks that import no framework: its tokenizer, and that it trains on its loader."""

from observatory.data.checks.check import DataCheck
from observatory.data.checks.tokens import KnownTokenizer
from observatory.engine.rows import HostBatches
from observatory.integrations.transformers.plugin import TrainerPlugin


class KnownToTrainer(DataCheck, TrainerPlugin):
    title = "Finding the tokenizer"

    def on_attach(self) -> None:
        if batches := self.find(HostBatches):
            batches.loader_is_known = True

    def on_train_start(self) -> None:
        for holder in (self.trainer.processing_class, self.trainer.data_collator):
            if hasattr(tokenizer := getattr(holder, "tokenizer", holder), "all_special_ids"):
                self.share(KnownTokenizer(tokenizer), self.train_patches)
                return
