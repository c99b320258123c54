"""What ``TRITON_REMOTE_CACHE_BACKEND`` names while the plug-in is installed."""

from ..mends.triton_redis import Backend

__all__ = ["Backend"]
