"""A group's control connections, which tell its ranks who has left or failed, and its board."""

from kungfu.collective.membership._board import Board as Board
from kungfu.collective.membership._board import share_board as share_board
from kungfu.collective.membership._causes import Cause as Cause
from kungfu.collective.membership._causes import LastCalls as LastCalls
from kungfu.collective.membership._causes import explain_stop as explain_stop
from kungfu.collective.membership._membership import Membership as Membership
