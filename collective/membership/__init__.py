"""A group's control connections, which tell its ranks who has left or failed, and its board."""

from kungfu.collective.membership._board import Board, share_board
from kungfu.collective.membership._causes import Cause, LastCalls, explain_stop
from kungfu.collective.membership._membership import Membership

__all__ = ["Board", "Cause", "LastCalls", "Membership", "explain_stop", "share_board"]
