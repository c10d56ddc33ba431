// The few kernels of PyTorch that do compute, on small tensors, because frameworks branch on their results.
#pragma once
#include <cstdint>

namespace values {
// What such a kernel was launched with. The simulator keeps a copy until the kernel runs.
struct Operands {
    int64_t count;
    void *output;
    const void *inputs[2];
    // The kernel's functor, which holds its constants.
    alignas(8) char functor[16];
};

using Compute = void (*)(const void *operands);
// Fills `operands` from a launch's arguments, and gives what computes on them: null if they are too large.
using Reader = Compute (*)(void **arguments, Operands &operands);

// By the kernel's mangled name. Null for one that computes nothing.
Reader reader_for(const char *kernel);
}  // namespace values
