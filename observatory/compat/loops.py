"""Private names that hand-written loops, Accelerate and Lightning are followed through."""

import weakref
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.utils.data.dataloader import _BaseDataLoaderIter

LoaderIterator = _BaseDataLoaderIter
# `clip_grad_norm_` calls these two by their global names, so it is seen however early the script has imported it.
TOTAL_NORM, SCALE_GRADIENTS = "_get_total_norm", "_clip_grads_with_norm_"
LIGHTNING_RUN, LIGHTNING_RUN_STAGE = "_run", "_run_stage"


def hold_weakly(container: nn.Module, modules: Mapping[str, nn.Module]) -> None:
    vars(container)["_modules"] = weakref.WeakValueDictionary(modules)


def prepared_models(accelerator: Any) -> list[nn.Module]:
    return list(accelerator._models)


def prepared_optimizers(accelerator: Any) -> list[Any]:
    return list(accelerator._optimizers)


def lightning_logging(trainer: Any) -> tuple[object, str]:
    """The method through which all that goes to Lightning's loggers passes."""
    return trainer._logger_connector, "log_metrics"


def lightning_train_data(trainer: Any) -> Any:
    """The loader or the module that `fit` was given. Lightning sets the data up only once the run has begun."""
    return trainer.fit_loop._data_source.instance
