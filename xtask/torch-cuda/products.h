// The kernels of matrix products and convolutions, which last their FLOPs over a rate like an H100's.
#pragma once
#include <library_types.h>

#include "stand_in.h"

struct Precision {
    double flops_per_ns;
    const char *gemm_kernel;
    // The types as the names of cuDNN's kernels spell them.
    const char *convolution_types;
};

constexpr Precision FP32{50e3,
                         "sm80_xmma_gemm_f32f32_f32f32_f32_tn_n_tilesize128x128x8_stage3_warpsize2x2x1_ffma_"
                         "aligna4_alignc4_execute_kernel__5x_cublas",
                         "f32f32_f32f32"};
constexpr Precision TF32{350e3,
                         "sm90_xmma_gemm_f32f32_tf32f32_f32_tn_n_tilesize128x128x32_warpgroupsize1x1x1_"
                         "execute_segment_k_off_kernel__5x_cublas",
                         "f32f32_tf32f32"};
constexpr Precision FP16{700e3, "nvjet_hsh_128x128_64x6_2x1_v_bz_TNT", "f16f16_f16f32"};
constexpr Precision BF16{700e3, "nvjet_tst_128x128_64x6_2x1_v_bz_TNT", "bf16bf16_bf16f32"};

inline const Precision &precision_of(int type, bool tf32_allowed) {
    if (type == CUDA_R_16F) return FP16;
    if (type == CUDA_R_16BF) return BF16;
    return tf32_allowed ? TF32 : FP32;
}

// Each of the `outputs` is a sum of `depth` products. Gives a status of cuBLAS or cuDNN, where zero is success.
inline int launch_product(const std::string &kernel, const Precision &precision, double outputs, double depth,
                          cudaStream_t stream) {
    constexpr double TILE = 128 * 128, FIXED_NS = 3000;
    constexpr int EXECUTION_FAILED = 13;
    double ns = FIXED_NS + standInSlowed(2 * outputs * depth / precision.flops_per_ns);
    return standInLaunch(kernel, outputs / TILE, ns, stream) == cudaSuccess ? 0 : EXECUTION_FAILED;
}

// An argument that a stand-in does not read. Those after the last one that it reads are not declared at all.
using Unread = const void *;

// A function that only succeeds.
#define IGNORED(name) \
    int name() { return 0; }

// The two functions that create and destroy an object which starts out empty.
#define CREATE_AND_DESTROY(Type, create, destroy) \
    int create(Type **made) {                     \
        *made = new Type{};                       \
        return 0;                                 \
    }                                             \
    int destroy(Type *made) {                     \
        delete made;                              \
        return 0;                                 \
    }
