"""Live weights: a trainer publishes versions of a state dict, and subscribers take the newest."""

from kungfu.weights._publisher import Publisher
from kungfu.weights._subscriber import Subscriber

__all__ = ["Publisher", "Subscriber"]
