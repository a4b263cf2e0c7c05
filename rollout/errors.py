"""The errors that the library raises. Every layer may import this module."""


class RolloutError(Exception):
    """Base of every error that the library raises on purpose."""


class RequestError(RolloutError, ValueError):
    """A prompt, a sampling setting or another argument of a call is invalid."""


class ModelError(RolloutError, ValueError):
    """The model cannot be loaded, or cannot run with the given engine options."""


class WeightError(RolloutError, ValueError):
    """A weight update does not fit the model."""


class EngineStateError(RolloutError, RuntimeError):
    """The engine cannot do this now. The message names the call that mends it."""


class TransferError(RolloutError, RuntimeError):
    """The other process of a weight transfer failed, refused or stopped answering."""
