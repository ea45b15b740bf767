"""A character-level language model under FSDP2 that goes on training when ranks are killed.

    shoal run -n 3 --min-ranks 2 examples/elastic_text.py [--text FILE] [--checkpoints FOLDER]

Kill any of the process ids that it prints: the losses stay those of an undisturbed run, to rounding.
By default it learns the topics of Python's built-in help.
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import shoal

BYTES, CONTEXT, WIDTH = 256, 32, 64


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(BYTES, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, BYTES)

    def forward(self, text):
        """The mean loss of predicting each byte from those before it."""
        hidden = self.tokens(text[:, :-1]) + self.positions.weight
        for layer in self.layers:
            hidden = layer(hidden, nn.Transformer.generate_square_subsequent_mask(CONTEXT), is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), text[:, 1:].flatten())


def train(job):
    torch.manual_seed(0)
    model, mesh = LanguageModel(), init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    batches = job.batches(len(passages), batch_size=32, epochs=args.epochs)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.01, total_steps=len(batches))
    job.restore({"model": model, "optim": optimizer, "schedule": schedule})
    print(f"pid {os.getpid()} is rank {dist.get_rank()} of {dist.get_world_size()} from step {job.step}", flush=True)

    for text in job.steps(DataLoader(passages, batch_sampler=batches)):
        optimizer.zero_grad()
        loss = model(text) * job.weight
        loss.backward()
        optimizer.step()
        schedule.step()
        if job.step % 20 == 0 or job.step == len(batches) - 1:
            dist.all_reduce(total := loss.detach())
            if dist.get_rank() == 0:
                print(f"step {job.step} of {len(batches)}: loss {total / dist.get_world_size():.3f}", flush=True)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--text", type=Path, help="a file to learn")
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--checkpoints", help="a folder to save to, and to resume from")
parser.add_argument("--backend", default="shoal", choices=("shoal", "gloo"))
args = parser.parse_args()

content = args.text.read_bytes() if args.text else "\n".join(topics.values()).encode()
if len(content) <= CONTEXT:
    parser.error(f"the text must be longer than {CONTEXT} bytes")
passages = torch.tensor(list(content)).unfold(0, CONTEXT + 1, CONTEXT)

dist.init_process_group(args.backend)
manager = shoal.checkpoint.Manager(args.checkpoints, keep_last=2) if args.checkpoints else None
shoal.elastic.run(train, manager=manager)
dist.destroy_process_group()
