// cuBLAS: a kernel for each product.
#include "../products.h"

namespace {
struct Handle {
    cudaStream_t stream;
    int math_mode;
    int pointer_mode;
};

int multiply(const Handle *handle, int type, double outputs, double depth) {
    constexpr int TF32_TENSOR_OP_MATH = 3, MODE_BITS = 15;
    const Precision &precision = precision_of(type, (handle->math_mode & MODE_BITS) == TF32_TENSOR_OP_MATH);
    return launch_product(precision.gemm_kernel, precision, outputs, depth, handle->stream);
}
}  // namespace

#define SETTER(name, field)                                \
    int name(Handle *handle, decltype(Handle::field) to) { \
        handle->field = to;                                \
        return 0;                                          \
    }
#define GETTER(name, field)                                   \
    int name(Handle *handle, decltype(Handle::field) *into) { \
        *into = handle->field;                                \
        return 0;                                             \
    }

extern "C" {
CREATE_AND_DESTROY(Handle, cublasCreate_v2, cublasDestroy_v2)
IGNORED(cublasSetWorkspace_v2)
SETTER(cublasSetStream_v2, stream)
GETTER(cublasGetStream_v2, stream)
SETTER(cublasSetMathMode, math_mode)
GETTER(cublasGetMathMode, math_mode)
SETTER(cublasSetPointerMode_v2, pointer_mode)
GETTER(cublasGetPointerMode_v2, pointer_mode)

int cublasSdot_v2(Handle *handle, int length) { return multiply(handle, CUDA_R_32F, 1, length); }

int cublasDotEx(Handle *handle, int length, Unread, int type) { return multiply(handle, type, 1, length); }

int cublasSgemv_v2(Handle *handle, int, int m, int n) { return multiply(handle, CUDA_R_32F, m, n); }

int cublasSgemm_v2(Handle *handle, int, int, int m, int n, int k) {
    return multiply(handle, CUDA_R_32F, 1.0 * m * n, k);
}

int cublasGemmEx(Handle *handle, int, int, int m, int n, int k, Unread, Unread, int type) {
    return multiply(handle, type, 1.0 * m * n, k);
}

int cublasSgemmEx(Handle *handle, int, int, int m, int n, int k, Unread, Unread, int type) {
    return multiply(handle, type, 1.0 * m * n, k);
}

int cublasSgemmStridedBatched(Handle *handle, int, int, int m, int n, int k, Unread /* alpha */,
                              Unread /* A */, int, long, Unread /* B */, int, long, Unread /* beta */,
                              Unread /* C */, int, long, int batch) {
    return multiply(handle, CUDA_R_32F, 1.0 * batch * m * n, k);
}

int cublasGemmStridedBatchedEx(Handle *handle, int, int, int m, int n, int k, Unread /* alpha */,
                               Unread /* A */, int type, int, long, Unread /* B */, int, int, long,
                               Unread /* beta */, Unread /* C */, int, int, long, int batch) {
    return multiply(handle, type, 1.0 * batch * m * n, k);
}
}
