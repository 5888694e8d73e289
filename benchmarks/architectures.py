"""Every architecture of transformers that can be made tiny: is an update right, a resume exact, and a warning false?"""

import argparse
import collections
import logging
import os
import tempfile
import time
import warnings

import tests.support.quiet

# isort: split
import torch
import transformers

from observatory import CheckpointError
from tests.support.toys import distance, report, trained, weights

ACCUMULATION, RATE, LENGTH = 4, 0.1, 32
MOST_WEIGHTS, MOST_SECONDS = 8e6, 3.0
SIZES = {
    0: "pad_token_id",
    1: "bos_token_id decoder_start_token_id n_group topk_group",
    2: "eos_token_id num_experts_per_tok depth",
    3: "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
    "num_key_value_heads num_local_experts num_experts n_routed_experts rotary_dim state_size",
    8: "head_dim d_kv patch_size kv_lora_rank q_lora_rank num_mel_bins",
    16: "max_source_positions",
    32: "hidden_size d_model n_embd embedding_size dim moe_intermediate_size shared_expert_intermediate_size "
    "word_embed_proj_dim image_size",
    64: "intermediate_size ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim n_inner hidden_dim",
    128: "max_position_embeddings n_positions",
    256: "vocab_size",
}


def text(labels):
    def batch():
        ids = torch.randint(3, 256, (2, LENGTH))
        ids[:, -1] = 2
        return {"input_ids": ids} | labels(ids)

    return batch


copied = text(lambda ids: {"labels": ids.clone()})
HEADS = {
    "CausalLM": copied,
    "MaskedLM": copied,
    "Seq2SeqLM": copied,
    "ImageTextToText": copied,
    "SequenceClassification": text(lambda ids: {"labels": ids[:, 0] % 2}),
    "TokenClassification": text(lambda ids: {"labels": ids % 2}),
    "QuestionAnswering": text(lambda ids: {"start_positions": ids[:, 0] % 9, "end_positions": ids[:, 1] % 9 + 9}),
    "ImageClassification": lambda: {"pixel_values": torch.randn(2, 3, 32, 32), "labels": torch.randint(2, (2,))},
    "SpeechSeq2Seq": lambda: {"input_features": torch.randn(2, 8, 32), "labels": copied()["labels"]},
}


def tiny(config):
    """Without dropout, so that the order of the batches does not matter."""
    given = config.to_dict()
    sizes = {name: size for size, names in SIZES.items() for name in names.split() if name in given}
    sizes = {name: size for name, size in sizes.items() if not isinstance(given[name], list)}
    noise = [name for name, value in given.items() if ("drop" in name or "jitter" in name) and type(value) is float]
    parts = {name: tiny(part).to_dict() for name in config.sub_configs if (part := getattr(config, name, None))}
    return type(config)(**sizes | dict.fromkeys(noise, 0.0) | parts)


class Job:
    def __init__(self, head, name, folder):
        self._auto, self._name, self._folder = getattr(transformers, f"AutoModelFor{head}"), name, folder
        self.warnings = set()  # of the watched runs, but for those whose fault was corrected
        self._without_gradient = set()  # in the plain loop
        torch.manual_seed(1)
        self._batches = [HEADS[head]() for _ in range(ACCUMULATION)]

    def model(self):
        torch.manual_seed(0)
        model = self._auto.from_config(tiny(transformers.CONFIG_MAPPING[self._name]()))
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):  # some heads have a rate that is in no config
                module.p = 0.0
        return model

    def is_small(self):
        with torch.device("meta"):
            return self.model().num_parameters() <= MOST_WEIGHTS

    def right_update(self):
        """Its length, by a plain loop."""
        model = self.model().train()
        for batch in self._batches:
            (model(**batch).loss / ACCUMULATION).backward()
        self._without_gradient = {name for name, weight in model.named_parameters() if weight.grad is None}
        return RATE * torch.nn.utils.get_total_norm([w.grad for w in model.parameters() if w.grad is not None]).item()

    def faults(self, ours, right):
        model = self.model()
        before = [weight.detach().clone() for weight in model.parameters()]
        self.train(model, ours, max_steps=1)
        update = torch.nn.utils.get_total_norm([a - b for a, b in zip(model.parameters(), before, strict=True)])
        faults = ["update"] if abs(update.item() / right - 1) > 0.05 else []
        whole = self.train(self.model(), ours, max_steps=2, save_steps=1)
        try:
            resumed = self.train(self.model(), ours, max_steps=2, resume=f"{self._folder}/checkpoint-1")
        except CheckpointError:
            return [*faults, "refused"]
        return faults + ["resume"] * bool(distance(whole, resumed))

    def train(self, model, ours, **options):
        plan = {"batch": 1, "accumulate": ACCUMULATION, "optim": "sgd", "learning_rate": RATE, "max_grad_norm": 0.0}
        given = {"init": {"data_collator": lambda rows: dict(rows[0])}, "out": self._folder}
        built = trained(model, self._batches, ours=ours and {"summary": False}, **plan | given | options)
        if ours:
            found = [each for each in report()["findings"] if each["severity"] != "info" and not each["corrected"]]
            self.warnings |= {f"{each['code']}, {'true' if self._is_true(each) else 'unproven'}" for each in found}
        return {name: tensor for name, tensor in weights(built).items() if tensor.numel()}

    def _is_true(self, found):
        named = set(found["evidence"].get("parameters", ()))
        return found["code"] == "parameters-without-gradient" and named <= self._without_gradient


def faults_of(job):
    """Stock's and ours. None where the sizes or the batch do not suit the model, or it is large or slow."""
    try:
        if not job.is_small():
            return None
        began, right = time.process_time(), job.right_update()
        if not 1e-6 < right < 1e3 or time.process_time() - began > MOST_SECONDS:
            return None
        stock = job.faults(False, right)
    except Exception:
        return None
    return stock, job.faults(True, right)


def names_of(head):
    return list(getattr(transformers, f"AutoModelFor{head}")._model_mapping._model_mapping)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heads", nargs="+", choices=HEADS, default=list(HEADS))
    parser.add_argument("--every", type=int, default=1, metavar="N", help="try only each Nth architecture")
    given = parser.parse_args()
    raised = collections.Counter()
    warnings.simplefilter("ignore")
    logging.getLogger("observatory").setLevel(logging.CRITICAL)
    print("| Head | Models | Update wrong: stock | ours | Resume wrong: stock | ours | Refused |\n" + "|---" * 7 + "|")
    for head in given.heads:
        counts = collections.Counter()
        for name in names_of(head)[:: given.every]:
            with tempfile.TemporaryDirectory() as os.environ["OBSERVATORY_DIR"]:
                faults = faults_of(job := Job(head, name, os.environ["OBSERVATORY_DIR"]))
            tests.support.quiet.freeze_new_modules()
            if faults:
                counts.update(["models", *(f"stock {fault}" for fault in faults[0]), *faults[1]])
                raised.update(job.warnings)
                if faults[1] or job.warnings:
                    print(f"{head} {name}: {[*faults[1], *sorted(job.warnings)]}", flush=True)
        columns = ("models", "stock update", "update", "stock resume", "resume", "refused")
        print(f"| {head} | {' | '.join(str(counts[column]) for column in columns)} |", flush=True)
    print("\nModels with a warning that was not corrected:", dict(raised) or "none")


if __name__ == "__main__":
    main()
