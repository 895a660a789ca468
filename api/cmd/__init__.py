"""KungFu's ways to launch a job from Python, and to tell `-auto-recover` how it is going."""

from kungfu.cluster.rendezvous import report_progress
from kungfu.cmd._multiprocess import launch_multiprocess

__all__ = [
    "launch_multiprocess",
    "monitor_batch_begin",
    "monitor_batch_end",
    "monitor_epoch_end",
    "monitor_train_end",
    "run",
]


def run() -> None:
    """Runs `kungfu-run` with the arguments in `sys.argv`. Exits with its status if it fails."""
    from importlib import metadata

    # The launcher is a layer above this one, so it is found as the installed command is.
    main = metadata.distribution("kungfu-collective").entry_points["kungfu-run"].load()
    if status := main():
        raise SystemExit(status)


def monitor_batch_begin() -> None:
    """Opens a batch. Under `-auto-recover`, one that stays open too long restarts the job."""
    report_progress("begin")


def monitor_batch_end() -> None:
    """Closes the batch."""
    report_progress("end")


def monitor_epoch_end() -> None:
    """Counts an epoch that a restart need not repeat. Call it after saving a checkpoint."""
    report_progress("epoch")


def monitor_train_end() -> None:
    """Says that this rank has finished training."""
    report_progress("trainend")
