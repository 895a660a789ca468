"""The shapes of real models' gradients, in the order of their parameters, and --train's model."""

from collections.abc import Callable

Shape = tuple[int, ...]


def resnet50() -> list[Shape]:
    def normalised_convolution(inputs: int, outputs: int, kernel: int) -> list[Shape]:
        return [(outputs, inputs, kernel, kernel), (outputs,), (outputs,)]

    shapes = normalised_convolution(3, 64, 7)
    channels = 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += normalised_convolution(channels, width, 1)
            shapes += normalised_convolution(width, width, 3)
            shapes += normalised_convolution(width, 4 * width, 1)
            if block == 0:  # the shortcut, which changes the number of channels
                shapes += normalised_convolution(channels, 4 * width, 1)
            channels = 4 * width
    return [*shapes, (1000, channels), (1000,)]


MODELS: dict[str, Callable[[], list[Shape]]] = {"resnet50": resnet50}

# The model of --train is a stack of square linear layers.
TRAINED_LAYERS = 24
TRAINED_BATCH = 8
_WIDTH_STEP = 16  # a cache line of float32


def trained_width(parameters: int) -> int:
    """The width that comes close to this many parameters."""
    width: float = (parameters / TRAINED_LAYERS) ** 0.5
    return max(1, round(width / _WIDTH_STEP)) * _WIDTH_STEP


def trained_parameters(width: int) -> int:
    return TRAINED_LAYERS * (width + 1) * width
