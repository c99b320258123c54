"""The two ordinary reasons for tracing a frame. Neither is a fault, and the report shows both."""


class CannotKeepError(Exception):
    """The frame's trace depends on something that a later process could not check."""


class ChangedError(Exception):
    """A stored trace does not fit this frame."""
