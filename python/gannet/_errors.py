"""The exceptions of the native part, beside `OSError` and `MemoryError`."""


class GannetError(RuntimeError):
    """A failure, with the op that met it and its cause."""


class OutOfRangeError(GannetError, IndexError):
    """An index is out of range. PyTorch has an `IndexError` for that in some ops, and a `RuntimeError` in others."""
