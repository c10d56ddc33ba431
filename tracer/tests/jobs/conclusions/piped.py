"""Multiplies in FP32, and waits 30 ms on a pipe in each step. One step also reads a cold file."""

import os
import subprocess
import sys

import torch

STEPS = 40

with open("settings.cfg", "wb") as settings:
    settings.write(bytes(4096))
    settings.flush()
    os.fsync(settings.fileno())
    os.posix_fadvise(settings.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

model = torch.nn.Linear(4096, 4096, device="cuda")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
batch = torch.zeros(8192, 4096, device="cuda")
answers = "import sys, time\nfor _ in sys.stdin: time.sleep(0.03); print(flush=True)"
helper = subprocess.Popen(
    [sys.executable, "-c", answers], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
)


def ask_the_helper():
    helper.stdin.write(b"\n")
    helper.stdout.readline()


for step in range(STEPS):
    ask_the_helper()
    if step == STEPS // 2:
        with open("settings.cfg", "rb") as settings:
            settings.read()
    model(batch).sum().backward()
    optimizer.step()
helper.communicate()
