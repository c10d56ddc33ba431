"""Launches from awkward places, with no package but the standard library, then waits to be sampled.

Prints the interpreter's own account of the stack of each launch.
"""

import ctypes
import json
import os
import sys
import threading
import time
import traceback
from pathlib import Path

# The first gives up the GIL for each call, and the second keeps it.
cuda, cuda_with_gil = ctypes.CDLL("libcuda.so.1"), ctypes.PyDLL("libcuda.so.1")
context, module, kernel = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
parameters = (ctypes.c_void_p * 1)(ctypes.addressof(duration := ctypes.c_uint64(1000)))
assert cuda.cuInit(0) == 0
assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == cuda.cuCtxSetCurrent(context) == 0
assert cuda.cuModuleLoadData(ctypes.byref(module), Path(__file__).with_name("spin.ptx").read_bytes()) == 0
assert cuda.cuModuleGetFunction(ctypes.byref(kernel), module, b"spin") == 0
arguments = (kernel, 1, 1, 1, 1, 1, 1, 0, None, parameters, None)
stacks = []


def launch(library=cuda):
    status, stack = library.cuLaunchKernel(*arguments), traceback.extract_stack()
    assert status == 0
    stacks.append([[frame.name, frame.filename, frame.lineno] for frame in stack])


class Größe:
    def __init__(self):
        launch(cuda_with_gil)

    def 推論(self):
        yield launch()


def recurse(depth):
    return recurse(depth - 1) if depth else launch()


def in_thread():
    assert cuda.cuCtxSetCurrent(context) == 0
    launch()


def asleep(done):
    done.wait()


def spin(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


def launch_until_exit():
    cuda.cuCtxSetCurrent(context)
    while True:
        cuda.cuLaunchKernel(*arguments)


# Often enough for the interpreter to specialise the calls.
for _ in range(30):
    list(Größe().推論())
recurse(300)
# Each of these code objects is freed before the next is made, most likely at the same address.
for blank_lines in range(20):
    exec("\n" * blank_lines + "launch()")
thread = threading.Thread(target=in_thread)
thread.start()
thread.join()

done = threading.Event()
sleeper = threading.Thread(target=asleep, args=(done,))
sleeper.start()
spin(1.5)
done.set()
sleeper.join()
child = os.fork()
if child == 0:
    spin(0.7)
    os._exit(0)
os.waitpid(child, 0)

print(json.dumps({"stacks": stacks, "pid": os.getpid(), "sleeper": sleeper.native_id, "child": child}))
sys.stdout.flush()
threading.Thread(target=launch_until_exit, daemon=True).start()
time.sleep(0.01)
