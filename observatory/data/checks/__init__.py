"""Checks of what the batches hold, in any loop. One check is one file."""

from observatory.data.checks.end_token import EndToken
from observatory.data.checks.new_tokens import NewTokens
from observatory.data.checks.packing import PackedRows
from observatory.data.checks.repeats import RepeatsOfRanks, RepeatsOfWorkers
from observatory.data.checks.unlabelled import UnlabelledRows
from observatory.engine.training_plugin import Plugins

PLUGINS: Plugins = (EndToken, UnlabelledRows, PackedRows, NewTokens, RepeatsOfWorkers, RepeatsOfRanks)
