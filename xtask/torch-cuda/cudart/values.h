// The few kernels of PyTorch that do compute, on small tensors, because frameworks branch on their results:
// fills, casts, comparisons, sums of integers, reductions to one number, and joining vectors.
//
// A kernel is known by its mangled name, and its arguments are laid out as in the tests' version of PyTorch.
#pragma once
#include <cstdint>
#include <functional>

#include "../stand_in.h"

namespace values {
// Elements of one type, which is a letter as in mangled names.
struct Tensor {
    char type;
    void *data;
    int64_t count;
};

// All that a kernel needs to run. The simulator keeps a copy until it does.
struct Operands {
    static constexpr int MOST_INPUTS = 8;
    Tensor output;
    Tensor inputs[MOST_INPUTS];
    // Of an input's element and the other input's, or the constant, or the result so far.
    double (*combine)(double, double);
    double constant;
};

using Compute = void (*)(const void *operands);
// Fills `operands` from a launch, and gives what computes on them, or null if nothing should.
using Reader = std::function<Compute(void **arguments, dim3 grid, Operands &operands)>;

// Empty for a kernel that never computes.
Reader reader_for(const std::string &kernel);
}  // namespace values
