"""Who is in an elastic job: one versioned record in the store, changed by compare-and-set.

There is no coordinator. Whoever has news states it as an *event*, runs the pure function `decide`
on the record that it read, and swaps the result in. If another was faster, it reads again.

*Agents* own hosts: a `kungfu-run`, or a Ray driver. An agent offers its hosts, beats, reports its
workers' exits, and runs exactly the workers that the record gives it. One whose beat stops loses
its hosts, at the word of any other agent.

*Workers* have ids that are never reused. `Record.members` lists them in rank order, and each new
list has the next `version`. Routers refuse peers of another version. A worker goes through:

    QUEUED --> STARTING --> READY --> MEMBER --> DETACHED (exits by itself)
    (its slot  (imports)    (waits)      |
     is taken)     `-----------`---------`-----> DISMISSED (its agent ends it)

The job's first workers are members from the start. Later ones start only because somebody asked,
and those of one request enter together, after the survivors.

A version ends in one of two ways:

- *Planned.* `Record.has_plan` says that joiners are ready or members should leave. Members watch
  the record in the background, agree at a commit that one of them has seen this, and send `Commit`.
- *Broken.* An agent reports that a member died, or a member reports whom it lost. The first report
  ends the version, and the members drop what they were doing. Later reports are stale, which is why
  a member reports before it closes its connections: nobody is blamed for giving up.

Members of the new version then swap addresses through the store, and take the newest snapshot that
any of them holds. The last holder of the state never leaves before it has handed it on.

A member that raises says so before it ends. The job goes on without it, unless the error is one
that fewer workers would not mend, or has ended a member before.

A partition cannot yield two jobs. A new version exists only once it is in the store, a worker that
is not in it stops, and a member commits only while it has heard from the store within
`Policy.lease`, which is shorter than the silence that costs a host its place.
"""

from kungfu.cluster.membership._changes import count
from kungfu.cluster.membership._decision import Decision, decide
from kungfu.cluster.membership._events import (
    Broke,
    Checkpointed,
    Commit,
    Drain,
    Event,
    Exited,
    Finish,
    Offer,
    Phase,
    Place,
    Raised,
    Ready,
    RefusedError,
    Resize,
    Saved,
    Stop,
    Synced,
    Withdraw,
)
from kungfu.cluster.membership._member import Member
from kungfu.cluster.membership._record import (
    MOST_WORKERS,
    Checkpoint,
    Error,
    HostOffer,
    Outcome,
    Policy,
    Record,
    Status,
    Worker,
)
from kungfu.cluster.membership._registry import RECORD, WORKER_VARIABLE, Registry
from kungfu.cluster.membership._watch import Watch

__all__ = [
    "MOST_WORKERS",
    "RECORD",
    "WORKER_VARIABLE",
    "Broke",
    "Checkpoint",
    "Checkpointed",
    "Commit",
    "Decision",
    "Drain",
    "Error",
    "Event",
    "Exited",
    "Finish",
    "HostOffer",
    "Member",
    "Offer",
    "Outcome",
    "Phase",
    "Place",
    "Policy",
    "Raised",
    "Ready",
    "Record",
    "RefusedError",
    "Registry",
    "Resize",
    "Saved",
    "Status",
    "Stop",
    "Synced",
    "Watch",
    "Withdraw",
    "Worker",
    "count",
    "decide",
]
