// What the stand-in runtime offers to the other stand-in libraries.
#pragma once
#include <cuda_runtime_api.h>

#include <cstdint>
#include <cstdlib>
#include <string>

// A kernel's second parameter, which tells the simulator what it does. See "Collectives and values" in
// docs/simulator.md.
struct Behaviour {
    uint64_t group = 0;
    uint64_t ranks = 0;
    void (*send)(const void *data) = nullptr;
    void (*compute)(const void *data) = nullptr;
    const void *data = nullptr;
    size_t data_bytes = 0;
};

// Tensors of up to this many bytes may decide what a job does next, so they get their values.
constexpr size_t SMALL_BYTES = 64 << 10;

extern "C" {
// Launches a kernel through the driver API, as NVIDIA's libraries do.
cudaError_t standInLaunch(const std::string &name, double blocks, double ns, cudaStream_t stream,
                          const Behaviour *behaviour = nullptr);
// How long work lasts on this process's device, if it lasts `ns` on one of nominal speed.
double standInSlowed(double ns);
}

inline double setting(const char *variable, double otherwise) {
    const char *text = getenv(variable);
    return text ? atof(text) : otherwise;
}
