"""How a group's ranks meet, and learn of each other's departure, apart from any call."""

from kungfu.collective.membership._board import Board, share_board
from kungfu.collective.membership._causes import Cause, LastCalls, explain
from kungfu.collective.membership._membership import Membership

__all__ = ["Board", "Cause", "LastCalls", "Membership", "explain", "share_board"]
