"""The only code that patches torch or knows how its releases differ.

Each module looks up what it needs when a stage is attached, never on import, and raises
``UnsupportedTorchError`` if that is missing or has another shape.
"""
