import pytest

from kungfu.cluster.membership import blame

HOSTS = ["a", "a", "b", "b"]


@pytest.mark.parametrize(
    ("first", "exits", "lost", "status", "message"),
    [
        (1, {1: 3}, {}, 3, "rank 1 on a exited with status 3"),
        (1, {1: -11, 0: 1}, {0: [1]}, 139, "rank 1 on a was killed by SIGSEGV"),
        (0, {0: 1, 2: 7}, {0: [2]}, 7, "rank 2 on b exited with status 7, and rank 0 failed"),
        (0, {0: 1, 1: 1, 3: -9}, {0: [1], 1: [3]}, 137, "rank 3 on b was killed by SIGKILL"),
        (0, {0: 1, 2: 0}, {0: [2]}, 1, "rank 2 on b exited with status 0 while others needed it"),
        (0, {0: 1, 1: 0, 2: 5}, {0: [1, 2]}, 5, "rank 2 on b exited with status 5"),
        # A rank that we stopped ourselves has no say.
        (0, {0: 4}, {0: [2], 2: [3]}, 4, "rank 2 on b was lost, so rank 0 exited with status 4"),
        # Across a cut link, each side has lost the other.
        (0, {0: 1, 2: 1}, {0: [2], 2: [0]}, 1, "rank 0 on a exited with status 1"),
    ],
)
def test_blame(first, exits, lost, status, message):
    verdict = blame(first, exits, lost, HOSTS)
    assert verdict.status == status
    assert verdict.reason.startswith(message)
