"""Has Python look for cyclic garbage less often during a cold start's work.

A compiler makes millions of objects that live for a moment. By default Python looks for cycles
after every few hundred, and moves those that are still alive towards its oldest generation. That
brings on collections of the whole heap, which take up to a second each beside a large model.
With longer between collections, most objects are gone before one sees them.

Torch 2.15 only puts off the collections of the whole heap until a frame's compile has ended.
"""

from __future__ import annotations

import gc
import threading

from .forking import Lock, reset_in_children

THRESHOLD = 50_000  # of the youngest generation


class FewerCollections:
    """A ``with`` block that may be nested, and entered by several threads at once.

    The threshold belongs to the whole process, so the last block to end puts it back.
    One that is higher already, or 0 for no collections, or set meanwhile, is the program's to keep.
    """

    def __init__(self) -> None:
        self._lock = Lock()
        self._threads: list[int] = []  # one for each open block
        self._before: int | None = None
        reset_in_children(self)

    def __enter__(self) -> None:
        with self._lock:
            young = gc.get_threshold()[0]
            if not self._threads and 0 < young < THRESHOLD:
                self._before = young
                gc.set_threshold(THRESHOLD)
            self._threads.append(threading.get_ident())

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._threads.remove(threading.get_ident())
            self._restore_if_last()

    def after_fork(self) -> None:
        self._threads = [each for each in self._threads if each == threading.get_ident()]
        self._restore_if_last()

    def _restore_if_last(self) -> None:
        if not self._threads and self._before is not None:
            if gc.get_threshold()[0] == THRESHOLD:
                gc.set_threshold(self._before)
            self._before = None
