"""The errors that Observatory raises on purpose. Any other fault of ours stays out of training."""


class OwnError(Exception):
    """One whose text we wrote, and so may show. A traceback leaves out the error that was being handled."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        self.__suppress_context__ = True


class BadValue(OwnError, ValueError):
    """Says what was expected, for whoever knows the name of the setting."""


class ObservatoryError(OwnError):
    """Base of the errors below."""


class SettingsError(ObservatoryError, ValueError, TypeError):
    """A setting has an unknown name or a value that cannot be used."""


class RecordError(ObservatoryError):
    """A run record is missing or cannot be read."""


class CheckpointError(ObservatoryError, ValueError):
    """There is no whole checkpoint to resume from."""


class PlacementError(ObservatoryError, RuntimeError):
    """Weights are somewhere, or too large for somewhere, so that the work cannot be done right."""


class NonFiniteError(ObservatoryError, FloatingPointError):
    """The gradients stayed non-finite, so the run was stopped."""
