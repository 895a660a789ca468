"""Who is in a job: one versioned record in the store, changed by compare-and-set.

There is no coordinator. Whoever has something to report states it as an *event*, runs the pure
function `decide` on the record that it read, and swaps the result in. If another was faster, it
reads again.

*Launchers* own hosts: a `kungfu-run`, or a Ray driver. A launcher offers its hosts, sends
heartbeats, reports its workers' exits, and runs exactly the workers that the record gives it. One
whose heartbeat stops loses its hosts, at the word of any other launcher.

A *fixed* job starts once all of its hosts are offered, and fails at its first loss. Its ranks
follow from its hosts, so the record does not list them, and they never read it. When one fails,
the first host's launcher finds the rank to blame, and sends `Finish` or `Restart`.

The rest is about *elastic* jobs.

*Workers* have ids that are never reused. `JobRecord.members` lists them in rank order, and each new
list has the next `version`. Routers refuse peers of another version. A worker goes through:

    QUEUED --> STARTING --> READY --> MEMBER --> DETACHED (exits by itself)
    (its slot  (imports)    (waits)      |
     is taken)     `-----------`---------`-----> DISMISSED (its launcher ends it)

The job's first workers are members from the start. Later ones start only because somebody asked,
and those of one request enter together, after the survivors.

A version ends in one of two ways:

- *Planned.* `JobRecord.has_planned_change`: joiners are ready, or members should leave. Members
  watch the record in the background, agree at a commit that one has seen it, and send `Committed`.
- *Broken.* A launcher reports that a member died, or a member whom it lost. The first report
  ends the version, and the members drop what they were doing. Later reports are stale, which is why
  a member reports before it closes its connections: nobody is blamed for giving up.

Members of the new version then swap addresses through the store, and take the newest snapshot that
any of them holds. The last holder of the state never leaves before it has handed it on.

A member that raises says so before it ends. The job goes on without it, unless the error is one
that fewer workers would not mend, or has ended a member before.

A partition cannot yield two jobs. A new version exists only once it is in the store, a worker that
is not in it stops, and a member commits only while it has heard from the store within
`JobPolicy.lease`, which is shorter than the silence that costs a host its place.
"""

from kungfu.cluster.membership._decision import decide as decide
from kungfu.cluster.membership._events import Assign as Assign
from kungfu.cluster.membership._events import Checkpointed as Checkpointed
from kungfu.cluster.membership._events import Committed as Committed
from kungfu.cluster.membership._events import Drain as Drain
from kungfu.cluster.membership._events import Event as Event
from kungfu.cluster.membership._events import Exited as Exited
from kungfu.cluster.membership._events import Finish as Finish
from kungfu.cluster.membership._events import Offer as Offer
from kungfu.cluster.membership._events import PhaseChanged as PhaseChanged
from kungfu.cluster.membership._events import Raised as Raised
from kungfu.cluster.membership._events import Ready as Ready
from kungfu.cluster.membership._events import RefusedError as RefusedError
from kungfu.cluster.membership._events import Resize as Resize
from kungfu.cluster.membership._events import Restart as Restart
from kungfu.cluster.membership._events import Saved as Saved
from kungfu.cluster.membership._events import Stop as Stop
from kungfu.cluster.membership._events import Synced as Synced
from kungfu.cluster.membership._events import VersionFailed as VersionFailed
from kungfu.cluster.membership._events import Withdraw as Withdraw
from kungfu.cluster.membership._exits import blame as blame
from kungfu.cluster.membership._exits import describe_status as describe_status
from kungfu.cluster.membership._exits import shell_status as shell_status
from kungfu.cluster.membership._member_client import MemberClient as MemberClient
from kungfu.cluster.membership._record import MAX_ELASTIC_WORKERS as MAX_ELASTIC_WORKERS
from kungfu.cluster.membership._record import CheckpointEntry as CheckpointEntry
from kungfu.cluster.membership._record import ErrorReport as ErrorReport
from kungfu.cluster.membership._record import HostOffer as HostOffer
from kungfu.cluster.membership._record import JobPolicy as JobPolicy
from kungfu.cluster.membership._record import JobRecord as JobRecord
from kungfu.cluster.membership._record import Outcome as Outcome
from kungfu.cluster.membership._record import WorkerEntry as WorkerEntry
from kungfu.cluster.membership._record import WorkerStatus as WorkerStatus
from kungfu.cluster.membership._record_store import RECORD_KEY as RECORD_KEY
from kungfu.cluster.membership._record_store import WORKER_VARIABLE as WORKER_VARIABLE
from kungfu.cluster.membership._record_store import RecordStore as RecordStore
from kungfu.cluster.membership._watcher import RecordWatcher as RecordWatcher
