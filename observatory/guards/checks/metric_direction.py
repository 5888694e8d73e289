"""Whether the best model is chosen by the wrong end of a metric, by its name and by how it follows the loss."""

import math
import re
import statistics
from collections import deque

_ERRORS = {
    *("mse", "rmse", "mae", "mape", "smape", "msle", "rmsle", "nmse", "nrmse", "rmsd", "medae", "mase", "wer", "cer"),
    *("ter", "der", "eer", "error", "errors", "err", "perplexity", "ppl", "nll", "bpb", "bpc", "fid", "ece", "brier"),
    *("logloss", "lpips", "loss"),
}
_SCORES = {
    *("accuracy", "acc", "f1", "fscore", "precision", "recall", "auc", "auroc", "auprc", "bleu", "sacrebleu", "rouge"),
    *("rougel", "rougelsum", "meteor", "chrf", "iou", "miou", "dice", "map", "ndcg", "mrr", "mcc", "pearson", "r2"),
    *("pearsonr", "spearman", "spearmanr", "correlation", "psnr", "ssim", "match"),
}
_TURNS = {
    *("neg", "negative", "negated", "minus", "inv", "inverse", "inverted", "reciprocal", "one", "no", "not", "non"),
    *("zero", "without", "free", "reduction", "improvement", "gain", "drop", "gap", "delta", "diff", "complement"),
    *("forget", "attack", "adversary"),  # what an attacker or a forgotten set scores is better when it is worse
}
_FILLERS = {"eval", "val", "valid", "validation", "test", "dev", "rate", "mean", "avg", "macro", "micro", "weighted"}
_LEAST_EVALUATIONS, _LEAST_CORRELATION, _LEAST_FALL = 4, 0.98, 0.02


class MetricDirection:
    def __init__(self, name: str, takes_largest: bool) -> None:
        self.name, self._sign = name, 1 if takes_largest else -1
        self._history = deque[tuple[float, float]](maxlen=64)  # the metric, and the loss
        words = re.findall(r"[a-z]+\d*|\d+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name).lower())
        words = [
            word if word in _SCORES else word.rstrip("0123456789") or word for word in words if word not in _FILLERS
        ]
        is_turned = not _TURNS.isdisjoint(words) or words[:1] == ["1"]
        words = [word for word in words if not word.isdigit()]
        wrong, right = (_ERRORS, _SCORES) if takes_largest else (_SCORES, _ERRORS)
        self._is_right_by_name = not is_turned and bool(words) and words[-1] in right
        is_plain = not is_turned and right.isdisjoint(words)
        self.is_wrong_by_name = is_plain and bool(words) and words[-1] in wrong
        self._is_suspect = is_plain and not wrong.isdisjoint(words)

    @property
    def claim(self) -> str:
        end, kind = ("largest", "an error") if self._sign > 0 else ("smallest", "a score")
        return f"The model with the {end} {self.name} is kept as the best, but that is {kind}"

    def add(self, value: float, loss: float | None) -> str | None:
        """Takes an evaluation. Returns the evidence, once there is enough."""
        if self._is_right_by_name or not math.isfinite(value):
            return None
        if self.is_wrong_by_name and value > 0:  # a script may have negated it
            return "by its name"
        if loss is None or not math.isfinite(loss):
            return None
        self._history.append((self._sign * value, loss))
        values, losses = zip(*self._history, strict=True)
        ranked = [value for _, value in sorted(zip(losses, values, strict=True))]
        follows_loss = len({*values}) == len({*losses}) == len(values) > 1 and ranked == sorted(ranked)
        if follows_loss and self._is_suspect:
            return "by its name and by how it follows the loss"
        has_learned = losses[-1] < losses[0] - _LEAST_FALL * abs(losses[0])
        if follows_loss and has_learned and len(values) >= _LEAST_EVALUATIONS:
            is_close = statistics.correlation(values, losses) >= _LEAST_CORRELATION
            return f"by how it has followed the loss in {len(values)} evaluations" if is_close else None
        return None
