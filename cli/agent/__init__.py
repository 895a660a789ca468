"""The agent, which runs one host's workers for the launcher, on this machine or behind ssh.

All but `_source` is sent to each host as source. It runs on whatever Python 3.8 or later is there,
with the standard library alone.
"""

from kungfu.cli.agent._frames import GREETING as GREETING
from kungfu.cli.agent._frames import FrameDecoder as FrameDecoder
from kungfu.cli.agent._frames import encode as encode
from kungfu.cli.agent._frames import to_wire as to_wire
from kungfu.cli.agent._host import WELL_KNOWN_VARIABLES as WELL_KNOWN_VARIABLES
from kungfu.cli.agent._host import interface_addresses as interface_addresses
from kungfu.cli.agent._limits import explain_limit as explain_limit
from kungfu.cli.agent._source import BOOTSTRAP as BOOTSTRAP
from kungfu.cli.agent._source import agent_source as agent_source
