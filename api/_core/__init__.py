"""The process's session and groups, as the front ends use them."""

from kungfu._core._current import own_arena as own_arena
from kungfu._core._exit import closing_timeout as closing_timeout
from kungfu._core._exit import leave_at_exit as leave_at_exit
from kungfu._core._exit_status import is_raising as is_raising
from kungfu._core._flat_arrays import Flat as Flat
from kungfu._core._flat_arrays import check_flat as check_flat
from kungfu._core._group import Group as Group
from kungfu._core._group import NonMemberGroup as NonMemberGroup
from kungfu._core._group import core_of as core_of
from kungfu._core._group import session_of as session_of
from kungfu._core._loop import LoopThread as LoopThread
from kungfu._core._purposes import ObjectIdentity as ObjectIdentity
from kungfu._core._purposes import calls_for as calls_for
from kungfu._core._purposes import reset_numbering as reset_numbering
from kungfu._core._replicas import Replica as Replica
from kungfu._core._replicas import check_stamp as check_stamp
from kungfu._core._replicas import stamp as stamp
from kungfu._core._session import Session as Session
from kungfu._core._session import collective_bytes as collective_bytes
from kungfu._core._world import check_group as check_group
from kungfu._core._world import current_world as current_world
from kungfu._core._world import join_world as join_world
from kungfu._core._world import last_world as last_world
from kungfu._core._world import resolve_group as resolve_group
from kungfu.collective.handle import Handle as Handle
