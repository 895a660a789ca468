"""A parameter server on the router alone: no launcher, no ranks, no collectives.

    python examples/parameter_server.py

Three worker processes fit a linear model, each on data of its own. A worker pushes a gradient and
gets the newest weights back, without waiting for the others. Training goes on if a worker dies.
"""

import asyncio
import sys

import numpy as np

from kungfu.transport import Router

TRUE_WEIGHTS = np.array([2.0, -3.0, 0.5, 1.0])


async def work(server: str) -> None:
    random, gradient = np.random.default_rng(), np.zeros(4)
    async with Router(timeout=60) as router:
        for _ in range(200):
            weights = await router.call(server, "push", gradient)
            inputs = random.normal(size=(32, 4))
            targets = inputs @ TRUE_WEIGHTS + random.normal(scale=0.01, size=32)
            gradient = inputs.T @ (inputs @ weights - targets) / len(inputs)


async def serve() -> None:
    weights = np.zeros(4)

    def push(worker: str, gradient: np.ndarray) -> np.ndarray:
        nonlocal weights
        # A new array, since a reply is sent from where it lies.
        weights = weights - 0.05 * gradient
        return weights

    async with Router() as router:
        router.serve("push", push)
        router.on_peer(print)
        command = sys.executable, __file__, router.address
        for worker in [await asyncio.create_subprocess_exec(*command) for _ in range(3)]:
            await worker.wait()
    print(f"learned weights: {weights.round(3).tolist()}")


if __name__ == "__main__":
    asyncio.run(work(sys.argv[1]) if sys.argv[1:] else serve())
