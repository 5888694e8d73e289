"""An independent count of batches, updates and passes."""

from dataclasses import dataclass

from observatory.core.batch_config import BatchConfig


@dataclass(frozen=True)
class Position:
    """A place in the data: in pass `epoch`, past `rows` rows taken in another shape and then `batches` batches."""

    epoch: int = 0
    batches: int = 0
    rows: int = 0

    @property
    def is_start(self) -> bool:
        return not (self.batches or self.rows)

    def rows_in_pass(self, shape: BatchConfig) -> int:
        return self.rows + self.batches * shape.rows_per_batch


class DataProgress:
    """What is asked on every step is kept up to date rather than worked out."""

    def __init__(self, shape: BatchConfig, promised: int | None, pass_rows: int | None = None) -> None:
        self.shape = shape
        self.promised = promised  # batches in a pass, by len()
        self.pass_rows = pass_rows
        self.measured: float | None = None  # batches in the last pass that was seen to end
        self.updates = 0
        self.window = 0  # batches of the latest fetch that had any
        self.waiting = 0  # batches whose gradients no update has used yet
        self._trained = 0  # batches of this pass that an update has used, in this run
        self._earlier_epochs = 0.0
        self._in_pass = False
        self._overstated = False
        self.epoch: float | None  # where the last update stands, as Trainer logs it; None on a stream's first pass
        self.epochs: float | None  # passes trained in this run
        self.move_to(Position())

    @property
    def position(self) -> Position:
        """After the last update."""
        return Position(self._pass, self._used, self._rows)

    def move_to(self, position: Position) -> None:
        self._pass, self._used, self._rows = position.epoch, position.batches, position.rows
        self._offset = position.rows / self.shape.rows_per_batch
        self.fetched = position.batches  # batches of this pass, counted as the position's are
        self.exhausted = False
        self.promised_in_pass = self.promised
        if position.rows and self.pass_rows is not None:
            self.promised_in_pass = self.shape.batches_for(max(self.pass_rows - position.rows, 0))
        self._settle()

    def begin_pass(self) -> None:
        if self._in_pass:
            self._earlier_epochs = self.epochs or 0.0
            self._trained = 0
            self.move_to(Position(self._pass + 1))
        self._in_pass = True

    def fetch(self, batches: int, exhausted: bool) -> None:
        self.fetched += batches
        self.window = batches or self.window
        self.exhausted = exhausted
        if exhausted and self.fetched:
            self.measured = self._offset + self.fetched
            self._overstated = self.fetched < (self.promised_in_pass or 0)
        if exhausted or self.fetched >= self._steady_until:
            self._settle()

    def update(self) -> None:
        self.updates += 1
        self._trained += self.waiting or self.fetched - self._used
        self.waiting, self._used = 0, self.fetched
        if self._used < self._steady_until:  # as at nearly every step
            self.epoch = self._pass + (self._offset + self._used) / self._length
            self.epochs = self._earlier_epochs + self._trained / self._length
        else:
            self._settle()

    def _settle(self) -> None:
        promised, so_far = self.promised_in_pass, self._offset + self.fetched
        length: float | None
        if self.exhausted:
            length = so_far
        elif promised is not None and not (self._overstated and so_far < (self.measured or 0)):
            length = self._offset + promised
        else:
            length = None if self.measured is None else max(self.measured, so_far + 1)
        # Before this many batches, the length of the pass stays as it is.
        self._length, self._steady_until = length or 0, 0 if self.exhausted or self._overstated else promised or 0
        all_fetched = self.exhausted or (promised is not None and self.fetched >= promised)
        self.pass_is_over: bool = all_fetched and self._used == self.fetched  # the last update used the last batch
        self.epoch = self._pass + (self._offset + self._used) / length if length else None
        self.epochs = self._earlier_epochs + self._trained / length if length else self._earlier_epochs or None
