"""A character model whose layers live on different workers, trained on the text of Python's own help.

    shoal run -n 3 examples/model_parallel.py [--steps 300]

Rank 0 keeps the embedding and the output layer. Each other rank keeps one recurrent layer.
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
from torch import nn

from shoal import autograd, rpc
from shoal.nn import RemoteModule
from shoal.optim import DistributedOptimizer

WIDTH, BATCH, LENGTH = 96, 24, 32


class Model:
    def __init__(self, workers):
        self.embedding, self.head = nn.Embedding(256, WIDTH), nn.Linear(WIDTH, 256)
        self.layers = [RemoteModule(worker, nn.LSTM, (WIDTH, WIDTH)) for worker in workers]

    def parameter_groups(self):
        local = [rpc.RRef(p) for module in (self.embedding, self.head) for p in module.parameters()]
        remote = [rref for layer in self.layers for rref in layer.remote_parameters()]
        return [{"params": local, "weight_decay": 0}, {"params": remote}]

    def __call__(self, characters, states):
        """The scores of each next character. `states` holds each layer's memory, and is updated."""
        values = self.embedding(characters)
        for number, layer in enumerate(self.layers):
            outputs, state = layer(values, states.get(number))
            states[number] = tuple(tensor.detach() for tensor in state)
            values = values + outputs
        return self.head(values)


def loss_of(model, text, start, states):
    window = text[start : start + LENGTH + 1]
    return nn.functional.cross_entropy(model(window[:-1], states).flatten(0, 1), window[1:].flatten())


def train(workers, steps):
    data = torch.tensor(list("\n".join(topics[name] for name in sorted(topics)).encode()))
    columns = data[: len(data) // BATCH * BATCH].view(BATCH, -1).T  # each column is one stretch of the text
    text, held_out = columns[: -LENGTH - 1], columns[-LENGTH - 1 :]

    model, states = Model(workers), {}
    optimizer = DistributedOptimizer(torch.optim.AdamW, model.parameter_groups(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in range(steps):
        with autograd.context() as context_id:
            loss = loss_of(model, text, step * LENGTH % (len(text) - LENGTH), states)
            autograd.backward(context_id, [loss])
            optimizer.clip_grad_norm_(context_id, 1.0)
            optimizer.step(context_id)
        scheduler.step()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    with torch.no_grad():
        shares = held_out.flatten().bincount() / held_out.numel()
        baseline = torch.special.entr(shares).sum()
        print(f"held-out loss {loss_of(model, held_out, 0, {}):.3f}; by frequencies alone {baseline:.3f}")
        print(write(model, b"The ", 120))


def write(model, prompt, count):
    written, fresh, states = list(prompt), list(prompt), {}
    for _ in range(count):
        scores = model(torch.tensor(fresh).unsqueeze(1), states)[-1, 0]
        fresh = torch.multinomial((2 * scores).softmax(0), 1).tolist()
        written += fresh
    return bytes(written).decode(errors="replace")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    steps = parser.parse_args().steps
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if size < 2:
        parser.error("start it with two ranks or more: shoal run -n 3 examples/model_parallel.py")
    torch.manual_seed(rank)
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=size)
    if rank == 0:
        train([f"worker{other}" for other in range(1, size)], steps)
    rpc.shutdown()  # the others serve here until rank 0 is done


if __name__ == "__main__":
    main()
