// Kernels. No code of theirs is ever loaded: at its first launch each becomes an empty kernel of the same name,
// whose parameters tell the simulator how long it lasts and what it does.
#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "driver.h"
#include "values.h"

namespace {
struct Launch {
    dim3 grid, block;
    size_t shared_bytes;
    cudaStream_t stream;
};

struct Kernel {
    const char *name = nullptr;
    bool is_loaded = false;
    CUfunction function = nullptr;
    double ns_per_thread = 0;
    // `torch.cuda._sleep`, whose cycles are nanoseconds here.
    bool is_sleep = false;
    values::Reader read_arguments;
};

struct Registry {
    std::mutex lock;
    // PyTorch's kernels, by the host function that stands for each.
    std::unordered_map<const void *, Kernel> by_stub;
    // The other libraries' kernels.
    std::map<std::string, Kernel> by_name;
};

// Never destroyed, since PyTorch's destructors still launch.
Registry &registry() {
    static Registry *registry = new Registry;
    return *registry;
}

// The simulator's functions belong to no device, so one serves all.
cudaError_t load(Kernel &kernel) {
    if (kernel.is_loaded) return cudaSuccess;
    // A thread moves about 100 bytes at 2 TB/s, and one of a fused optimizer 16 times as many.
    kernel.ns_per_thread = strstr(kernel.name, "multi_tensor_apply") ? 0.8 : 0.05;
    kernel.is_sleep = strstr(kernel.name, "11spin_kernelEl");
    kernel.read_arguments = values::reader_for(kernel.name);
    std::string ptx = std::string(".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry ") + kernel.name +
                      "(.param .u64 nanoseconds, .param .u64 simulated_behaviour) { ret; }";
    CUmodule module;
    cudaError_t error = IN_CONTEXT(cuModuleLoadData, &module, ptx.c_str())
        ?: IN_CONTEXT(cuModuleGetFunction, &kernel.function, module, kernel.name);
    kernel.is_loaded = error == cudaSuccess;
    return error;
}

cudaError_t launch(const Kernel &kernel, Launch at, uint64_t ns, const Behaviour *behaviour) {
    void *arguments[] = {&ns, &behaviour};
    return IN_CONTEXT(cuLaunchKernel, kernel.function, at.grid.x, at.grid.y, at.grid.z, at.block.x, at.block.y,
                      at.block.z, at.shared_bytes, at.stream, arguments, nullptr);
}

cudaError_t launch_registered(const void *stub, Launch at, void **arguments) {
    std::unique_lock hold(registry().lock);
    auto found = registry().by_stub.find(stub);
    if (found == registry().by_stub.end()) return driver::noted(CUDA_ERROR_NOT_FOUND);
    Kernel &kernel = found->second;
    if (cudaError_t error = load(kernel)) return error;
    hold.unlock();

    constexpr double FIXED_NS = 2000;
    double threads = 1.0 * at.grid.x * at.grid.y * at.grid.z * at.block.x * at.block.y * at.block.z;
    double ns = kernel.is_sleep ? standInSlowed(*static_cast<int64_t *>(arguments[0]))
                                : FIXED_NS + standInSlowed(threads * kernel.ns_per_thread);
    values::Operands operands{};
    Behaviour behaviour{.data = &operands, .data_bytes = sizeof operands};
    if (kernel.read_arguments) behaviour.compute = kernel.read_arguments(arguments, at.grid, operands);
    return launch(kernel, at, ns, behaviour.compute ? &behaviour : nullptr);
}

// Between `<<<...>>>` and the stub that it calls.
thread_local std::vector<Launch> configurations;
}  // namespace

extern "C" {
double standInSlowed(double ns) {
    static double slowdown = setting("STAND_IN_SLOWDOWN", 1);
    return ns * slowdown;
}

cudaError_t standInLaunch(const std::string &name, double blocks, double ns, cudaStream_t stream,
                          const Behaviour *behaviour) {
    std::unique_lock hold(registry().lock);
    auto &[kept_name, kernel] = *registry().by_name.try_emplace(name).first;
    kernel.name = kept_name.c_str();
    if (cudaError_t error = load(kernel)) return error;
    hold.unlock();
    return launch(kernel, {dim3(std::max(blocks, 1.0)), dim3(256), 0, stream}, ns, behaviour);
}

// What the code that nvcc generates calls, as crt/host_runtime.h has it.
void **__cudaRegisterFatBinary(void *) {
    static void *handle;
    return &handle;
}
void __cudaRegisterFatBinaryEnd(void **) {}
void __cudaUnregisterFatBinary(void **) {}
void __cudaRegisterVar() {}
char __cudaInitModule(void **) { return 1; }

void __cudaRegisterFunction(void **, const char *stub, char *, const char *name) {
    std::lock_guard hold(registry().lock);
    registry().by_stub[stub].name = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
    configurations.push_back({grid, block, shared_bytes, stream});
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes, cudaStream_t *stream) {
    const Launch &last = configurations.back();
    std::tie(*grid, *block, *shared_bytes, *stream) = std::tie(last.grid, last.block, last.shared_bytes, last.stream);
    configurations.pop_back();
    return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void **kernel, const void *stub) {
    *kernel = stub;
    return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void *stub, dim3 grid, dim3 block, void **arguments, size_t shared_bytes,
                             cudaStream_t stream) {
    RUNTIME_CALL(cudaLaunchKernel_v7000);
    return launch_registered(stub, {grid, block, shared_bytes, stream}, arguments);
}

cudaError_t __cudaLaunchKernel(const void *stub, dim3 grid, dim3 block, void **arguments, size_t shared_bytes,
                               cudaStream_t stream) {
    return cudaLaunchKernel(stub, grid, block, arguments, shared_bytes, stream);
}

cudaError_t cudaLaunchCooperativeKernel(const void *stub, dim3 grid, dim3 block, void **arguments,
                                        size_t shared_bytes, cudaStream_t stream) {
    RUNTIME_CALL(cudaLaunchCooperativeKernel_v9000);
    return launch_registered(stub, {grid, block, shared_bytes, stream}, arguments);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *stub, void **arguments) {
    RUNTIME_CALL(cudaLaunchKernelExC_v11060);
    return launch_registered(stub, {config->gridDim, config->blockDim, config->dynamicSmemBytes, config->stream},
                             arguments);
}

cudaError_t cudaFuncSetAttribute(const void *, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *) {
    *attributes = {};
    attributes->maxThreadsPerBlock = 1024;
    attributes->numRegs = 32;
    attributes->ptxVersion = attributes->binaryVersion = 90;
    attributes->maxDynamicSharedSizeBytes = 48 << 10;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *, int block_threads, size_t) {
    constexpr int MOST_BLOCKS = 32, MOST_THREADS = 2048;
    *blocks = std::min(MOST_BLOCKS, MOST_THREADS / block_threads);
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *stub, int block_threads,
                                                                   size_t shared_bytes, unsigned) {
    return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, stub, block_threads, shared_bytes);
}
}
