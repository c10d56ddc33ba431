// What the test programs share. Each runs the scenario that its argument names, against NVIDIA's headers.
#include <cuda.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <thread>
#include <vector>

#define EQUAL(found, expected) equal((long long)(found), (long long)(expected), #found, __LINE__)
#define CHECK(condition) EQUAL(bool(condition), true)
#define OK(call) EQUAL(call, 0)
#define SCENARIO(name)                                        \
    static void name();                                       \
    static bool name##_listed = (scenarios[#name] = name);    \
    static void name()

static std::map<std::string, void (*)()> scenarios;
static CUcontext context;
static CUfunction spin_kernel;
const uint64_t MS = 1000000;
// Longer than any test, for work that must still be running when it is looked at.
const uint64_t MINUTE = 60000 * MS;
const char PTX[] = ".version 6.0\n// .entry commented(.param .u64 ns)\n"
                   ".visible .entry spin(\n\t.param .u64 ns\n)\n{ ret; }\n.visible .entry plain() { ret; }";

static void equal(long long found, long long expected, const char *text, int line) {
    if (found == expected) return;
    fprintf(stderr, "line %d: %s is %lld, not %lld\n", line, text, found, expected);
    _exit(1);
}

static uint64_t now(clockid_t clock = CLOCK_MONOTONIC) {
    timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static CUresult spin(uint64_t ns, CUstream stream = nullptr) {
    void *arguments[] = {&ns};
    return cuLaunchKernel(spin_kernel, 2, 3, 4, 5, 6, 7, 8, stream, arguments, nullptr);
}

static CUstream new_stream(unsigned flags = CU_STREAM_NON_BLOCKING) {
    CUstream stream;
    OK(cuStreamCreate(&stream, flags));
    return stream;
}

static CUevent recorded(CUstream stream) {
    CUevent event;
    OK(cuEventCreate(&event, 0));
    OK(cuEventRecord(event, stream));
    return event;
}

static CUdeviceptr on_device(size_t bytes) {
    CUdeviceptr memory;
    OK(cuMemAlloc(&memory, bytes));
    return memory;
}

static char *pinned(size_t bytes) {
    void *memory;
    OK(cuMemAllocHost(&memory, bytes));
    return (char *)memory;
}

static CUgraphExec end_capture(CUstream stream, CUgraph *graph) {
    CUgraphExec executable;
    OK(cuStreamEndCapture(stream, graph));
    OK(cuGraphInstantiate(&executable, *graph, 0));
    return executable;
}

int main(int, char **arguments) {
    CUmodule module;
    CUfunction absent;
    EQUAL(cuCtxSynchronize(), CUDA_ERROR_NOT_INITIALIZED);
    OK(cuInit(0));
    EQUAL(cuCtxSynchronize(), CUDA_ERROR_INVALID_CONTEXT);
    OK(cuDevicePrimaryCtxRetain(&context, 0));
    OK(cuCtxSetCurrent(context));
    OK(cuModuleLoadData(&module, PTX));
    OK(cuModuleGetFunction(&spin_kernel, module, "spin"));
    EQUAL(cuModuleGetFunction(&absent, module, "commented"), CUDA_ERROR_NOT_FOUND);
    scenarios.at(arguments[1])();
}
