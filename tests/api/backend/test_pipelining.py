"""Two stages of torch.distributed.pipelining on the backend, against one process."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss

from support.forking import fork_job

MICROBATCHES = 4


@pytest.mark.slow
def test_two_stages_have_the_losses_and_gradients_of_one_process():
    fork_job(train_under_each_schedule, [0, 0])


def train_under_each_schedule():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

    rank = int(os.environ["KUNGFU_RANK"])
    dist.init_process_group("kungfu", f"file://{os.getcwd()}/torch", rank=rank, world_size=2)
    torch.manual_seed(0)
    # The stages pass 512 bytes at a time under one schedule, and 512 KiB under the other.
    for schedule_class, rows in [(ScheduleGPipe, 4), (Schedule1F1B, 4096)]:
        first = nn.Sequential(nn.Linear(5, 16), nn.Tanh())
        whole = nn.Sequential(first, nn.Linear(16, 3)).double()
        own = copy.deepcopy(whole[rank])
        stage = PipelineStage(own, rank, 2, torch.device("cpu"))
        schedule = schedule_class(stage, MICROBATCHES, loss_fn=mse_loss)
        optimizer = torch.optim.SGD([*own.parameters(), *whole.parameters()], lr=0.1)
        for _ in range(3):
            x, y = torch.randn(MICROBATCHES * rows, 8, dtype=torch.float64).split([5, 3], dim=1)
            optimizer.zero_grad()
            mse_loss(output := whole(x), y).backward()
            if rank == 0:
                schedule.step(x.contiguous())
            else:
                schedule.step(target=y, losses=(losses := []))
                assert_close(losses, list(map(mse_loss, output.split(rows), y.split(rows))))
            assert_close(gradients(own), gradients(whole[rank]))
            optimizer.step()
    dist.destroy_process_group()


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-11)
