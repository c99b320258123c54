"""Plain-text tables."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

_WIDEST = 400  # a longer cell sticks out, so that it does not pad every other row


def printable(value: object) -> str:
    """``value`` as one line of text, with control characters spelt out."""
    text = str(value)
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    )


def table(
    header: Sequence[str], rows: Iterable[Sequence[object]], right: Container[int] = ()
) -> str:
    """Columns two spaces apart, aligned left but for those whose index is in ``right``."""
    cells = [list(header), *([printable(cell) for cell in row] for row in rows)]
    widths = [min(max(map(len, column)), _WIDEST) for column in zip(*cells, strict=True)]
    layout = "  ".join(
        f"{{:{'>' if i in right else '<'}{width}}}" for i, width in enumerate(widths)
    )
    return "\n".join(layout.format(*row).rstrip() for row in cells)
