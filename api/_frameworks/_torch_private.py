"""Every use of PyTorch's private interfaces. Unlike its neighbours, this module imports torch.

Something that has no substitute comes from `require`, which fails clearly on a version that lacks
it. Something that only makes training faster has a slower fallback.
"""

from functools import reduce
from typing import Any

import torch


def require(path: str, purpose: str) -> Any:
    """The attribute of `torch` at that dotted path, which is needed to do `purpose`."""
    try:
        return reduce(getattr, path.split("."), torch)
    except AttributeError:
        raise ImportError(
            f"KungFu needs torch.{path} to {purpose}, and PyTorch {torch.__version__} lacks it. "
            "Install PyTorch 2.13, with which KungFu is tested."
        ) from None


BatchNormBase = require("nn.modules.batchnorm._BatchNorm", "recognize batch norms")
# How often a tensor has been written in place. Writes through `.data` and NumPy are not counted.
version_of = require("Tensor._version", "notice writes to a tensor").__get__
# Unlike the public methods, these take a sparse tensor that is not coalesced.
sparse_indices = require("Tensor._indices", "read sparse tensors")
sparse_values = require("Tensor._values", "read sparse tensors")
