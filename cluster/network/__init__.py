"""Sockets outside the router: a blocking client, and small servers.

`http` has its own export list, since h11 is slow to import and few processes need it.
"""

from kungfu.cluster.network._sockets import is_other_user as is_other_user
