"""A loader that sleeps. Prints how long the loop waited for it in each step."""

import json
import sys
import time

import torch
from torch.utils.data import DataLoader, Dataset

STEPS = 12


class Slow(Dataset):
    def __init__(self, length, seconds):
        self.length, self.seconds = length, seconds

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return torch.randn(64)


def main(workers, start_method, accumulate):
    torch.set_num_threads(1)
    dataset = Slow(4 * STEPS * accumulate, 0.04 * max(workers, 1))
    context = start_method if workers else None
    batches = iter(DataLoader(dataset, batch_size=4, num_workers=workers, multiprocessing_context=context))
    model = torch.nn.Sequential(torch.nn.Linear(64, 1024), torch.nn.Linear(1024, 1024))
    optimizer = torch.optim.AdamW(model.parameters())
    waits = [0] * STEPS
    for step in range(STEPS):
        for _ in range(accumulate):
            start = time.monotonic_ns()
            batch = next(batches)
            waits[step] += time.monotonic_ns() - start
            model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    print(json.dumps(waits))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
