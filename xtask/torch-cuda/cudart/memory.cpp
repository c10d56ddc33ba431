// Allocations, copies and memsets.
#include <algorithm>

#include "driver.h"

namespace {
CUdeviceptr on_device(const void *pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }
}  // namespace

extern "C" {
cudaError_t cudaMalloc(void **pointer, size_t bytes) {
    *pointer = nullptr;
    return bytes == 0 ? cudaSuccess : IN_CONTEXT(cuMemAlloc, reinterpret_cast<CUdeviceptr *>(pointer), bytes);
}

cudaError_t cudaFree(void *pointer) { return IN_CONTEXT(cuMemFree, on_device(pointer)); }

cudaError_t cudaHostAlloc(void **pointer, size_t bytes, unsigned flags) {
    return IN_CONTEXT(cuMemHostAlloc, pointer, std::max<size_t>(bytes, 1), flags);
}

cudaError_t cudaMallocHost(void **pointer, size_t bytes) { return cudaHostAlloc(pointer, bytes, 0); }

cudaError_t cudaFreeHost(void *pointer) { return IN_CONTEXT(cuMemFreeHost, pointer); }

cudaError_t cudaHostRegister(void *pointer, size_t bytes, unsigned flags) {
    return IN_CONTEXT(cuMemHostRegister, pointer, bytes, flags);
}

cudaError_t cudaHostUnregister(void *pointer) { return IN_CONTEXT(cuMemHostUnregister, pointer); }

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) { return IN_CONTEXT(cuMemGetInfo, free, total); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *found, const void *pointer) {
    *found = {};
    CUpointer_attribute attributes[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                                        CU_POINTER_ATTRIBUTE_DEVICE_POINTER, CU_POINTER_ATTRIBUTE_HOST_POINTER};
    void *fields[] = {&found->type, &found->device, &found->devicePointer, &found->hostPointer};
    return IN_CONTEXT(cuPointerGetAttributes, std::size(fields), attributes, fields, on_device(pointer));
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, cudaMemcpyKind) {
    RUNTIME_CALL(cudaMemcpy_v3020);
    return IN_CONTEXT(cuMemcpy, on_device(to), on_device(from), bytes);
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
    RUNTIME_CALL(cudaMemcpyAsync_v3020);
    switch (kind) {
        case cudaMemcpyHostToDevice:
            return IN_CONTEXT(cuMemcpyHtoDAsync, on_device(to), from, bytes, stream);
        case cudaMemcpyDeviceToHost:
            return IN_CONTEXT(cuMemcpyDtoHAsync, to, on_device(from), bytes, stream);
        case cudaMemcpyDeviceToDevice:
            return IN_CONTEXT(cuMemcpyDtoDAsync, on_device(to), on_device(from), bytes, stream);
        default:
            return IN_CONTEXT(cuMemcpyAsync, on_device(to), on_device(from), bytes, stream);
    }
}

cudaError_t cudaMemcpyPeerAsync(void *to, int, const void *from, int, size_t bytes, cudaStream_t stream) {
    RUNTIME_CALL(cudaMemcpyPeerAsync_v4000);
    return IN_CONTEXT(cuMemcpyAsync, on_device(to), on_device(from), bytes, stream);
}

cudaError_t cudaMemcpy2DAsync(void *to, size_t to_pitch, const void *from, size_t from_pitch, size_t width,
                              size_t height, cudaMemcpyKind, cudaStream_t stream) {
    RUNTIME_CALL(cudaMemcpy2DAsync_v3020);
    CUDA_MEMCPY2D copy{};
    copy.srcMemoryType = copy.dstMemoryType = CU_MEMORYTYPE_UNIFIED;
    copy.srcDevice = on_device(from);
    copy.srcPitch = from_pitch;
    copy.dstDevice = on_device(to);
    copy.dstPitch = to_pitch;
    copy.WidthInBytes = width;
    copy.Height = height;
    return IN_CONTEXT(cuMemcpy2DAsync, &copy, stream);
}

cudaError_t cudaMemset(void *pointer, int value, size_t bytes) {
    RUNTIME_CALL(cudaMemset_v3020);
    return IN_CONTEXT(cuMemsetD8, on_device(pointer), value, bytes);
}

cudaError_t cudaMemsetAsync(void *pointer, int value, size_t bytes, cudaStream_t stream) {
    RUNTIME_CALL(cudaMemsetAsync_v3020);
    return bytes == 0 ? cudaSuccess : IN_CONTEXT(cuMemsetD8Async, on_device(pointer), value, bytes, stream);
}
}
