import torch

EPOCHS = 3


class Replay:
    def __init__(self, capacity):
        self.capacity = capacity
        self.states = []

    def push(self, state):
        self.states.append(state)
        if len(self.states) > self.capacity:
            self.states.pop(0)


replay = Replay(10_000)


def make_loader():
    return range(200)


def step(batch):
    replay.push(torch.rand(4, 64, 64))
