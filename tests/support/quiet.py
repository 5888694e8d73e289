"""Importing this makes the libraries quiet, single-threaded and quick to collect. It comes before toys."""

import gc
import os
import sys
import warnings

os.environ.update(OMP_NUM_THREADS="1", HF_HUB_DISABLE_PROGRESS_BARS="1", TOKENIZERS_PARALLELISM="false")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
warnings.filterwarnings("ignore", module="peft")
gc.disable()  # while the libraries load

import torch  # noqa: E402
import transformers  # noqa: E402

torch.set_num_threads(1)
transformers.logging.set_verbosity_error()
transformers.Trainer  # noqa: B018
_frozen_modules = 0


def freeze_new_modules():
    """Each train() collects all garbage twice, which takes 0.2 s with these libraries loaded."""
    global _frozen_modules
    if len(sys.modules) > _frozen_modules:
        _frozen_modules = len(sys.modules)
        gc.collect()
        gc.freeze()


freeze_new_modules()
gc.enable()
