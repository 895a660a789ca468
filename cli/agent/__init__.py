"""The agent, which runs one host's workers for the launcher, on this machine or behind ssh.

All but `_source` is sent to each host as source. It runs on whatever Python 3.8 or later is there,
with the standard library alone.
"""

from kungfu.cli.agent._frames import GREETING, FrameDecoder, encode, to_wire
from kungfu.cli.agent._host import interface_addresses
from kungfu.cli.agent._source import BOOTSTRAP, agent_source

__all__ = [
    "BOOTSTRAP",
    "GREETING",
    "FrameDecoder",
    "agent_source",
    "encode",
    "interface_addresses",
    "to_wire",
]
