// How the runtime reaches the driver: by `cuGetProcAddress`, like NVIDIA's, so that a profiler's hooks see it.
#pragma once
#include <cuda.h>
#include <cupti_runtime_cbid.h>

#include "../stand_in.h"

namespace driver {
// A function that the driver lacks is found all the same, and fails when it is called.
void *find(const char *name, int version = CUDA_VERSION, uint64_t flags = 0);
CUresult initialise();
// Makes the primary context of the thread's device current, unless it is already.
CUresult bind_context();
// The thread's device.
int device();
CUresult set_device(int ordinal);
// Keeps an error for `cudaGetLastError`. The driver and the runtime number their errors alike.
cudaError_t noted(CUresult result);

// While one lives, CUPTI records a call of the runtime in place of the driver's calls on this thread.
class RuntimeCall {
  public:
    explicit RuntimeCall(CUpti_runtime_api_trace_cbid callback);
    ~RuntimeCall();
};
}  // namespace driver

// A function of the driver. cuda.h turns `name` into its newest ABI, but not in the string.
#define DRIVER(name) DRIVER_AS(decltype(&name), #name)
#define DRIVER_AS(Type, text)                                          \
    ([] {                                                              \
        static auto function = reinterpret_cast<Type>(driver::find(text)); \
        return function;                                               \
    }())

// Calls the driver in the thread's context, and gives the runtime's result.
#define IN_CONTEXT(name, ...) \
    driver::noted(driver::bind_context() ?: DRIVER_AS(decltype(&name), #name)(__VA_ARGS__))
// The same for a function that needs no context.
#define INITIALISED(name, ...) \
    driver::noted(driver::initialise() ?: DRIVER_AS(decltype(&name), #name)(__VA_ARGS__))

#define RUNTIME_CALL(callback) driver::RuntimeCall traced(CUPTI_RUNTIME_TRACE_CBID_##callback)
