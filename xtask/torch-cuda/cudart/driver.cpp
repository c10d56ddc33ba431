#include "driver.h"

#include <dlfcn.h>

#include <cstring>

namespace {
thread_local int thread_device;
thread_local bool has_context;
thread_local cudaError_t last_error;

CUresult not_supported() { return CUDA_ERROR_NOT_SUPPORTED; }

// The simulator's export table for a runtime.
struct RuntimeTable {
    void (*enter)(uint32_t callback);
    void (*exit)(uint32_t result);
};

const RuntimeTable *runtime_table() {
    static const void *table = [] {
        CUuuid id;
        memcpy(id.bytes, "stepscope-cudart", sizeof id.bytes);
        const void *found = nullptr;
        DRIVER(cuGetExportTable)(&found, &id);
        return found;
    }();
    return static_cast<const RuntimeTable *>(table);
}
}  // namespace

namespace driver {
void *find(const char *name, int version, uint64_t flags) {
    static auto get_proc_address = [] {
        void *library = dlopen("libcuda.so.1", RTLD_NOW);
        return reinterpret_cast<decltype(&cuGetProcAddress)>(library ? dlsym(library, "cuGetProcAddress_v2") : nullptr);
    }();
    void *address = nullptr;
    if (get_proc_address) get_proc_address(name, &address, version, flags, nullptr);
    // PyTorch insists on finding functions that it never calls.
    return address ? address : reinterpret_cast<void *>(not_supported);
}

CUresult initialise() {
    static CUresult result = DRIVER(cuInit)(0);
    return result;
}

CUresult bind_context() {
    if (has_context) return CUDA_SUCCESS;
    CUcontext context;
    CUresult result = initialise()
        ?: DRIVER(cuDevicePrimaryCtxRetain)(&context, thread_device)
        ?: DRIVER(cuCtxSetCurrent)(context);
    has_context = result == CUDA_SUCCESS;
    return result;
}

int device() { return thread_device; }

CUresult set_device(int ordinal) {
    CUdevice known;
    if (CUresult error = initialise() ?: DRIVER(cuDeviceGet)(&known, ordinal)) return error;
    has_context = has_context && ordinal == thread_device;
    thread_device = ordinal;
    return bind_context();
}

cudaError_t noted(CUresult result) {
    auto error = static_cast<cudaError_t>(result);
    if (error != cudaSuccess && error != cudaErrorNotReady) last_error = error;
    return error;
}

RuntimeCall::RuntimeCall(CUpti_runtime_api_trace_cbid callback) {
    if (auto table = runtime_table()) table->enter(callback);
}

RuntimeCall::~RuntimeCall() {
    if (auto table = runtime_table()) table->exit(last_error);
}
}  // namespace driver

extern "C" {
cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorName(cudaError_t error) {
    const char *name = nullptr;
    DRIVER(cuGetErrorName)(static_cast<CUresult>(error), &name);
    return name ? name : "unknown error";
}

const char *cudaGetErrorString(cudaError_t error) { return cudaGetErrorName(error); }

cudaError_t cudaRuntimeGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

// Without a driver, the version is zero and that is no error.
cudaError_t cudaDriverGetVersion(int *version) {
    *version = 0;
    DRIVER(cuDriverGetVersion)(version);
    return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **address, unsigned version,
                                             unsigned long long flags, cudaDriverEntryPointQueryResult *status) {
    *address = driver::find(name, version, flags);
    if (status) *status = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}
}
