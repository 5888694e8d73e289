"""An independent count of batches, updates and passes."""

from dataclasses import dataclass, replace

from observatory.accounting.plan import Shape


@dataclass(frozen=True)
class Position:
    """A place in the data: in pass `epoch`, past `rows` rows taken in another shape and then `batches` batches."""

    epoch: int = 0
    batches: int = 0
    rows: int = 0

    @property
    def is_start(self) -> bool:
        return not (self.batches or self.rows)

    def rows_in_pass(self, shape: Shape) -> int:
        return self.rows + self.batches * shape.rows_per_batch


class Ledger:
    def __init__(self, shape: Shape, promised: int | None, dataset_rows: int | None = None) -> None:
        self.shape = shape
        self.promised = promised  # batches in a pass, by len()
        self.dataset_rows = dataset_rows
        self.measured: float | None = None  # batches in the last pass that was seen to end
        self.updates = 0
        self.position = Position()  # after the last update
        self.fetched = 0  # batches of this pass, counted as the position's are
        self.exhausted = False
        self.window = 0  # batches of the latest fetch that had any
        self._waiting = 0  # batches whose gradients no update has used yet
        self._trained = 0  # batches of this pass that an update has used, in this run
        self._earlier_epochs = 0.0
        self._in_pass = False
        self._overstated = False

    def move_to(self, position: Position) -> None:
        self.position, self.fetched, self.exhausted = position, position.batches, False

    def begin_pass(self) -> None:
        if self._in_pass:
            self._earlier_epochs = self.epochs or 0.0
            self._trained = 0
            self.move_to(Position(self.position.epoch + 1))
        self._in_pass = True

    def fetch(self, batches: int, exhausted: bool) -> None:
        self.fetched += batches
        self.window = batches or self.window
        self.exhausted = exhausted
        if exhausted and self.fetched:
            self.measured = self._offset + self.fetched
            self._overstated = self.fetched < (self.promised_in_pass or 0)

    def train(self) -> None:
        self._waiting += 1

    def update(self) -> None:
        self.updates += 1
        self._trained += self._waiting
        self._waiting = 0
        self.position = replace(self.position, batches=self.fetched)

    @property
    def promised_in_pass(self) -> int | None:
        if self.position.rows and self.dataset_rows is not None:
            return self.shape.batches_for(max(self.dataset_rows - self.position.rows, 0))
        return self.promised

    @property
    def pass_is_over(self) -> bool:
        """Whether the last update used the last batch of the pass."""
        promised = self.promised_in_pass
        all_fetched = self.exhausted or (promised is not None and self.fetched >= promised)
        return all_fetched and self.position.batches == self.fetched

    @property
    def epoch(self) -> float | None:
        """Where the last update stands, as Trainer logs it. None while the length of a stream is unknown."""
        length = self._pass_length
        return self.position.epoch + (self._offset + self.position.batches) / length if length else None

    @property
    def epochs(self) -> float | None:
        """Passes trained in this run."""
        length = self._pass_length
        return self._earlier_epochs + self._trained / length if length else self._earlier_epochs or None

    @property
    def _offset(self) -> float:
        return self.position.rows / self.shape.rows_per_batch

    @property
    def _pass_length(self) -> float | None:
        so_far = self._offset + self.fetched
        if self.exhausted:
            return so_far
        promised = self.promised_in_pass
        if promised is not None and not (self._overstated and so_far < (self.measured or 0)):
            return self._offset + promised
        return None if self.measured is None else max(self.measured, so_far + 1)
