#include "common.h"

SCENARIO(launch_forms) {
    uint64_t began = now(), ns = 2 * MS;
    size_t size = sizeof ns;
    void *arguments[] = {&ns};
    void *extra[] = {CU_LAUNCH_PARAM_BUFFER_SIZE, &size, CU_LAUNCH_PARAM_BUFFER_POINTER, &ns, CU_LAUNCH_PARAM_END};
    CUlaunchConfig config = {1, 1, 1, 1, 1, 1};
    CUlibrary library;
    CUkernel plain;
    const char *name;
    OK(cuLibraryLoadData(&library, PTX, nullptr, nullptr, 0, nullptr, nullptr, 0));
    OK(cuLibraryGetKernel(&plain, library, "plain"));
    OK(cuKernelGetName(&name, plain));
    OK(strcmp(name, "plain"));
    EQUAL(cuFuncGetName(&name, (CUfunction)plain), CUDA_ERROR_INVALID_HANDLE);
    OK(spin(1 * MS));
    OK(cuLaunchKernel(spin_kernel, 1, 1, 1, 1, 1, 1, 0, nullptr, nullptr, extra));
    ns = 3 * MS;
    OK(cuLaunchKernelEx(&config, spin_kernel, arguments, nullptr));
    ns = 4 * MS;
    OK(cuLaunchCooperativeKernel(spin_kernel, 1, 1, 1, 1, 1, 1, 0, nullptr, arguments));
    OK(cuLaunchKernelEx(&config, (CUfunction)plain, nullptr, nullptr));
    EQUAL(cuLaunchKernel(spin_kernel, 0, 1, 1, 1, 1, 1, 0, nullptr, arguments, nullptr), CUDA_ERROR_INVALID_VALUE);
    EQUAL(spin(MS, (CUstream)64), CUDA_ERROR_INVALID_HANDLE);
    OK(cuCtxSynchronize());
    CHECK(now() - began >= 10 * MS);
}

SCENARIO(default_streams) {
    CUstream blocking = new_stream(0), independent = new_stream(), follower = new_stream();
    OK(spin(MINUTE, blocking));
    OK(spin(MS, CU_STREAM_PER_THREAD));
    OK(cuStreamSynchronize(CU_STREAM_PER_THREAD));
    OK(spin(MS));
    EQUAL(cuStreamQuery(nullptr), CUDA_ERROR_NOT_READY);
    OK(spin(MS, CU_STREAM_PER_THREAD));
    OK(spin(MS, independent));
    OK(cuStreamSynchronize(independent));
    OK(cuStreamWaitEvent(follower, recorded(CU_STREAM_PER_THREAD), 0));
    OK(spin(MS, follower));
}

SCENARIO(events) {
    float ms;
    OK(spin(500 * MS));
    CUevent start = recorded(nullptr);
    OK(spin(7 * MS));
    CUevent end = recorded(nullptr);
    OK(spin(MINUTE));
    CUevent late = recorded(nullptr);
    OK(cuEventSynchronize(end));
    OK(cuEventQuery(end));
    OK(cuEventElapsedTime(&ms, start, end));
    CHECK(ms >= 7 && ms < 7.01);
    EQUAL(cuEventQuery(late), CUDA_ERROR_NOT_READY);
    EQUAL(cuEventElapsedTime(&ms, start, late), CUDA_ERROR_NOT_READY);
}

SCENARIO(full_queue) {
    uint64_t began = now();
    OK(spin(300 * MS));
    for (int launch = 0; launch < 1024; launch++) OK(spin(1000));
    CHECK(now() - began >= 300 * MS);
}

SCENARIO(copies_move_bytes) {
    const size_t BYTES = 1 << 20;
    CUstream stream = new_stream();
    CUdeviceptr first = on_device(BYTES), second = on_device(BYTES);
    char *host = pinned(BYTES);
    std::vector<char> source(BYTES), back(BYTES);
    for (size_t at = 0; at < BYTES; at++) source[at] = host[at] = at % 251;
    OK(cuMemcpyHtoDAsync(first, host, BYTES, stream));
    OK(cuMemcpyAsync(second, first, BYTES, stream));
    OK(cuMemsetD16Async(second, 0x0201, 2, stream));
    OK(cuMemcpyDtoHAsync(back.data(), second, BYTES, stream));
    memcpy(source.data(), "\1\2\1\2", 4);
    CHECK(back == source);
    EQUAL(cuMemcpyHtoD(first + 1, host, BYTES), CUDA_ERROR_INVALID_VALUE);
    EQUAL(cuMemcpyHtoD((CUdeviceptr)back.data(), host, 1), CUDA_ERROR_INVALID_VALUE);

    CUarray array;
    CUDA_ARRAY_DESCRIPTOR descriptor = {4, 3, CU_AD_FORMAT_UNSIGNED_INT8, 1};
    OK(cuArrayCreate(&array, &descriptor));
    CUDA_MEMCPY2D flat = {};
    flat.srcMemoryType = CU_MEMORYTYPE_DEVICE, flat.srcDevice = first, flat.srcPitch = 10, flat.srcXInBytes = 1;
    flat.dstMemoryType = CU_MEMORYTYPE_ARRAY, flat.dstArray = array, flat.dstY = 1;
    flat.WidthInBytes = 2, flat.Height = 2;
    OK(cuMemcpy2D(&flat));
    OK(cuMemcpyAtoH(back.data(), array, 4, 8));
    OK(memcmp(back.data(), "\1\2\0\0\13\14\0\0", 8));

    CUDA_MEMCPY3D deep = {};
    deep.srcMemoryType = CU_MEMORYTYPE_DEVICE, deep.srcDevice = first, deep.srcPitch = 4, deep.srcHeight = 5;
    deep.dstMemoryType = CU_MEMORYTYPE_HOST, deep.dstHost = back.data(), deep.dstPitch = 1, deep.dstHeight = 2;
    deep.srcZ = 1, deep.WidthInBytes = 1, deep.Height = 2, deep.Depth = 2;
    OK(cuMemcpy3D(&deep));
    OK(memcmp(back.data(), "\24\30\50\54", 4));

    CUDA_MEMCPY3D_BATCH_OP item = {};
    item.src.type = item.dst.type = CU_MEMCPY_OPERAND_TYPE_POINTER;
    item.src.op.ptr = {first + 5, 100}, item.dst.op.ptr = {(CUdeviceptr)back.data()}, item.extent = {1, 2, 1};
    OK(cuMemcpy3DBatchAsync(1, &item, 0, stream));
    OK(memcmp(back.data(), "\5\151", 2));

    unsigned type;
    OK(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, first + 9));
    EQUAL(type, CU_MEMORYTYPE_DEVICE);
    OK(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (CUdeviceptr)host));
    EQUAL(type, CU_MEMORYTYPE_HOST);
    CUdeviceptr pageable = (CUdeviceptr)back.data();
    EQUAL(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, pageable), CUDA_ERROR_INVALID_VALUE);
}

SCENARIO(copies_block) {
    const size_t BYTES = 1 << 20;
    CUdeviceptr device = on_device(BYTES);
    char *host = pinned(BYTES);
    std::vector<char> pageable(BYTES);
    auto drains = [](auto call) {
        OK(spin(20 * MS));
        CUevent event = recorded(nullptr);
        OK(call());
        OK(cuEventQuery(event));
    };
    drains([&] { return cuMemcpyHtoD(device, host, 8); });
    drains([&] { return cuMemcpyHtoDAsync(device, pageable.data(), BYTES, nullptr); });
    drains([&] { return cuMemcpyDtoHAsync(pageable.data(), device, 8, nullptr); });
    drains([&] { return cuMemFree(on_device(8)); });
    OK(spin(MINUTE));
    OK(cuMemcpyHtoDAsync(device, host, BYTES, nullptr));
    OK(cuMemcpyHtoDAsync(device, pageable.data(), 8, nullptr));
    OK(cuMemcpyDtoD(device, device + 8, 8));
    OK(cuMemsetD8(device, 0, 8));
    EQUAL(cuStreamQuery(nullptr), CUDA_ERROR_NOT_READY);
}

SCENARIO(host_functions) {
    static char *host = pinned(1);
    static uint64_t called;
    CUdeviceptr device = on_device(1);
    uint64_t began = now();
    char back;
    OK(spin(20 * MS));
    auto fill = [](void *) {
        called = now(), *host = 42;
        EQUAL(spin(MS), CUDA_ERROR_NOT_PERMITTED);
    };
    OK(cuLaunchHostFunc(nullptr, fill, nullptr));
    OK(cuMemcpyHtoDAsync(device, host, 1, nullptr));
    OK(cuMemcpyDtoH(&back, device, 1));
    EQUAL(back, 42);
    CHECK(called - began >= 20 * MS);
}

SCENARIO(graphs) {
    CUstream stream = new_stream(), branch = new_stream();
    CUdeviceptr device = on_device(8);
    CUgraph graph;
    OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(cuMemsetD8Async(device, 0, 8, stream));
    OK(cuStreamWaitEvent(branch, recorded(stream), 0));
    OK(spin(1 * MS, stream));
    OK(spin(5 * MS, branch));
    OK(cuStreamWaitEvent(stream, recorded(branch), 0));
    OK(spin(2 * MS, stream));
    CUgraphExec executable = end_capture(stream, &graph);
    CUgraphNode nodes[9];
    CUgraphNodeType type;
    size_t count = 9;
    OK(cuGraphGetNodes(graph, nodes, &count));
    EQUAL(count, 4);
    for (size_t node = 0; node < count; node++) {
        OK(cuGraphNodeGetType(nodes[node], &type));
        EQUAL(type, node == 0 ? CU_GRAPH_NODE_TYPE_MEMSET : CU_GRAPH_NODE_TYPE_KERNEL);
    }
    OK(cuGraphDestroy(graph));
    OK(cuGraphLaunch(executable, stream));
    OK(cuGraphLaunch(executable, branch));
}

SCENARIO(child_graphs) {
    CUstream stream = new_stream();
    CUdeviceptr device = on_device(64);
    char *host = pinned(64);
    CUgraph child, parent;
    CUgraphNode nested, nodes[2];
    OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(cuMemsetD16Async(device, 7, 32, stream));
    OK(cuMemcpyDtoHAsync(host, device, 48, stream));
    OK(cuStreamEndCapture(stream, &child));
    OK(cuGraphCreate(&parent, 0));
    OK(cuGraphAddChildGraphNode(&nested, parent, nullptr, 0, child));
    OK(cuGraphDestroy(child));
    OK(cuStreamBeginCaptureToGraph(stream, parent, &nested, nullptr, 1, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(spin(MS, stream));
    OK(cuGraphLaunch(end_capture(stream, &parent), stream));
    OK(cuStreamSynchronize(stream));
    EQUAL(host[46], 7);

    size_t count = 2;
    CUDA_MEMSET_NODE_PARAMS set;
    CUDA_MEMCPY3D copy;
    OK(cuGraphChildGraphNodeGetGraph(nested, &child));
    OK(cuGraphGetNodes(child, nodes, &count));
    OK(cuGraphMemsetNodeGetParams(nodes[0], &set));
    OK(cuGraphMemcpyNodeGetParams(nodes[1], &copy));
    CHECK(set.dst == device && set.value == 7 && set.elementSize == 2 && set.width == 32 && set.height == 1);
    CHECK(copy.srcDevice == device && copy.dstMemoryType == CU_MEMORYTYPE_HOST && copy.WidthInBytes == 48);
}

SCENARIO(capture_errors) {
    CUstream stream = new_stream(0), other = new_stream();
    CUevent outside = recorded(other);
    OK(cuCtxSynchronize());
    auto during = [&](CUstreamCaptureMode mode, auto call, CUresult result, CUresult ending) {
        CUgraph graph;
        OK(cuStreamBeginCapture(stream, mode));
        EQUAL(call(), result);
        EQUAL(cuStreamEndCapture(stream, &graph), ending);
    };
    auto query = [&] { return cuEventQuery(outside); };
    auto query_elsewhere = [&](CUstreamCaptureMode mode) {
        CUresult result;
        std::thread([&] { cuThreadExchangeStreamCaptureMode(&mode), result = query(); }).join();
        return result;
    };
    auto GLOBAL = CU_STREAM_CAPTURE_MODE_GLOBAL, RELAXED = CU_STREAM_CAPTURE_MODE_RELAXED;
    auto UNSUPPORTED = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, SPOILT = CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    during(GLOBAL, query, UNSUPPORTED, SPOILT);
    during(RELAXED, query, CUDA_SUCCESS, CUDA_SUCCESS);
    during(GLOBAL, [&] { return query_elsewhere(GLOBAL); }, UNSUPPORTED, SPOILT);
    during(GLOBAL, [&] { return query_elsewhere(RELAXED); }, CUDA_SUCCESS, CUDA_SUCCESS);
    during(RELAXED, [&] { return cuEventQuery(recorded(stream)); }, CUDA_ERROR_CAPTURED_EVENT, SPOILT);
    during(RELAXED, [&] { return cuStreamSynchronize(stream); }, UNSUPPORTED, SPOILT);
    during(RELAXED, [&] { return cuCtxSynchronize(); }, UNSUPPORTED, SPOILT);
    during(RELAXED, [&] { return spin(MS); }, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, SPOILT);
    auto leave_branch = [&] { return cuStreamWaitEvent(other, recorded(stream), 0), spin(MS, other); };
    during(GLOBAL, leave_branch, CUDA_SUCCESS, CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
}

SCENARIO(forked_child) {
    int status;
    OK(spin(MS));
    if (fork() == 0) {
        EQUAL(cuInit(0), CUDA_ERROR_NOT_INITIALIZED);
        EQUAL(spin(MS), CUDA_ERROR_NOT_INITIALIZED);
        exit(0);
    }
    wait(&status);
    OK(status);
    OK(spin(MS));
}

// One of two ranks' parts in a collective of 2 ms, which sets `*done` once both have started.
static CUresult meet(CUstream stream, int *done) {
    CUmodule module;
    CUfunction kernel;
    OK(cuModuleLoadData(&module, ".entry meet(.param .u64 ns, .param .u64 simulated_behaviour) { ret; }"));
    OK(cuModuleGetFunction(&kernel, module, "meet"));
    struct {
        uint64_t group, ranks;
        void (*send)(int **), (*compute)(int **);
        int **data;
        size_t data_bytes;
    } behaviour{42, 2, nullptr, [](int **done) { **done = 1; }, &done, sizeof done}, *pointer = &behaviour;
    uint64_t ns = 2 * MS;
    void *arguments[] = {&ns, &pointer};
    return cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, arguments, nullptr);
}

SCENARIO(late_rank) {
    int done = 0;
    OK(spin(3 * MS));
    OK(meet(nullptr, &done));
    OK(cuCtxSynchronize());
    CHECK(done);
}

// The other rank starts only once this one has seen that nothing but its stream waits.
SCENARIO(early_rank) {
    int done = 0;
    CUstream stream = new_stream(), follower = new_stream(), independent = new_stream();
    OK(meet(stream, &done));
    CUevent met = recorded(stream);
    OK(cuStreamWaitEvent(follower, met, 0));
    OK(spin(5 * MS, follower));
    OK(spin(4 * MS, independent));
    OK(cuStreamSynchronize(independent));
    EQUAL(cuEventQuery(met), CUDA_ERROR_NOT_READY);
    EQUAL(cuStreamQuery(follower), CUDA_ERROR_NOT_READY);
    CHECK(!done);
    std::thread other([] { OK(system(("/proc/" + std::to_string(getpid()) + "/exe late_rank").c_str())); });
    OK(cuStreamSynchronize(follower));
    CHECK(done);
    other.join();
}
