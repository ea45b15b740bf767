"""A parameter server that averages its trainers' gradients, and carries on when a trainer dies.

    shoal run -n 3 examples/parameter_server.py

Rank 0 keeps the model. Each other rank trains on its own samples of one linear problem.
"""

import os
import threading

import torch

import shoal
from shoal import rpc

FEATURES, STEPS = 16, 200


class Server:
    def __init__(self, trainers):
        self.model = torch.nn.Linear(FEATURES, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05)
        self.lock = threading.Lock()
        self.trainers = set(trainers)
        self.gradients = {}
        self.next_weights = torch.futures.Future()

    def weights(self):
        return {name: tensor.clone() for name, tensor in self.model.state_dict().items()}

    @rpc.functions.async_execution
    def exchange(self, trainer, gradients):
        """Answers with the new weights once every trainer has reported. No thread waits meanwhile."""
        with self.lock:
            self.gradients[trainer] = gradients
            answer = self.next_weights
            self.step_if_ready()
        return answer

    def dismiss(self, trainer):
        with self.lock:
            self.trainers.remove(trainer)
            self.step_if_ready()

    def step_if_ready(self):
        if self.gradients and self.trainers <= self.gradients.keys():
            for parameter, *gradients in zip(self.model.parameters(), *self.gradients.values(), strict=True):
                parameter.grad = torch.stack(gradients).mean(0)
            self.optimizer.step()
            self.gradients.clear()
            done, self.next_weights = self.next_weights, torch.futures.Future()
            done.set_result(self.weights())


def samples(count):
    inputs = torch.randn(count, FEATURES)
    return inputs, inputs @ torch.linspace(-1, 1, FEATURES).unsqueeze(1) + 0.5


def train(server):
    me = rpc.get_worker_info()
    torch.manual_seed(me.id)
    model = torch.nn.Linear(FEATURES, 1)
    weights = server.rpc_sync().weights()
    for _ in range(STEPS):
        model.load_state_dict(weights)
        inputs, targets = samples(32)
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        weights = server.rpc_sync().exchange(me.name, torch.autograd.grad(loss, list(model.parameters())))


def serve(trainers):
    server = Server(trainers)

    def watch(trainer):
        def finished(run):
            server.dismiss(trainer)
            try:
                run.wait()
            except shoal.PeerLost as error:
                print(f"going on without {trainer}: {error}")

        return rpc.rpc_async(trainer, train, args=(rpc.RRef(server),), timeout=0).then(finished)

    torch.futures.wait_all([watch(trainer) for trainer in trainers])
    inputs, targets = samples(1000)
    print(f"loss after {STEPS} steps: {torch.nn.functional.mse_loss(server.model(inputs), targets):.6f}")


def main():
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    rpc.init_rpc(f"trainer{rank}" if rank else "server", rank=rank, world_size=size)
    if rank == 0:
        serve([f"trainer{other}" for other in range(1, size)])
    rpc.shutdown()  # the trainers serve here until the server is done


if __name__ == "__main__":
    main()
