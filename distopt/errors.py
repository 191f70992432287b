"""The errors that distopt raises. Each message names the cause and ends with the remedy."""


class DistoptError(RuntimeError):
    """Base of every error that distopt raises itself."""


class StrategyError(DistoptError):
    """A strategy is invalid or cannot be applied, or the ranks disagree about what to run."""


class CommunicationError(DistoptError):
    """A peer died or did not answer in time."""


class CheckpointError(DistoptError):
    """Saved state cannot be written, read or fitted to this model and optimizer."""
