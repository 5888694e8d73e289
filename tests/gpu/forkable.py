"""The fork server imports this first. A process that is forked once CUDA has been initialized cannot use it."""

import sys

sys.modules["bitsandbytes"] = None  # transformers imports peft, which may import this, which initializes CUDA
