"""The worker of `kungfu-ctl doctor`, one on each host. It prints a line of JSON for each check."""

import asyncio
import contextlib
import json
import os
import resource
import sys
import time
from dataclasses import replace
from typing import Any

from kungfu.cli.subcommands._doctor_cuda import Gpu
from kungfu.cluster.environment import Job, Settings, discover_job, make_router
from kungfu.cluster.rendezvous import Rendezvous
from kungfu.info import cuda_runtime, versions
from kungfu.native import (
    CudaError,
    KungFuError,
    available_instructions,
    create_shared,
    load_nccl,
    may_have_gpu,
    selected_instructions,
)
from kungfu.native.formatting import count_text
from kungfu.transport import Router

_SECONDS = 5.0
_PINGS = 5
_BLOCK_BYTES = 4 << 20
_MAX_BLOCKS = 64
_STREAM_SECONDS = 0.5
_SHARED_BYTES = 64 << 20
_ENOUGH_FILES = 1024


def report(check: str, found: str, fix: str = "", **facts: Any) -> None:
    """Prints a check's result. One with a `fix` has failed, and one with a `note` has not."""
    rank = int(os.environ["KUNGFU_RANK"])
    print(json.dumps({"rank": rank, "check": check, "found": found, "fix": fix, **facts}))


def report_start(check: str, fix: str) -> None:
    """Prints the failure that stands if no result follows, as after a hang or a crash."""
    found = f"did not end on rank {os.environ['KUNGFU_RANK']}"
    report(check, found, f"If it was only slow, raise -timeout. {fix}")


def _check_host(needs_gpu: bool) -> None:
    installed = versions()
    report("version", installed["KungFu"])
    report("Python", f"{installed['Python']}, with NumPy {installed['NumPy']}")
    chosen, best = selected_instructions(), available_instructions()[0]
    report("instructions", chosen, f"Unset KUNGFU_INSTRUCTIONS to use {best}." * (chosen != best))
    _check_shared_memory()
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    report("open files", str(files), "Raise it: ulimit -n 4096." * (0 <= files < _ENOUGH_FILES))
    _check_cuda(needs_gpu)
    for name in ("PyTorch", "TensorFlow", "Keras", "JAX", "Ray"):
        report(name, installed[name])


def _check_cuda(needs_gpu: bool) -> None:
    report_start("CUDA", "Check that nvidia-smi answers, and reboot if it does not.")
    try:
        runtime = cuda_runtime()
        gpus = Gpu().count
        report("CUDA", f"{runtime}, with {count_text(gpus, 'GPU')}", gpus=gpus)
    except (CudaError, ValueError) as error:
        if may_have_gpu():
            report("CUDA", "unavailable", str(error))
        elif needs_gpu:
            fix = "Install NVIDIA's driver, or start the container with access to the GPUs."
            return report("CUDA", "no GPU here, or no driver for it", fix)
        else:
            return report("CUDA", "no GPU here, and CPU arrays need none")
    if (nccl := load_nccl()).is_absent:
        report("NCCL", "none, so GPU arrays go through host memory", note=f"{nccl.problem}.")
    elif nccl.problem:
        report("NCCL", "unusable, so GPU arrays go through host memory", f"{nccl.problem}.")
    else:
        report("NCCL", nccl.version, has_nccl=True)


def _check_shared_memory() -> None:
    if not Settings.from_environ(os.environ).shared_memory:
        return report("shared memory", "switched off", "Unset KUNGFU_SHARED_MEMORY.")
    try:
        os.close(create_shared(_SHARED_BYTES))
    except OSError as error:
        fix = "Allow memfd_create in the container, and raise its memory limit or ulimit -f."
        found = f"unavailable ({error.strerror}), so ranks use slower sockets"
        return report("shared memory", found, fix)
    report("shared memory", "available")


async def _ping(router: Router, peer: int, address: str) -> bool:
    try:
        seconds = min([await router.ping(address, timeout=_SECONDS) for _ in range(_PINGS)])
    except KungFuError as error:
        fix = (
            "Let TCP through between the hosts; -port-range fixes the ports for a firewall. "
            "If that address is on the wrong network, choose with -network-interfaces."
        )
        report("link", str(error), fix, peer=peer)
        return False
    report("link", "", peer=peer, seconds=seconds)
    return True


async def _send_stream(router: Router, peer: int, address: str) -> None:
    block, blocks, start = bytes(_BLOCK_BYTES), 0, time.monotonic()
    try:
        while blocks < _MAX_BLOCKS and time.monotonic() - start < _STREAM_SECONDS:
            await router.send(address, "stream", block, timeout=4 * _SECONDS)
            blocks += 1
        await router.send(address, "stream", b"", timeout=_SECONDS)
        await router.recv(address, "receipt", timeout=4 * _SECONDS)
    except KungFuError as error:
        fix = "Small messages pass, and large ones do not. Check that the hosts have one MTU."
        return report("bandwidth", str(error), fix, peer=peer)
    rate = blocks * _BLOCK_BYTES / (time.monotonic() - start)
    report("bandwidth", f"{rate * 8e-9:.3g} Gbit/s", peer=peer)


async def _receive_stream(router: Router, address: str) -> None:
    block = bytearray(_BLOCK_BYTES)
    with contextlib.suppress(KungFuError):  # The sender reports it.
        while len(await router.recv(address, "stream", into=block, timeout=60)):
            pass
        await router.send(address, "receipt", b"", timeout=_SECONDS)


async def _check_links(job: Job, settings: Settings) -> None:
    async def meet(generation: int) -> list[str]:
        """Swaps addresses in the store, which works when the hosts cannot reach each other."""
        with contextlib.closing(Rendezvous(job, settings, generation)) as rendezvous:
            return await asyncio.to_thread(rendezvous.exchange, router.address)

    # Pings have a router of their own. A connection that the peer opened would hide a one-way link.
    router, dialling = make_router(job, settings), make_router(replace(job, port=0), settings)
    await router.start()
    await dialling.start()
    try:
        addresses = await meet(0)
        others = [peer for peer in range(job.size) if peer != job.rank]
        answers = await asyncio.gather(*(_ping(dialling, peer, addresses[peer]) for peer in others))
        await meet(1)
        receiving = asyncio.create_task(_receive_stream(router, addresses[job.rank - 1]))
        if answers[others.index(following := (job.rank + 1) % job.size)]:
            await _send_stream(router, following, addresses[following])
        await meet(2)
        receiving.cancel()
        await asyncio.wait([receiving])
    finally:
        await asyncio.gather(router.close(timeout=1), dialling.close(timeout=1))


def main() -> None:
    _check_host(needs_gpu="gpu" in sys.argv[1:])
    if (job := discover_job(os.environ)).size > 1:
        asyncio.run(_check_links(job, Settings.from_environ(os.environ)))


if __name__ == "__main__":
    main()
