#include <cupti.h>

#include <mutex>

#include "common.h"

#if CUPTI_API_VERSION >= 130200
using Kernel = CUpti_ActivityKernel11;
#else
using Kernel = CUpti_ActivityKernel9;
#endif
using Copy = CUpti_ActivityMemcpy6;

static std::mutex delivering;
static std::vector<CUpti_Activity *> records;
static size_t buffer_bytes = 1 << 16;

static void request(uint8_t **buffer, size_t *bytes, size_t *most_records) {
    *buffer = buffer_bytes ? (uint8_t *)malloc(buffer_bytes) : nullptr, *bytes = buffer_bytes, *most_records = 0;
}

static void complete(CUcontext, uint32_t, uint8_t *buffer, size_t, size_t valid) {
    std::lock_guard<std::mutex> lock(delivering);
    for (CUpti_Activity *next = nullptr; cuptiActivityGetNextRecord(buffer, valid, &next) == CUPTI_SUCCESS;)
        records.push_back(next);
    if (const char *path = getenv("SAVE_BUFFER")) fwrite(buffer, 1, valid, fopen(path, "w"));
}

static void trace(std::initializer_list<CUpti_ActivityKind> kinds) {
    OK(cuptiActivityRegisterCallbacks(request, complete));
    for (auto kind : kinds) OK(cuptiActivityEnable(kind));
}

static void flush() {
    OK(cuCtxSynchronize());
    OK(cuptiActivityFlushAll(0));
}

template <class T> static T *record(size_t index, CUpti_ActivityKind kind) {
    EQUAL(records.at(index)->kind, kind);
    return (T *)records[index];
}

static Kernel *kernel(size_t index) { return record<Kernel>(index, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL); }
static CUpti_ActivityAPI *call(size_t index) { return record<CUpti_ActivityAPI>(index, CUPTI_ACTIVITY_KIND_DRIVER); }

// Prints the times of its four operations, for comparing with the log.
SCENARIO(records_of_each_kind) {
    CUcontext peer;
    CUdeviceptr here = on_device(4096);
    OK(cuDevicePrimaryCtxRetain(&peer, 1));
    OK(cuCtxSetCurrent(peer));
    CUdeviceptr there = on_device(4096);
    CUstream stream = new_stream();
    unsigned long long stream_id;
    OK(cuStreamGetId(stream, &stream_id));
    char *host = pinned(4096);
    OK(cuptiActivityRegisterTimestampCallback([] { return now(); }));
    OK(cuptiSetThreadIdType(CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM));
    trace({CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_MEMCPY, CUPTI_ACTIVITY_KIND_MEMSET,
           CUPTI_ACTIVITY_KIND_MEMCPY2});
    for (auto id : {CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel, CUPTI_DRIVER_TRACE_CBID_cuMemcpyHtoDAsync_v2,
                    CUPTI_DRIVER_TRACE_CBID_cuMemsetD32Async, CUPTI_DRIVER_TRACE_CBID_cuMemcpyPeerAsync})
        OK(cuptiActivityEnableDriverApi(id, 1));
    uint64_t before = now();
    OK(spin(MS, stream));
    uint64_t after = now();
    OK(cuMemcpyHtoDAsync(there, host, 1000, stream));
    OK(cuMemsetD32Async(there, 77, 10, stream));
    OK(cuMemcpyPeerAsync(here, context, there, peer, 2000, stream));
    flush();

    EQUAL(records.size(), 8);
    Kernel *ran = kernel(0);
    OK(strcmp(ran->name, "spin"));
    CHECK(ran->gridX == 2 && ran->gridY == 3 && ran->gridZ == 4 && ran->blockX == 5 && ran->blockZ == 7);
    CHECK(ran->dynamicSharedMemory == 8 && ran->graphId == 0);
    EQUAL(call(1)->cbid, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel);
    CHECK(before <= call(1)->start && call(1)->start <= call(1)->end && call(1)->end <= after);
    CHECK(call(1)->threadId == gettid() && call(1)->processId == getpid());
    auto *copy = record<Copy>(2, CUPTI_ACTIVITY_KIND_MEMCPY);
    CHECK(copy->copyKind == CUPTI_ACTIVITY_MEMCPY_KIND_HTOD && copy->bytes == 1000);
    CHECK(copy->srcKind == CUPTI_ACTIVITY_MEMORY_KIND_PINNED && copy->dstKind == CUPTI_ACTIVITY_MEMORY_KIND_DEVICE);
    auto *set = record<CUpti_ActivityMemset4>(4, CUPTI_ACTIVITY_KIND_MEMSET);
    CHECK(set->value == 77 && set->bytes == 40 && set->memoryKind == CUPTI_ACTIVITY_MEMORY_KIND_DEVICE);
    auto *across = record<CUpti_ActivityMemcpyPtoP4>(6, CUPTI_ACTIVITY_KIND_MEMCPY2);
    CHECK(across->copyKind == CUPTI_ACTIVITY_MEMCPY_KIND_PTOP && across->srcDeviceId == 1 && !across->dstDeviceId);
    auto print = [&](auto *work, size_t queued_by) {
        CHECK(work->deviceId == 1 && work->streamId == stream_id);
        EQUAL(work->correlationId, call(queued_by)->correlationId);
        printf("%lu %lu\n", work->start, work->end);
    };
    print(ran, 1), print(copy, 3), print(set, 5), print(across, 7);
    CHECK(ran->correlationId != copy->correlationId);
#if CUPTI_API_VERSION >= 130200
    auto size = [](size_t index) { return (char *)records[index + 1] - (char *)records[index]; };
    CHECK(size(0) == sizeof *ran && size(1) == sizeof *call(1) && size(2) == sizeof *copy);
    CHECK(size(4) == sizeof *set && size(6) == sizeof *across);
#endif
}

SCENARIO(defaults) {
    trace({CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_DRIVER});
    uint64_t before = now(CLOCK_REALTIME);
    OK(spin(MS));
    OK(cuptiActivityDisable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL));
    OK(spin(MS));
    flush();
    EQUAL(records.size(), 4);
    CHECK(before <= kernel(0)->start && kernel(0)->end <= now(CLOCK_REALTIME));
    EQUAL(call(1)->threadId, (uint32_t)pthread_self());
    EQUAL(call(3)->cbid, CUPTI_DRIVER_TRACE_CBID_cuCtxSynchronize);
}

SCENARIO(runtime_calls) {
    struct Table {
        void (*enter)(uint32_t callback), (*exit)(uint32_t result);
    } const *runtime;
    OK(cuGetExportTable((const void **)&runtime, (const CUuuid *)"stepscope-cudart"));
    trace({CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL});
    OK(cuptiActivityEnableDriverApi(CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel, 1));
    OK(cuptiActivityEnableRuntimeApi(CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_v7000, 1));
    runtime->enter(CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_v7000);
    OK(spin(MS));
    runtime->exit(0);
    OK(spin(MS));
    flush();
    EQUAL(records.size(), 4);
    auto *launch = record<CUpti_ActivityAPI>(1, CUPTI_ACTIVITY_KIND_RUNTIME);
    EQUAL(launch->cbid, CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_v7000);
    EQUAL(launch->correlationId, kernel(0)->correlationId);
    EQUAL(call(3)->correlationId, kernel(2)->correlationId);
}

SCENARIO(graph_replays) {
    CUstream stream = new_stream();
    CUgraph graph;
    trace({CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL});
    OK(cuptiActivityEnableDriverApi(CUPTI_DRIVER_TRACE_CBID_cuGraphLaunch, 1));
    OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(spin(MS, stream));
    OK(spin(MS, stream));
    CUgraphExec executable = end_capture(stream, &graph);
    OK(cuGraphLaunch(executable, stream));
    OK(cuGraphLaunch(executable, stream));
    flush();
    EQUAL(records.size(), 6);
    for (size_t index : {0, 1, 3, 4}) EQUAL(kernel(index)->correlationId, call(index / 3 * 3 + 2)->correlationId);
    CHECK(kernel(0)->graphId != 0 && kernel(0)->graphNodeId != kernel(1)->graphNodeId);
}

SCENARIO(flushes) {
    EQUAL(cuptiActivityFlushAll(0), CUPTI_ERROR_INVALID_OPERATION);
    trace({CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL});
    OK(spin(MS));
    OK(cuCtxSynchronize());
    OK(spin(MINUTE));
    OK(cuptiActivityFlushAll(0));
    EQUAL(records.size(), 0);
    OK(cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED));
    EQUAL(kernel(0)->end - kernel(0)->start, MS);
    CHECK(kernel(1)->start == 0 && kernel(1)->end == 0);
}

// STEPSCOPE_SIM_DROP is 2..5.
SCENARIO(drops) {
    size_t dropped;
    buffer_bytes = 0;
    trace({CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL});
    OK(spin(MS));
    buffer_bytes = 500;
    for (int launch = 1; launch < 10; launch++) OK(spin(launch * 1000));
    flush();
    EQUAL(records.size(), 6);
    EQUAL(kernel(1)->end - kernel(1)->start, 5000);
    for (size_t expected : {4, 0}) {
        OK(cuptiActivityGetNumDroppedRecords(nullptr, 0, &dropped));
        EQUAL(dropped, expected);
    }
}

SCENARIO(one_client) {
    CUpti_SubscriberHandle first, second;
    const char *name;
    OK(cuptiSubscribe(&first, nullptr, nullptr));
    EQUAL(cuptiSubscribe(&second, nullptr, nullptr), CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED);
    OK(cuptiGetResultString(CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED, &name));
    OK(strcmp(name, "CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED"));
    OK(cuptiUnsubscribe(first));
    OK(cuptiSubscribe(&second, nullptr, nullptr));
    OK(cuptiActivityRegisterCallbacks(request, [](CUcontext, uint32_t, uint8_t *, size_t, size_t) { abort(); }));
    trace({CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL});
    OK(spin(MS));
    flush();
    EQUAL(records.size(), 1);
}
