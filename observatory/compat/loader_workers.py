"""The call that each worker of a DataLoader makes as it starts."""

from torch.utils.data._utils import signal_handling

WORKER_SIGNALS = signal_handling, "_set_worker_signal_handlers"
