"""Stands for an installed library: a dataset with a costly transform."""

import time

import torch


class Blur(torch.nn.Module):
    def forward(self, picture):
        until = time.thread_time() + 0.02
        while time.thread_time() < until:
            pass
        return picture


class Pictures(torch.utils.data.Dataset):
    def __init__(self, count, transform):
        self.count, self.transform = count, transform

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.transform(torch.zeros(64))
