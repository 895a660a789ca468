"""KungFu for TensorFlow 2 and Keras 3.

`ops` needs TensorFlow. The other modules need only Keras, on any of its back ends.
"""

from kungfu.tensorflow._host_calls._errors import original_errors

__all__ = ["original_errors"]
