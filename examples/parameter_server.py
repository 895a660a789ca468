"""A parameter server on the router alone: no launcher, no ranks, no collectives.

    python examples/parameter_server.py

Three worker processes fit a linear model, each on data of its own. A worker pushes a gradient and
gets the newest weights back, without waiting for the others. Training goes on if a worker dies.
"""

import asyncio
import os
import secrets
import sys

import numpy as np
import uvloop

from kungfu.transport import Kind, PeerGoneError, Router

TRUE_WEIGHTS = np.array([2.0, -3.0, 0.5, 1.0])
WORKERS = 3
STEPS = 200
LEARNING_RATE = 0.05


async def work(server: str, secret: bytes, seed: int) -> None:
    random = np.random.default_rng(seed)
    weights = np.empty_like(TRUE_WEIGHTS)
    async with Router("127.0.0.1:0", secret=secret, timeout=60) as router:
        await router.send(server, "hello", b"", kind=Kind.CONTROL)
        for _ in range(STEPS):
            await router.recv(server, "weights", into=weights)
            inputs = random.normal(size=(32, len(weights)))
            targets = inputs @ TRUE_WEIGHTS + random.normal(scale=0.01, size=32)
            gradient = inputs.T @ (inputs @ weights - targets) / len(inputs)
            await router.send(server, "gradient", gradient)


async def serve_one_worker(router: Router, weights: np.ndarray) -> None:
    worker, _ = await router.recv_any("hello", kind=Kind.CONTROL)
    gradient = np.empty_like(weights)
    steps = 0
    try:
        while True:
            # A copy, because other workers change the weights while this send waits.
            await router.send(worker, "weights", weights.copy())
            await router.recv(worker, "gradient", into=gradient)
            weights -= LEARNING_RATE * gradient
            steps += 1
    except PeerGoneError as error:
        print(f"after {steps} steps, {error}")


async def serve() -> None:
    secret = secrets.token_hex()
    weights = np.zeros_like(TRUE_WEIGHTS)
    async with Router("127.0.0.1:0", secret=secret.encode(), timeout=60) as router:
        # In the environment, because any user of the machine can read a command line.
        environment = os.environ | {"SERVER_SECRET": secret}
        workers = [
            await asyncio.create_subprocess_exec(
                sys.executable, __file__, router.address, str(seed), env=environment
            )
            for seed in range(WORKERS)
        ]
        await asyncio.gather(*(serve_one_worker(router, weights) for _ in workers))
    await asyncio.gather(*(worker.wait() for worker in workers))
    print(f"learned weights: {weights.round(3).tolist()}")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        uvloop.run(serve())
    else:
        uvloop.run(work(sys.argv[1], os.environ["SERVER_SECRET"].encode(), int(sys.argv[2])))
