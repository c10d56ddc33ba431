#include "values.h"

#include <cmath>
#include <cstring>

namespace values {
namespace {
// More would cost the host longer than a launch does.
constexpr int64_t MOST_ELEMENTS = 4096;

// Calls `use` with a null pointer to that type, if it is one that has values here.
template <typename Use>
void as_type(char type, Use use) {
    switch (type) {
        case 'b':
        case 'h': return use(static_cast<uint8_t *>(nullptr));
        case 'i': return use(static_cast<int32_t *>(nullptr));
        case 'l': return use(static_cast<int64_t *>(nullptr));
        case 'f': return use(static_cast<float *>(nullptr));
        case 'd': return use(static_cast<double *>(nullptr));
    }
}

// Zero for a type that has no values here.
size_t size_of(char type) {
    size_t size = 0;
    as_type(type, [&](auto *typed) { size = sizeof *typed; });
    return size;
}

double get(char type, const void *data, int64_t index = 0) {
    double value = 0;
    as_type(type, [&](auto *typed) { value = static_cast<decltype(typed)>(const_cast<void *>(data))[index]; });
    return value;
}

void set(const Tensor &tensor, int64_t index, double value) {
    if (tensor.type == 'b') value = value != 0;
    as_type(tensor.type, [&](auto *typed) { static_cast<decltype(typed)>(tensor.data)[index] = value; });
}

void map(const void *data) {
    auto &[output, inputs, combine, constant] = *static_cast<const Operands *>(data);
    for (int64_t index = 0; index < output.count; index++) {
        auto element = [&](const Tensor &input, double otherwise) {
            return input.data ? get(input.type, input.data, index) : otherwise;
        };
        set(output, index, combine(element(inputs[0], constant), element(inputs[1], constant)));
    }
}

void reduce(const void *data) {
    auto &[output, inputs, combine, identity] = *static_cast<const Operands *>(data);
    double all = identity;
    for (int64_t index = 0; index < inputs[0].count; index++) all = combine(get(inputs[0].type, inputs[0].data, index), all);
    set(output, 0, all);
}

// The counts are bytes.
void concatenate(const void *data) {
    auto &operands = *static_cast<const Operands *>(data);
    char *to = static_cast<char *>(operands.output.data);
    for (const Tensor &input : operands.inputs) {
        if (input.count > 0) to = static_cast<char *>(mempcpy(to, input.data, input.count));
    }
}

using Combine = double (*)(double, double);
constexpr Combine FIRST = [](double a, double) { return a; };
constexpr Combine ABSOLUTE = [](double a, double) { return std::abs(a); };
constexpr Combine SUM = [](double a, double b) { return a + b; };
constexpr Combine DIFFERENCE = [](double a, double b) { return a - b; };
constexpr Combine MOST = [](double a, double b) { return std::max(a, b); };
constexpr Combine LEAST = [](double a, double b) { return std::min(a, b); };
// By PyTorch's `EqOpType` and `OpType`.
constexpr Combine EQUALITIES[] = {[](double a, double b) -> double { return a == b; },
                                  [](double a, double b) -> double { return a != b; }};
constexpr Combine ORDERS[] = {[](double a, double b) -> double { return a >= b; },
                              [](double a, double b) -> double { return a > b; },
                              [](double a, double b) -> double { return a <= b; },
                              [](double a, double b) -> double { return a < b; }};

bool has(const std::string &kernel, const char *part) { return kernel.find(part) != std::string::npos; }

// What follows `part` in the name, or nothing.
const char *after(const std::string &kernel, const char *part) {
    return has(kernel, part) ? kernel.c_str() + kernel.find(part) + strlen(part) : "";
}

// The arguments of an elementwise kernel start with its count, its functor, and its output and inputs.
Compute read_map(void **arguments, Operands &operands, char output, char input, int inputs, Combine combine) {
    int count = *static_cast<int *>(arguments[0]);
    auto tensors = static_cast<void **>(arguments[2]);
    operands.output = {output, tensors[0], count};
    for (int index = 0; index < inputs; index++) operands.inputs[index] = {input, tensors[1 + index], count};
    operands.combine = combine;
    return count <= MOST_ELEMENTS && size_of(output) && size_of(input) ? map : nullptr;
}

// Its functor holds which comparison it is and, if it has one input, a constant.
Reader comparison(char type, int inputs, const Combine *comparisons) {
    return [=](void **arguments, dim3, Operands &operands) {
        auto functor = static_cast<char *>(arguments[1]);
        if (inputs == 1) operands.constant = get(type, functor + std::max(sizeof(int), size_of(type)));
        return read_map(arguments, operands, 'b', type, inputs, comparisons[*reinterpret_cast<int *>(functor)]);
    };
}

Reader unary(char output, char input, Combine combine) {
    return [=](void **arguments, dim3, Operands &operands) { return read_map(arguments, operands, output, input, 1, combine); };
}

// Of 64-bit integers. Its functor holds the constant, if it has one, and then the second operand's factor.
Reader addition(int inputs) {
    return [=](void **arguments, dim3, Operands &operands) {
        auto functor = static_cast<int64_t *>(arguments[1]);
        int64_t factor = functor[2 - inputs];
        operands.constant = functor[0];
        return std::abs(factor) == 1 ? read_map(arguments, operands, 'l', 'l', inputs, factor > 0 ? SUM : DIFFERENCE) : nullptr;
    };
}

Reader elementwise(const std::string &kernel) {
    if (has(kernel, "LoadWithCast")) {
        if (!has(kernel, "direct_copy_kernel_cuda")) return nullptr;
        // Its loader and its storer start with a `ScalarType`.
        return [](void **arguments, dim3, Operands &operands) {
            auto type = [](void *holder) { return "h??il?fd???b?"[std::min<int>(*static_cast<int8_t *>(holder), 12)]; };
            return read_map(arguments, operands, type(arguments[6]), type(arguments[5]), 1, FIRST);
        };
    }
    if (char type = *after(kernel, "11FillFunctorI")) {
        return [=](void **arguments, dim3, Operands &operands) {
            operands.constant = get(type, arguments[1]);
            return read_map(arguments, operands, type, type, 0, FIRST);
        };
    }
    if (char type = *after(kernel, "16CompareEqFunctorI")) return comparison(type, has(kernel, "UnaryFunctor") ? 1 : 2, EQUALITIES);
    if (char type = *after(kernel, "21compare_scalar_kernelI")) return comparison(type, 1, ORDERS);
    if (char type = *after(kernel, "14CompareFunctorI")) return comparison(type, 2, ORDERS);
    if (has(kernel, "15CUDAFunctor_addIl")) return addition(2);
    if (has(kernel, "21CUDAFunctorOnSelf_addIl")) return addition(1);
    if (char type = *after(kernel, "10AbsFunctorI")) return unary(type, type, ABSOLUTE);
    if (const char *types = after(kernel, "27converting_copy_kernel_cudaI"); *types) return unary(types[1], types[0], FIRST);
    return nullptr;
}

// The start of `ReduceOp`, in ATen/native/cuda/Reduce.cuh.
template <typename T>
struct ReduceOp {
    static constexpr int MOST_DIMENSIONS = 25;
    template <int TENSORS>
    struct Offsets {
        int dimensions;
        uint32_t sizes[MOST_DIMENSIONS][3], strides[MOST_DIMENSIONS][TENSORS];
    };

    char functor;
    T identity;
    int element_bytes, inputs, outputs, rest_of_the_config[13];
    Offsets<1> input_offsets;
    Offsets<2> output_offsets;
    void *input, *output;
};

Reader reduction(const std::string &kernel) {
    char type = *after(kernel, "8ReduceOpI");
    Combine combine = nullptr;
    if (has(kernel, "11sum_functor")) combine = SUM;
    if (has(kernel, "13MaxNanFunctor") || (type == 'b' && has(kernel, "14or_kernel_cuda"))) combine = MOST;
    if (has(kernel, "13MinNanFunctor") || (type == 'b' && has(kernel, "15and_kernel_cuda"))) combine = LEAST;
    if (!combine) return nullptr;
    return [=](void **arguments, dim3, Operands &operands) {
        Compute compute = nullptr;
        as_type(type, [&](auto *typed) {
            auto &op = *static_cast<ReduceOp<std::remove_pointer_t<decltype(typed)>> *>(arguments[0]);
            bool is_dense = op.inputs == 1 || (op.input_offsets.dimensions == 1 && op.input_offsets.strides[0][0] == sizeof *typed);
            operands = {{type, op.output, 1}, {{type, op.input, op.inputs}}, combine, static_cast<double>(op.identity)};
            if (op.outputs == 1 && op.inputs <= MOST_ELEMENTS && is_dense) compute = reduce;
        });
        return compute;
    };
}

// Of vectors only. There is a row of blocks for each input.
Reader concatenation(const std::string &kernel) {
    int element_bytes = atoi(after(kernel, "10OpaqueTypeILj")), slots = atoi(after(kernel, "EEEjLi1ELi"));
    if (!element_bytes || !slots) return nullptr;
    return [=](void **arguments, dim3 grid, Operands &operands) -> Compute {
        // `CatArrInputTensorMetadata` has arrays of pointers, offsets, sizes and counts.
        auto inputs = static_cast<void **>(arguments[1]);
        auto counts = reinterpret_cast<uint32_t *>(inputs + slots) + 2 * slots;
        bool is_first_batch = *reinterpret_cast<uint32_t *>(inputs + slots) == 0;
        if (grid.y > Operands::MOST_INPUTS || !is_first_batch) return nullptr;
        operands.output.data = *static_cast<void **>(arguments[0]);
        for (unsigned index = 0; index < grid.y; index++) {
            operands.inputs[index] = {'h', inputs[index], int64_t{counts[index]} * element_bytes};
            if (counts[index] > MOST_ELEMENTS) return nullptr;
        }
        return concatenate;
    };
}
}  // namespace

Reader reader_for(const std::string &kernel) {
    if (has(kernel, "vectorized_elementwise_kernel") || has(kernel, "unrolled_elementwise_kernel")) return elementwise(kernel);
    if (has(kernel, "13reduce_kernel")) return reduction(kernel);
    if (has(kernel, "CatArrayBatchedCopy") && has(kernel, "_contig")) return concatenation(kernel);
    return nullptr;
}
}  // namespace values
