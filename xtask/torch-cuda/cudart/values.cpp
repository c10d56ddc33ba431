#include "values.h"

#include <cstring>

#include "../stand_in.h"

namespace values {
namespace {
template <typename T>
Compute read_fill(void **arguments, Operands &operands) {
    operands.count = *static_cast<int *>(arguments[0]);
    memcpy(operands.functor, arguments[1], sizeof(T));
    operands.output = *static_cast<void **>(arguments[2]);
    if (operands.count * sizeof(T) > SMALL_BYTES) return nullptr;
    return [](const void *data) {
        auto &fill = *static_cast<const Operands *>(data);
        for (int64_t at = 0; at < fill.count; at++) memcpy(static_cast<T *>(fill.output) + at, fill.functor, sizeof(T));
    };
}
}  // namespace

Reader reader_for(const char *kernel) {
    const char *functor = strstr(kernel, "11FillFunctorI");
    if (!functor || !strstr(kernel, "vectorized_elementwise_kernel")) return nullptr;
    char type = functor[strlen("11FillFunctorI")];
    if (strchr("ld", type)) return read_fill<int64_t>;
    if (strchr("if", type)) return read_fill<int32_t>;
    return strchr("bah", type) ? read_fill<int8_t> : nullptr;
}
}  // namespace values
