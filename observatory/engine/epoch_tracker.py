"""An independent count of batches, updates and epochs."""

from dataclasses import dataclass

from observatory.core.batch_config import BatchConfig


@dataclass(frozen=True)
class Position:
    """A place in the data: in `epoch`, past `rows` rows taken at another batch size and then `batches` batches."""

    epoch: int = 0
    batches: int = 0
    rows: int = 0

    @property
    def is_start(self) -> bool:
        return not (self.batches or self.rows)

    def rows_in_epoch(self, config: BatchConfig) -> int:
        return self.rows + self.batches * config.rows_per_batch


class EpochTracker:
    def __init__(self, config: BatchConfig, promised: int | None, epoch_rows: int | None = None) -> None:
        self.config = config
        self.promised = promised  # batches in an epoch, by len()
        self.epoch_rows = epoch_rows
        self.measured: float | None = None  # batches in the last epoch that was seen to end
        self.updates = 0
        self.micro_batches = 0  # batches of the latest fetch that had any
        self.waiting = 0  # batches whose gradients no update has used yet
        self._trained = 0  # batches of this epoch that an update has used, in this run
        self._earlier_epochs = 0.0
        self._in_epoch = False
        self._overstated = False
        self.epoch: float | None  # where the last update stands, as Trainer logs it; None on a stream's first epoch
        self.epochs: float | None  # epochs trained in this run
        self.move_to(Position())

    @property
    def position(self) -> Position:
        """After the last update."""
        return Position(self._index, self._used, self._rows)

    def move_to(self, position: Position) -> None:
        self._index, self._used, self._rows = position.epoch, position.batches, position.rows
        self._offset = position.rows / self.config.rows_per_batch
        self.fetched = position.batches  # batches of this epoch, counted as the position's are
        self.exhausted = False
        self.promised_in_epoch = self.promised
        if position.rows and self.epoch_rows is not None:
            self.promised_in_epoch = self.config.batches_for(max(self.epoch_rows - position.rows, 0))
        self._settle()

    def read_from(self, config: BatchConfig, promised: int | None, is_repeat: bool) -> None:
        """Before an epoch of a loop that has no one loader. `is_repeat` if the last was never trained on."""
        self.config, self.promised, self.promised_in_epoch = config, promised, promised
        if is_repeat:
            self._in_epoch, self.measured = False, None
            self.move_to(Position(self._index))

    def start_epoch(self) -> None:
        if self._in_epoch:
            self._earlier_epochs = self.epochs or 0.0
            self._trained = 0
            self.move_to(Position(self._index + 1))
        self._in_epoch = True

    def fetch(self, batches: int, exhausted: bool) -> None:
        self.fetched += batches
        self.micro_batches = batches or self.micro_batches
        self.exhausted = exhausted
        if exhausted and self.fetched:
            self.measured = self._offset + self.fetched
            self._overstated = self.fetched < (self.promised_in_epoch or 0)
        self._settle()

    def update(self) -> None:
        self.updates += 1
        self._trained += self.waiting or self.fetched - self._used
        self.waiting, self._used = 0, self.fetched
        self._settle()

    def _settle(self) -> None:
        promised, so_far = self.promised_in_epoch, self._offset + self.fetched
        length: float | None
        if self.exhausted:
            length = so_far
        elif promised is not None and not (self._overstated and so_far < (self.measured or 0)):
            length = self._offset + promised
        else:
            length = None if self.measured is None else max(self.measured, so_far + 1)
        all_fetched = self.exhausted or (promised is not None and self.fetched >= promised)
        self.epoch_is_over: bool = all_fetched and self._used == self.fetched  # the last update used the last batch
        self.epoch = self._index + (self._offset + self._used) / length if length else None
        self.epochs = self._earlier_epochs + self._trained / length if length else self._earlier_epochs or None
