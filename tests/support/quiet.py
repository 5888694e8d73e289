"""Importing this makes the libraries quiet, single-threaded and quick to collect. It comes before toys."""

import gc
import os
import warnings

os.environ.update(OMP_NUM_THREADS="1", HF_HUB_DISABLE_PROGRESS_BARS="1", TOKENIZERS_PARALLELISM="false")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
warnings.filterwarnings("ignore", module="peft")

import torch  # noqa: E402
import transformers  # noqa: E402

torch.set_num_threads(1)
transformers.logging.set_verbosity_error()
transformers.Trainer  # noqa: B018
# Each train() collects all garbage twice, which takes 0.2 s with these libraries loaded.
gc.collect()
gc.freeze()
