// cuBLASLt: a kernel for each product.
#include <cstring>

#include "../products.h"

namespace {
struct Preference {};

struct Product {
    int compute_type;
};

struct Matrix {
    int type;
    uint64_t rows, columns;
    int batch;
};
}  // namespace

extern "C" {
size_t cublasLtGetVersion() { return 130400; }

CREATE_AND_DESTROY(Preference, cublasLtCreate, cublasLtDestroy)
CREATE_AND_DESTROY(Preference, cublasLtMatmulPreferenceCreate, cublasLtMatmulPreferenceDestroy)
IGNORED(cublasLtMatmulPreferenceSetAttribute)
IGNORED(cublasLtMatmulDescSetAttribute)

int cublasLtMatmulDescCreate(Product **product, int compute_type) {
    *product = new Product{compute_type};
    return 0;
}

int cublasLtMatmulDescDestroy(Product *product) {
    delete product;
    return 0;
}

int cublasLtMatrixLayoutCreate(Matrix **matrix, int type, uint64_t rows, uint64_t columns) {
    *matrix = new Matrix{type, rows, columns, 1};
    return 0;
}

int cublasLtMatrixLayoutDestroy(Matrix *matrix) {
    delete matrix;
    return 0;
}

int cublasLtMatrixLayoutSetAttribute(Matrix *matrix, int attribute, const int *value) {
    constexpr int BATCH_COUNT = 5;
    if (attribute == BATCH_COUNT) matrix->batch = *value;
    return 0;
}

// All zeroes are an algorithm that works and needs no workspace.
int cublasLtMatmulAlgoGetHeuristic(Unread, Unread, Unread, Unread, Unread, Unread, Unread, int, void *results,
                                   int *count) {
    constexpr size_t RESULT_BYTES = 96;
    memset(results, 0, RESULT_BYTES);
    *count = 1;
    return 0;
}

int cublasLtMatmul(Unread, const Product *product, Unread /* alpha */, Unread, const Matrix *a, Unread,
                   Unread /* B */, Unread /* beta */, Unread, Unread /* C */, Unread, const Matrix *d,
                   Unread /* algorithm */, Unread /* workspace */, size_t, cudaStream_t stream) {
    constexpr int COMPUTE_32F_FAST_TF32 = 77;
    const Precision &precision = precision_of(a->type, product->compute_type == COMPUTE_32F_FAST_TF32);
    // Transposed or not, A has D's rows on one side.
    double depth = 1.0 * a->rows * a->columns / d->rows;
    return launch_product(precision.gemm_kernel, precision, 1.0 * d->batch * d->rows * d->columns, depth, stream);
}
}
