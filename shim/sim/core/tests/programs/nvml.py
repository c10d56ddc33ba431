"""Watches, through NVIDIA's own bindings, a second process that keeps device 1 busy."""

import os
import subprocess
import sys
import time
import uuid

import pynvml as nvml
from cuda.bindings import driver as cu


def ok(result):
    assert result[0] == 0, result
    return result[-1]


def occupy():
    import ctypes

    ok(cu.cuInit(0))
    ok(cu.cuCtxSetCurrent(ok(cu.cuDevicePrimaryCtxRetain(ok(cu.cuDeviceGet(0))))))
    ok(cu.cuMemAlloc(3 << 30))
    module = ok(cu.cuModuleLoadData(b".version 6.0\n.entry spin(.param .u64 ns) {}\0"))
    spin = ok(cu.cuModuleGetFunction(module, b"spin"))
    ok(cu.cuLaunchKernel(spin, 1, 1, 1, 1, 1, 1, 0, 0, ((50 * 10**9,), (ctypes.c_uint64,)), 0))
    print(f"GPU-{uuid.UUID(bytes=ok(cu.cuDeviceGetUuid(0)).bytes)}", flush=True)
    sys.stdin.read()


def watch():
    nvml.nvmlInit()
    idle, busy = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
    command, environment = [sys.executable, __file__, "occupy"], {**os.environ, "CUDA_VISIBLE_DEVICES": "1"}
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        assert job.stdout.readline().decode().strip() == nvml.nvmlDeviceGetUUID(busy)
        assert "Simulated" in nvml.nvmlDeviceGetName(busy)
        began, energy = time.monotonic(), nvml.nvmlDeviceGetTotalEnergyConsumption(busy)
        time.sleep(0.3)  # Longer than the sample period.
        joules = (nvml.nvmlDeviceGetTotalEnergyConsumption(busy) - energy) / 1000
        assert 0.29 * 700 < joules < (time.monotonic() - began) * 701
        assert [nvml.nvmlDeviceGetUtilizationRates(device).gpu for device in (idle, busy)] == [0, 100]
        assert [nvml.nvmlDeviceGetPowerUsage(device) // 10_000 for device in (idle, busy)] in (
            [7, 69],
            [7, 70],
        )
        assert nvml.nvmlDeviceGetTemperature(idle, 0) < nvml.nvmlDeviceGetTemperature(busy, 0)
        assert nvml.nvmlDeviceGetCurrentClocksEventReasons(idle) == nvml.nvmlClocksEventReasonGpuIdle
        assert nvml.nvmlDeviceGetClockInfo(busy, nvml.NVML_CLOCK_SM) == 1980
        for version in (None, nvml.nvmlMemory_v2):
            assert nvml.nvmlDeviceGetMemoryInfo(busy, version).used == 3 << 30
        processes = nvml.nvmlDeviceGetComputeRunningProcesses(busy)
        assert [(process.pid, process.usedGpuMemory) for process in processes] == [(job.pid, 3 << 30)]
        samples = nvml.nvmlDeviceGetProcessUtilization(busy, 0)
        assert [(sample.pid, sample.smUtil) for sample in samples] == [(job.pid, 100)]
    assert nvml.nvmlDeviceGetComputeRunningProcesses(busy) == []
    assert nvml.nvmlDeviceGetMemoryInfo(busy).used == 0


occupy() if sys.argv[1:] else watch()
