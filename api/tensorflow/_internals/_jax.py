"""JAX's private interfaces."""

import jax

from kungfu._frameworks._probe import require_names

require_names(jax, "0.10", {"jax._src.dispatch.runtime_tokens": ["clear"]})


def forget_failed_steps() -> None:
    """Otherwise every later step would fail with the same error."""
    jax._src.dispatch.runtime_tokens.clear()
