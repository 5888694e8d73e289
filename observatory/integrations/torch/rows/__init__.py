"""Follows a DataLoader's batches on the host, and the dataset indices that they were made of."""

from observatory.engine.training_plugin import Plugins
from observatory.integrations.torch.rows.dropped import DroppedRows
from observatory.integrations.torch.rows.tap import RowTap

PLUGINS: Plugins = (RowTap, DroppedRows)
