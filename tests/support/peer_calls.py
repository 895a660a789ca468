"""A group's peer-to-peer calls with no group around them."""

from kungfu.collective.p2p import PeerCalls


class AwaitedCalls:
    """Each method checks its arguments at once, and returns a coroutine."""

    def __init__(self, *arguments):
        self.calls = PeerCalls(*arguments)
        self.on_control = self.calls.on_control

    def __getattr__(self, name):
        return lambda *args, **options: getattr(self.calls, name)(*args, **options).run_on_loop()

    async def close(self):
        self.calls.close()
