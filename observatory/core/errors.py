"""The errors that Observatory raises on purpose. Any other fault of ours stays out of training."""


class OwnError(Exception):
    """One whose text we wrote, and so may show. A traceback leaves out the error that was being handled."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        self.__suppress_context__ = True


class BadValue(OwnError, ValueError):
    """Says what was expected, for whoever knows the name of the setting."""


class ObservatoryError(OwnError):
    """Base class of the errors that Observatory raises on purpose. The message says what to change.

    Example:
        ```python
        try:
            trainer.train()
        except observatory.ObservatoryError as error:
            print(error)
        ```
    """


class SettingsError(ObservatoryError, ValueError, TypeError):
    """A setting has an unknown name or a value that cannot be used.

    Example:
        ```python
        try:
            observatory.ObservatoryCallback(max_skips=-1)
        except observatory.SettingsError as error:
            print(error)
        ```
    """


class RecordError(ObservatoryError):
    """A run record is missing or cannot be read.

    Example:
        ```python
        try:
            observatory.show("runs/missing")
        except observatory.RecordError as error:
            print(error)
        ```
    """


class CheckpointError(ObservatoryError, ValueError):
    """There is no complete checkpoint to resume from.

    Example:
        ```python
        try:
            trainer.train(resume_from_checkpoint=True)
        except observatory.CheckpointError as error:
            print(error)
        ```
    """


class PlacementError(ObservatoryError, RuntimeError):
    """The weights do not fit the device and cannot be offloaded, or are on `meta` when they are needed.

    Example:
        ```python
        try:
            trainer.train()
        except observatory.PlacementError as error:
            print(error)
        ```
    """


class NonFiniteError(ObservatoryError, FloatingPointError):
    """The gradients stayed non-finite, so the run was stopped after `max_skips` skipped updates in a row.

    Example:
        ```python
        try:
            trainer.train()
        except observatory.NonFiniteError as error:
            print(error)
        ```
    """
