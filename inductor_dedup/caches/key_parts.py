"""Makes our share of a cache key from named parts, so that a miss can be explained.

``TORCH_LOGS=+inductor_dedup`` logs each part. Compare two runs' logs to see which one changed.
"""

from __future__ import annotations

import logging
import uuid

from ..values.identities import digest

log = logging.getLogger(__name__)


def key_of(title: str, **parts: object) -> str:
    """A hash of these parts, whose reprs must be the same in every process."""
    key = digest(tuple(parts.items()))
    for name, value in parts.items():
        log.debug("key of %s [%s]: %s = %r", title, key[:8], name, value)
    return key


def never_a_hit(title: str, because: str) -> str:
    """A key that matches no other. A miss is always safe."""
    log.debug("key of %s: never a hit, because %s", title, because)
    return uuid.uuid4().hex
