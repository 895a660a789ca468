"""The launcher of an elastic job: an agent of the record in `kungfu.cluster.membership`."""
