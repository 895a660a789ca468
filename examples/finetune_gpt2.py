"""Fine-tunes a language model with stock DDP or FSDP2, while workers come and go.

    kungfu-run -np 2 -min-np 1 -max-np 4 python examples/finetune_gpt2.py --sharded

Meanwhile, kill a worker or run `kungfu-ctl resize 3`. The losses are those of an undisturbed run,
to rounding. It needs `transformers`, and learns Python's own manual unless it is given --text.
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import kungfu as kf


def load_model(options):
    # In evaluation mode, so without dropout, whose draws would depend on the number of ranks.
    model = AutoModelForCausalLM.from_pretrained(options.model, use_cache=False)
    if options.sharded:
        for block in model.transformer.h:
            fully_shard(block)
        fully_shard(model)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), lr=5e-5)}


@kf.elastic.run
def train(state, loader, options):
    if options.sharded:
        state.bind(**load_model(options))
    model = state.model if options.sharded else DistributedDataParallel(state.model)
    print(f"process {os.getpid()} is rank {kf.rank()} of {kf.size()}, from step {state.step}")
    while state.step < options.steps:
        for micro_batches in state.sampler.steps(loader):
            step_loss = torch.zeros(())
            for tokens in micro_batches:
                loss = model(tokens, labels=tokens).loss * state.sampler.weight
                loss.backward()
                step_loss += loss.detach()
            state.optimizer.step()
            state.optimizer.zero_grad()
            dist.all_reduce(step_loss, dist.ReduceOp.AVG)
            state.step += 1
            if kf.rank() == 0:
                print(f"step {state.step}: loss {step_loss:.5f}")
            state.commit(checkpoint=bool(options.checkpoints) and state.step == options.steps)
            if state.step == options.steps:
                break


def main():
    parser = argparse.ArgumentParser(description="Fine-tunes GPT-2 on an elastic job.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--text", type=Path, metavar="FILE", help="what to learn, in UTF-8")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--sharded", action="store_true", help="use FSDP2 in place of DDP")
    parser.add_argument("--checkpoints", metavar="FOLDER", help="write to, and resume from, here")
    options = parser.parse_args()

    text = options.text.read_text("utf-8-sig") if options.text else "\n".join(topics.values())
    tokens = AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids
    if len(tokens) < 64:
        parser.error(f"the text has {len(tokens)} tokens, and needs at least 64")
    data = torch.tensor(tokens).unfold(0, 64, 64)

    dist.init_process_group("kungfu")
    sampler = kf.elastic.Sampler(data, global_batch=12, micro_batch=4)
    unsharded = {} if options.sharded else load_model(options)
    state = kf.elastic.State(**unsharded, sampler=sampler, step=0)
    if options.checkpoints:
        state.checkpoint_to(options.checkpoints, commits=10)
    train(state, DataLoader(data, batch_sampler=sampler), options)


if __name__ == "__main__":
    main()
