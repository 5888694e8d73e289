"""Whether a loss that Trainer has not divided is a mean over its own micro-batch alone."""

import ast
import inspect
import textwrap
from enum import Enum, auto
from typing import Any

from observatory.compat.torch import forward_hooks, uncompiled
from observatory.compat.transformers import given_loss_function
from observatory.core.authorship import is_library_code
from observatory.integrations.transformers.loss.graph import Term, is_opaque

_TRANSFORMERS = ("transformers", "torch", "accelerate")  # the last two wrap a forward, as for autocast
_MEAN_LOSSES = ("CrossEntropyLoss", "MSELoss", "BCEWithLogitsLoss", "loss_function")


class Verdict(Enum):
    NO_SIGN = auto()  # it is divided by the count or the accumulation, is a sum, or shows nothing
    PROVEN = auto()
    HAS_BARE_MEAN = auto()  # beside other terms, which may be anything
    SUSPECT = auto()
    SUSPECT_TERM = auto()  # beside one that is divided by the count


def judge(trainer: Any, terms: list[Term], count: Any) -> Verdict:
    """`count` is `num_items_in_batch`."""
    model, accumulation = _transformers_own(trainer), trainer.args.gradient_accumulation_steps
    if model and trainer.label_smoother is not None and count is not None:  # which then computes the loss
        takes_count = "num_items_in_batch" in inspect.signature(trainer.label_smoother).parameters
        return Verdict.NO_SIGN if takes_count else Verdict.PROVEN
    uncounted = [term for term in terms if count is None or not term.is_divided_by(count, or_a_multiple=bool(model))]
    if len(uncounted) < len(terms):
        suspects = [term for term in uncounted if not term.is_divided_by(accumulation)]
        return Verdict.SUSPECT_TERM if suspects else Verdict.NO_SIGN
    if model:
        is_hidden = any(is_opaque(term.end) for term in terms)
        is_mean = _source_takes_a_mean(model) if is_hidden else any(term.is_mean for term in terms)
        return Verdict.PROVEN if is_mean else Verdict.NO_SIGN
    if any(term.is_bare_mean for term in terms):
        return Verdict.PROVEN if len(terms) == 1 else Verdict.HAS_BARE_MEAN
    is_suspect = any(term.is_mean and not term.is_divided_by(accumulation) for term in terms)
    return Verdict.SUSPECT if is_suspect else Verdict.NO_SIGN


def _transformers_own(trainer: Any) -> Any:
    """The model that computes the loss, if no code but transformers' has a part in that."""
    if trainer.compute_loss_func is not None or not is_library_code(trainer.compute_loss, _TRANSFORMERS):
        return None
    outer = uncompiled(trainer.model)
    is_adapted = type(outer).__module__.startswith("peft.") and is_library_code(outer.forward)
    model = outer.get_base_model() if is_adapted else outer
    code = [model.forward, *forward_hooks(outer).values(), *forward_hooks(model).values()]
    if function := given_loss_function(model):
        code.append(function)
    if trainer.label_smoother is not None:
        code.append(type(trainer.label_smoother).__call__)
    is_own = is_library_code(type(model).forward, ("transformers", "torch")) and all(map(is_library_code, code))
    return model if is_own and hasattr(model, "config") else None


def _source_takes_a_mean(model: Any) -> bool:
    """For a graph that cannot be read: `forward` calls mean losses, and hands none of them the count."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(type(model).forward)))
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    losses = {call: name for call in calls if (name := ast.unparse(call.func).rpartition(".")[2]) in _MEAN_LOSSES}
    if "loss_function" in losses.values() and model.loss_function.__module__ != "transformers.loss.loss_utils":
        return False
    keywords = {keyword.arg for call in losses for keyword in call.keywords}  # None stands for **kwargs
    return bool(losses) and not keywords & {None, "num_items_in_batch", "reduction"}
