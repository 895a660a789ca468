"""`--device cuda`: which GPUs the ranks have, and which path our calls take on them."""

from kungfu.bench.errors import BenchUsageError, pip_command, require_package
from kungfu.bench.launching import TORCH_NCCL, BenchJob, HostLayout
from kungfu.bench.modes._run import BenchRun
from kungfu.bench.timing import Contender
from kungfu.bench.workload import POINT_TO_POINT, Case
from kungfu.native.formatting import count_text


def require_gpu(layout: HostLayout) -> None:
    require_package("--device cuda", "torch")
    if layout.remote_facing_address is not None:
        return  # This machine may only launch. A rank with no GPU says so itself.
    import torch

    if not torch.version.cuda:
        raise BenchUsageError(
            f"--device cuda needs a CUDA build of torch, and {torch.__version__} is none: "
            + pip_command("--force-reinstall torch")
        )
    if not torch.cuda.device_count():
        raise BenchUsageError(
            "--device cuda finds no GPU. Check that nvidia-smi lists one, and that "
            "CUDA_VISIBLE_DEVICES does not hide it"
        )


def survey_gpus(run: BenchRun, job: BenchJob, peers: list[Contender]) -> list[Contender]:
    """Names the GPUs in the report, and returns the peers that can run on them."""
    names = {gpu["uuid"]: gpu["name"] for gpu in job.ask("naming the GPUs", "describe_gpu")}
    run.settings["gpus"] = list(names.values())
    ranks, gpus = count_text(run.layout.ranks, "rank"), count_text(len(names), "GPU")
    run.notes.append(f"CUDA tensors, of {ranks} on {gpus}: {', '.join(sorted({*names.values()}))}.")
    if len(names) == run.layout.ranks or not run.libraries.pop(TORCH_NCCL.name, None):
        return peers
    # Its job has done no harm: torch connects NCCL at the first call.
    run.notes.append(f"{TORCH_NCCL.name} is left out, since it needs a GPU for each rank.")
    return [peer for peer in peers if peer.name != TORCH_NCCL.name]


def find_path(run: BenchRun, contender: Contender, case: Case) -> str:
    """Returns "NCCL" and its version, or "host", for which it notes the reason."""
    replies = contender.ask(run.job_of(contender), "find_path", case, 1)
    path: str = replies[0]["path"]
    if path == "host":
        if case.collective in POINT_TO_POINT:
            reason = "messages always do"
        elif not (reason := max(reply["problem"] for reply in replies)):
            reason = "only the strategy AUTO uses NCCL"
        if (note := f"{contender.name} goes through host memory, since {reason}.") not in run.notes:
            run.notes.append(note)
    return path
