"""Other launchers' flags that we do not take, each with the reason or with our equivalent."""

_HOROVODRUN = {
    "config-file": "give its settings as flags",
    "mpi-args binding-args": "no MPI is involved. Use -x for variables, and -affinity for binding",
    "jsrun": "hosts are reached over ssh. Under LSF, write -hostfile $LSB_DJOB_HOSTFILE",
    "check-build cb": "every installation has every feature. Leave it out",
}
_TORCHRUN = {
    "nproc-per-node": "write -np N for the workers in all, and -H HOST:SLOTS,... for several hosts",
    "nnodes": "list the hosts with -H or -hostfile. For a range, use -min-np and -max-np",
    "node-rank": "give every host the same -H, and each its own name with -self",
    "master-addr": "rank 0 runs on the first host of -H, and workers get it as MASTER_ADDR",
    "master-port": "workers get a free one. To choose it, write -x MASTER_PORT=PORT",
    "local-addr": "workers talk at their host's name in -H, or on -network-interfaces",
    "rdzv-backend rdzv-endpoint": "write -rendezvous tcp://HOST:PORT, or a redis:// or etcd:// URL",
    "rdzv-id": "write -job-id NAME",
    "rdzv-conf": "for its timeouts, use -start-timeout and -elastic-timeout",
    "standalone": "that is the default without -H. Leave it out, and write -np N",
    "m module": "name the interpreter, as in: -np 2 python -m MODULE",
    "no-python run-path start-method use-env": (
        "the program runs as it is written, as in: -np 2 python train.py. Leave it out"
    ),
    "r redirects t tee logs-specs": "-logdir writes output to files, and -v=false hides it",
    "local-ranks-filter duplicate-stdout-filters duplicate-stderr-filters": (
        "each line names its rank, and -logdir gives each rank files of its own"
    ),
    "event-log-handler": "-logfile keeps the launcher's own messages",
    "monitor-interval": "a worker's exit is seen at once. Leave it out",
    "role": "all workers have one role. To name it, write -x ROLE_NAME=NAME",
    "numa-binding": "write -affinity",
    "signals-to-handle": "SIGUSR1 and SIGUSR2 are passed on, and the others stop the job",
    "virtual-local-rank": "each worker already sees only its own GPU, unless -allow-nvlink is on",
}
_MPIRUN = {
    "npernode ppn map-by": "workers fill the slots of -H HOST:SLOTS,... in order",
    "bind-to": "write -affinity, or leave it out for no binding",
    "mca oversubscribe allow-run-as-root": "no MPI is involved. Leave it out",
}

REFUSED = {
    name: reason
    for names, reason in (_HOROVODRUN | _TORCHRUN | _MPIRUN).items()
    for name in names.split()
}
