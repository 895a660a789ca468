"""A learner that publishes its policy, and actors that join late and get killed.

    python examples/actor_learner.py

An actor sees a point and guesses which of its coordinates is the largest. It plays with the newest
policy that has reached it, and hands its games to the learner, which takes a policy-gradient step.
"""

import asyncio
import contextlib
import sys

import numpy as np

from kungfu.transport import PeerGoneError, Router
from kungfu.weights import Publisher, Subscriber

ACTIONS, GAMES, STEPS_PER_STAGE = 4, 64, 150


def chances(policy: dict, points: np.ndarray) -> np.ndarray:
    scores = np.exp(points @ policy["weights"])
    return scores / scores.sum(axis=1, keepdims=True)


async def act(learner: str, publisher: str) -> None:
    random, policy = np.random.default_rng(), {}
    async with Router(timeout=60) as router:
        with Subscriber(publisher) as subscriber, contextlib.suppress(PeerGoneError):
            print(
                f"an actor starts from version {subscriber.update(policy, timeout=60)}", flush=True
            )
            while True:
                subscriber.poll(policy)
                points = random.normal(size=(GAMES, ACTIONS))
                actions = random.multinomial(1, chances(policy, points))
                rewards = actions.argmax(axis=1) == points.argmax(axis=1)
                await router.call(learner, "games", [points, actions, rewards])


async def learn() -> None:
    policy, steps = {"weights": np.zeros((ACTIONS, ACTIONS))}, asyncio.Queue()

    def take_step(actor: str, games: list[np.ndarray]) -> None:
        points, actions, rewards = games
        advantages = (rewards - rewards.mean())[:, None]
        policy["weights"] += points.T @ (advantages * (actions - chances(policy, points))) / GAMES
        publisher.publish(policy)
        steps.put_nowait((actor, rewards.mean()))

    with Publisher() as publisher:
        publisher.publish(policy)
        async with Router() as router, asyncio.timeout(100):
            router.serve("games", take_step)
            router.on_peer(lambda actor, event: print(actor, event, flush=True))
            command, actors, known = (sys.executable, __file__, router.address), [], set()
            for stage in range(1, 4):
                actors.append(await asyncio.create_subprocess_exec(*command, publisher.address))
                if stage == 3:
                    actors[0].kill()
                rewards = []
                while len(rewards) < STEPS_PER_STAGE or len(known) < stage:
                    actor, reward = await steps.get()
                    known.add(actor), rewards.append(reward)
                print(f"stage {stage}: {np.mean(rewards[-50:]):.0%} of guesses right", flush=True)
    print("exit statuses:", [await actor.wait() for actor in actors])


if __name__ == "__main__":
    asyncio.run(act(*sys.argv[1:]) if sys.argv[1:] else learn())
