// Devices and their properties.
#include "driver.h"

extern "C" {
cudaError_t cudaGetDeviceCount(int *count) {
    *count = 0;
    return driver::initialise() ? cudaErrorNoDevice : INITIALISED(cuDeviceGetCount, count);
}

cudaError_t cudaGetDevice(int *ordinal) {
    *ordinal = driver::device();
    return driver::noted(driver::initialise());
}

cudaError_t cudaSetDevice(int ordinal) { return driver::noted(driver::set_device(ordinal)); }

cudaError_t cudaDeviceSynchronize() {
    // From CUDA 13 on, the name stands for the form that takes a context.
    return driver::noted(driver::bind_context() ?: DRIVER_AS(decltype(&cuCtxSynchronize_v2), "cuCtxSynchronize")(nullptr));
}

cudaError_t cudaProfilerStart() { return cudaSuccess; }
cudaError_t cudaProfilerStop() { return cudaSuccess; }

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int device) {
    return INITIALISED(cuDeviceGetAttribute, value, static_cast<CUdevice_attribute>(attribute), device);
}

cudaError_t cudaDeviceGetPCIBusId(char *text, int capacity, int device) {
    return INITIALISED(cuDeviceGetPCIBusId, text, capacity, device);
}

// With peer access, PyTorch would go on to ask for memory pools and fabric handles.
cudaError_t cudaDeviceCanAccessPeer(int *can, int, int) {
    *can = 0;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    return IN_CONTEXT(cuCtxGetStreamPriorityRange, least, greatest);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
    cudaDeviceProp &all = *properties = {};
    if (cudaError_t error = INITIALISED(cuDeviceGetName, all.name, sizeof all.name, device)
            ?: INITIALISED(cuDeviceGetUuid, &all.uuid, device)
            ?: INITIALISED(cuDeviceTotalMem, &all.totalGlobalMem, device))
        return error;
    auto read = [device](auto &field, cudaDeviceAttr attribute) {
        int value = 0;
        cudaDeviceGetAttribute(&value, attribute, device);
        field = value;
    };
    read(all.major, cudaDevAttrComputeCapabilityMajor);
    read(all.minor, cudaDevAttrComputeCapabilityMinor);
    read(all.pciBusID, cudaDevAttrPciBusId);
    read(all.multiProcessorCount, cudaDevAttrMultiProcessorCount);
    read(all.warpSize, cudaDevAttrWarpSize);
    read(all.maxThreadsPerBlock, cudaDevAttrMaxThreadsPerBlock);
    read(all.maxThreadsPerMultiProcessor, cudaDevAttrMaxThreadsPerMultiProcessor);
    read(all.maxBlocksPerMultiProcessor, cudaDevAttrMaxBlocksPerMultiprocessor);
    for (int axis = 0; axis < 3; axis++) {
        read(all.maxThreadsDim[axis], static_cast<cudaDeviceAttr>(cudaDevAttrMaxBlockDimX + axis));
        read(all.maxGridSize[axis], static_cast<cudaDeviceAttr>(cudaDevAttrMaxGridDimX + axis));
    }
    read(all.sharedMemPerBlock, cudaDevAttrMaxSharedMemoryPerBlock);
    read(all.sharedMemPerBlockOptin, cudaDevAttrMaxSharedMemoryPerBlockOptin);
    read(all.sharedMemPerMultiprocessor, cudaDevAttrMaxSharedMemoryPerMultiprocessor);
    read(all.regsPerBlock, cudaDevAttrMaxRegistersPerBlock);
    read(all.regsPerMultiprocessor, cudaDevAttrMaxRegistersPerMultiprocessor);
    read(all.l2CacheSize, cudaDevAttrL2CacheSize);
    read(all.memoryBusWidth, cudaDevAttrGlobalMemoryBusWidth);
    read(all.unifiedAddressing, cudaDevAttrUnifiedAddressing);
    read(all.concurrentKernels, cudaDevAttrConcurrentKernels);
    read(all.canMapHostMemory, cudaDevAttrCanMapHostMemory);
    read(all.cooperativeLaunch, cudaDevAttrCooperativeLaunch);
    return cudaSuccess;
}
}
