"""The errors and the warning that users can catch."""


class SettingsError(ValueError):
    """An argument of ``install()`` or an ``INDUCTOR_DEDUP*`` variable has a bad value."""


class UnsupportedTorchError(RuntimeError):
    """Something that a stage hooks into is missing from this torch, or has another shape."""


class MissingRecordError(RuntimeError):
    """``records="pin"`` is set, and the store has no winner for a kernel."""


class MiscompileWarning(RuntimeWarning):
    """A launch, or its frame, was left to eager because a compiled graph could get it wrong."""


class FallbackWarning(RuntimeWarning):
    """A stage has left its work to stock PyTorch."""
