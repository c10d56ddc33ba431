"""Every kind of loader. Prints who made each batch and when, as the batch itself says."""

import json
import os
import time
from unittest import mock

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info


class Batch:
    def __init__(self, samples):
        self.facts = {"pid": os.getpid(), "made": time.monotonic_ns(), "samples": len(samples)}

    def pin_memory(self):
        self.facts["pinned"] = time.monotonic_ns()
        return self


class Uneven(Dataset):
    def __len__(self):
        return 14

    def __getitem__(self, index):
        time.sleep(0.02 if index % 6 == 0 else 0)
        return index


class Stream(IterableDataset):
    """One worker runs out before the other."""

    def __iter__(self):
        worker = get_worker_info()
        return iter(range(4 if worker and worker.id == 0 else 11))


def consume(dataset, passes=(None,), kind=DataLoader, **options):
    loader = kind(dataset, batch_size=3, collate_fn=Batch, **options)
    for limit in passes:
        for number, batch in enumerate(loader):
            yield dict(batch.facts, sized=isinstance(dataset, Uneven))
            if number == limit:
                break


def every_loader():
    # The first pass of persistent workers is broken off, with batches still on their way.
    persistent = {"passes": (1, None, None), "num_workers": 2, "persistent_workers": True}
    for dataset in (Uneven(), Stream()):
        yield from consume(dataset, passes=(None, None))
        yield from consume(dataset, passes=(None, None), num_workers=2)
        yield from consume(dataset, **persistent)
    for method in ("spawn", "forkserver"):
        yield from consume(Uneven(), num_workers=1, multiprocessing_context=method)
    if hasattr(torch, "accelerator"):
        from torchdata.stateful_dataloader import StatefulDataLoader

        yield from consume(Uneven(), num_workers=2, in_order=False)
        for options in ({}, {"num_workers": 2}, persistent):
            yield from consume(Uneven(), kind=StatefulDataLoader, **options)
        # Pinning needs only the belief that there is a device.
        device = {"is_available": lambda: True, "current_device_index": lambda: 0}
        with mock.patch.multiple(torch.accelerator, set_device_index=lambda _: None, **device):
            yield from consume(Uneven(), pin_memory=True)
            yield from consume(Uneven(), pin_memory=True, **persistent)


if __name__ == "__main__":
    print(json.dumps(list(every_loader())))
