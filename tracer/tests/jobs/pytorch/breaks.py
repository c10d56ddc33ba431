"""Training that is interrupted in the way that the argument names. Prints its steps and its own stopwatch."""

import collections
import contextlib
import io
import json
import os
import pdb
import subprocess
import sys
import threading
import time

import torch

truth = collections.Counter()


class Model(torch.nn.Linear):
    def forward(self, batch):
        time.sleep(0.02)
        return super().forward(batch).sum()


class SlowToSave:
    def __reduce__(self):
        time.sleep(0.1)
        return int, ()


@contextlib.contextmanager
def timed(phase):
    start = time.monotonic_ns()
    yield
    truth[phase] += time.monotonic_ns() - start


def get_batch():
    time.sleep(0.02)
    return torch.ones(4)


def train(steps):
    for _ in range(steps):
        model(get_batch()).backward()
        optimizer.step()
        truth["steps"] += 1


def load_pretrained():
    model.eval()
    model.double().float()
    with torch.no_grad():
        model.weight.mul_(0.5)
    time.sleep(1)


@torch.no_grad()
def mean_loss():
    model.eval()
    for _ in range(10):
        model(get_batch())
    model.train()


def without_a_loader():
    """It evaluates before its first step too, in a function whose name does not say so."""
    load_pretrained()
    model.train()
    for number in range(4):
        with timed("eval_ns"):
            mean_loss()
        if number:
            with timed("checkpoint_ns"):
                for name in ("model", "optimizer", "scheduler"):
                    torch.save(SlowToSave(), name)
                    time.sleep(0.05)
        train(8)


def saving_through_memory():
    load_pretrained()
    model.train()
    for _ in range(4):
        train(5)
        with timed("checkpoint_ns"):
            torch.save(model.state_dict(), io.BytesIO())
            time.sleep(0.4)
    train(2)


def without_eval_mode():
    """A teacher runs without gradients in each step. The test batches do so now and then."""
    for _ in range(3):
        for _ in range(8):
            with torch.no_grad():
                model(get_batch())
            train(1)
        with timed("eval_ns"), torch.inference_mode():
            for _ in range(10):
                model(get_batch())
    train(1)


def environment():
    time.sleep(0.1)  # the environment's line
    return torch.ones(4)


def with_rollouts():
    for _ in range(4):
        model.eval()
        with torch.no_grad():
            for _ in range(5):
                model(environment())
        model.train()
        train(4)


def stop(*pids):
    """Has another process stop these in the middle of a step, and continue them."""
    script = """if True:
        import os, signal, sys, time
        sys.stdin.readline()
        start = time.monotonic_ns()
        for pid in sys.argv[1:]:
            os.kill(int(pid), signal.SIGSTOP)
        time.sleep(2)
        for pid in sys.argv[1:]:
            os.kill(int(pid), signal.SIGCONT)
        print(time.monotonic_ns() - start)
    """
    command = [sys.executable, "-c", script, *map(str, pids)]
    stopper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    train(15)
    stopper.stdin.close()
    train(15)
    truth["paused_ns"] = int(stopper.stdout.read())


def stopped():
    stop(os.getpid())


def suspended_with_stepscope():
    assert os.readlink(f"/proc/{os.getppid()}/exe").endswith("stepscope")
    stop(os.getppid(), os.getpid())


def in_a_debugger():
    keyboard, typing = os.pipe()
    debugger = pdb.Pdb(stdin=os.fdopen(keyboard), stdout=io.StringIO(), readrc=False)
    train(15)
    threading.Timer(3, os.write, [typing, b"continue\n"]).start()
    with timed("paused_ns"):
        debugger.set_trace()
    train(15)


model = Model(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
globals()[sys.argv[1]]()
print(json.dumps(truth))
