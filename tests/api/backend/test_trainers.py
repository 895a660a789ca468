"""Hugging Face's Trainer, Accelerate and Lightning, against their own losses on Gloo."""

import gc
import json
import os
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from support import long
from support.jobs import launch

STEPS, SAVED, KILLED = 6, 3, 4
BATCH = 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "slots"),
    [("transformers", [1, 1]), long("accelerate", [2]), long("lightning", [1, 1])],
)
def test_a_killed_job_resumes_and_has_the_losses_of_gloo(trainer, slots, tmp_path):
    env = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    launch(train, slots, trainer, len(slots), str(tmp_path), env=env, flags=["-max-restarts", "1"])
    logs = {
        (backend, rank): read_log(tmp_path / backend / f"{rank}.log")
        for backend in ("gloo", "kungfu")
        for rank in range(2)
    }
    assert logs["gloo", 0] != logs["gloo", 1], "the ranks have the same samples"
    for rank in range(2):
        expected = logs["gloo", rank]
        assert len(expected) == STEPS
        resumed = logs["kungfu", rank][-(STEPS - SAVED) :]
        first = logs["kungfu", rank][: -len(resumed)]
        # Rank 0 may have begun the step in which rank 1 was killed.
        assert len(first) in (KILLED, KILLED + (rank == 0))
        assert first == pytest.approx(expected[: len(first)], rel=1e-6)
        assert resumed == pytest.approx(expected[SAVED:], rel=1e-6)


def read_log(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def train(trainer, hosts, folder):
    run = globals()[f"with_{trainer}"]
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        rank = int(os.environ["RANK"])
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
        run(Run("gloo", hosts, folder))
        dist.destroy_process_group()
    run(Run("kungfu", hosts, folder))
    dist.destroy_process_group()
    gc.freeze()  # Collecting at exit takes a second.


class Run:
    def __init__(self, backend, hosts, folder):
        self.backend, self.hosts, self.folder = backend, hosts, Path(folder, backend)
        self.folder.mkdir(exist_ok=True)
        self.is_restart = os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"
        torch.manual_seed(0)
        self.tokens = torch.randint(16, (2 * BATCH * STEPS, 8))

    def join(self):
        if self.backend == "kungfu":
            dist.init_process_group("kungfu")

    def log(self, step, loss):
        assert (dist.get_backend(), dist.get_world_size()) == (self.backend, 2)
        if (self.backend, self.is_restart, dist.get_rank(), step) == ("kungfu", False, 1, KILLED):
            os.kill(os.getpid(), signal.SIGKILL)
        with Path(self.folder, f"{dist.get_rank()}.log").open("a") as file:
            print(loss.item(), file=file)
        return loss


class Bigrams(torch.nn.Embedding):
    def forward(self, tokens):
        logits = super().forward(tokens[:, :-1])
        return torch.nn.functional.cross_entropy(logits.mT, tokens[:, 1:])


def with_transformers(run):
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    class Logged(Trainer):
        def training_step(self, *arguments):
            return run.log(self.state.global_step, super().training_step(*arguments))

    run.join()
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2))
    arguments = TrainingArguments(
        str(run.folder),
        use_cpu=True,
        max_steps=STEPS,
        save_steps=SAVED,
        per_device_train_batch_size=BATCH,
        learning_rate=0.05,
        disable_tqdm=True,
    )
    data = [{"input_ids": row, "labels": row} for row in run.tokens]
    trainer = Logged(model, arguments, train_dataset=data, eval_dataset=data[:5])
    trainer.train(resume_from_checkpoint=run.is_restart)
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    assert trainer.predict(data[:5]).label_ids.tolist() == run.tokens[:5].tolist()


def with_accelerate(run):
    from accelerate import Accelerator

    run.join()
    accelerator, model = Accelerator(cpu=True), Bigrams(16, 16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(run.tokens, BATCH))
    assert isinstance(model, torch.nn.parallel.DistributedDataParallel)
    if first := SAVED * run.is_restart:
        accelerator.load_state(run.folder / "saved")
    for step, tokens in enumerate(accelerator.skip_first_batches(loader, first), first):
        optimizer.zero_grad()
        accelerator.backward(run.log(step, model(tokens)))
        optimizer.step()
        if step + 1 == SAVED:
            accelerator.save_state(run.folder / "saved")
    assert accelerator.gather(torch.tensor([accelerator.process_index])).tolist() == [0, 1]


def with_lightning(run):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.strategies import DDPStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Bigrams(16, 16)

        def training_step(self, tokens):
            self.log("rank", float(self.global_rank), sync_dist=True)
            return run.log(self.global_step, self.model(tokens))

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.05)

    trainer = lightning.Trainer(
        accelerator="cpu",
        num_nodes=run.hosts,
        devices=2 // run.hosts,
        strategy=DDPStrategy(process_group_backend=run.backend),
        max_epochs=STEPS // SAVED,
        callbacks=ModelCheckpoint(run.folder, save_last=True),
        logger=False,
        enable_progress_bar=False,
    )
    loader = DataLoader(run.tokens[: 2 * BATCH * SAVED], BATCH, shuffle=True)
    trainer.fit(Module(), loader, ckpt_path="last")
    assert trainer.strategy.cluster_environment.creates_processes_externally
    assert trainer.node_rank == dist.get_rank() * run.hosts // 2
    assert trainer.callback_metrics["rank"] == 0.5
