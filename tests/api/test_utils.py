"""kungfu.utils."""

import pytest

from kungfu.utils import EMA


@pytest.mark.parametrize("sign", [1, -1])
def test_the_average_starts_at_the_first_value_and_clamps_the_rest(sign):
    plain, capped = EMA(0.75), EMA(0.75, scale_cap=2)
    assert [plain.update(sign * x) for x in (8, 40, 0)] == [sign * 8, sign * 16, sign * 12]
    assert [capped.update(sign * x) for x in (8, 40, 0)] == [sign * 8, sign * 10, sign * 8.75]
    assert capped.get() == sign * 8.75
    capped.reset()
    assert capped.get() is None
    assert [capped.update(x) for x in (0, 4)] == [0, 1]


@pytest.mark.parametrize("arguments", [(1.5,), (float("nan"),), (0.5, 0.5)])
def test_senseless_arguments_are_refused(arguments):
    with pytest.raises(ValueError, match="but must be"):
        EMA(*arguments)
