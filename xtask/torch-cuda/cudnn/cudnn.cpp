// cuDNN's legacy API: convolutions and batch normalisation. The job's environment keeps PyTorch from the graph API.
#include <functional>
#include <numeric>
#include <vector>

#include "../products.h"

namespace {
constexpr int MAJOR = 9, MINOR = 28, PATCH = 1;

struct Handle {
    cudaStream_t stream;
};

struct Convolution {};

struct Tensor {
    int type;
    std::vector<int> sides;

    double elements() const { return std::accumulate(sides.begin(), sides.end(), 1.0, std::multiplies<>()); }
};

// `cudnnConvolutionFwdAlgoPerf_t`, and its like for the two backward passes.
struct Algorithm {
    int number = 1, status = 0;
    float milliseconds = 0;
    size_t workspace_bytes = 0;
    int is_deterministic = 1, math_type = 0, reserved[3] = {};
};

int offer_one(int *count, Algorithm *algorithms) {
    *count = 1;
    *algorithms = {};
    return 0;
}

int needs_none(size_t *bytes) {
    *bytes = 0;
    return 0;
}

// The three passes do the same arithmetic.
int convolve(const Handle *handle, const std::string &pass, const Tensor *filter, const Tensor *output) {
    constexpr int DATA_HALF = 2, DATA_BFLOAT16 = 9;
    const Precision &precision = filter->type == DATA_HALF ? FP16 : filter->type == DATA_BFLOAT16 ? BF16 : TF32;
    std::string kernel = "sm90_xmma_" + pass + "_implicit_gemm_" + precision.convolution_types +
                         "_f32_nhwckrsc_nhwc_tilesize128x128x32_execute_kernel__5x_cudnn";
    return launch_product(kernel, precision, output->elements(), filter->elements() / filter->sides[0], handle->stream);
}

int normalise(const Handle *handle, const char *kernel, const Tensor *input) {
    constexpr double FIXED_NS = 3000, ELEMENTS_PER_NS = 200, ELEMENTS_PER_BLOCK = 4096;
    double ns = FIXED_NS + standInSlowed(input->elements() / ELEMENTS_PER_NS);
    return standInLaunch(kernel, input->elements() / ELEMENTS_PER_BLOCK, ns, handle->stream);
}
}  // namespace

#define CHOICE_OF_ALGORITHM(pass)                                                                                  \
    int cudnnGetConvolution##pass##Algorithm_v7(Unread, Unread, Unread, Unread, Unread, int, int *count,           \
                                                Algorithm *algorithms) {                                           \
        return offer_one(count, algorithms);                                                                       \
    }                                                                                                              \
    int cudnnFindConvolution##pass##AlgorithmEx(Unread, Unread, Unread, Unread, Unread, Unread, Unread, Unread,    \
                                                int, int *count, Algorithm *algorithms) {                          \
        return offer_one(count, algorithms);                                                                       \
    }                                                                                                              \
    int cudnnGetConvolution##pass##WorkspaceSize(Unread, Unread, Unread, Unread, Unread, int, size_t *bytes) {     \
        return needs_none(bytes);                                                                                  \
    }

extern "C" {
size_t cudnnGetVersion() { return MAJOR * 10000 + MINOR * 100 + PATCH; }
size_t cudnnGetCudartVersion() { return CUDART_VERSION; }
const char *cudnnGetErrorString() { return "an error in the stand-in cuDNN"; }

int cudnnGetProperty(libraryPropertyType which, int *value) {
    *value = which == MAJOR_VERSION ? MAJOR : which == MINOR_VERSION ? MINOR : PATCH;
    return 0;
}

CREATE_AND_DESTROY(Handle, cudnnCreate, cudnnDestroy)
CREATE_AND_DESTROY(Tensor, cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor)
CREATE_AND_DESTROY(Tensor, cudnnCreateFilterDescriptor, cudnnDestroyFilterDescriptor)
CREATE_AND_DESTROY(Convolution, cudnnCreateConvolutionDescriptor, cudnnDestroyConvolutionDescriptor)
IGNORED(cudnnSetConvolutionNdDescriptor)
IGNORED(cudnnSetConvolutionGroupCount)
IGNORED(cudnnSetConvolutionMathType)
CHOICE_OF_ALGORITHM(Forward)
CHOICE_OF_ALGORITHM(BackwardData)
CHOICE_OF_ALGORITHM(BackwardFilter)

int cudnnSetStream(Handle *handle, cudaStream_t stream) {
    handle->stream = stream;
    return 0;
}

int cudnnSetTensorNdDescriptor(Tensor *tensor, int type, int dimensions, const int *sides) {
    *tensor = {type, {sides, sides + dimensions}};
    return 0;
}

int cudnnSetFilterNdDescriptor(Tensor *filter, int type, int /* format */, int dimensions, const int *sides) {
    return cudnnSetTensorNdDescriptor(filter, type, dimensions, sides);
}

int cudnnConvolutionForward(Handle *handle, Unread, Unread, Unread, Tensor *filter, Unread, Unread, int, Unread,
                            size_t, Unread, Tensor *output) {
    return convolve(handle, "fprop", filter, output);
}

int cudnnConvolutionBackwardData(Handle *handle, Unread, Tensor *filter, Unread, Tensor *output_gradient) {
    return convolve(handle, "dgrad", filter, output_gradient);
}

int cudnnConvolutionBackwardFilter(Handle *handle, Unread, Unread, Unread, Tensor *output_gradient, Unread, Unread,
                                   int, Unread, size_t, Unread, Tensor *filter_gradient) {
    return convolve(handle, "wgrad", filter_gradient, output_gradient);
}

int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(Unread, int, int, Unread, Unread, Unread, Unread, Unread,
                                                             size_t *bytes) {
    return needs_none(bytes);
}

int cudnnGetBatchNormalizationBackwardExWorkspaceSize(Unread, int, int, Unread, Unread, Unread, Unread, Unread, Unread,
                                                      Unread, size_t *bytes) {
    return needs_none(bytes);
}

int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(Unread, int, int, Unread, Unread, size_t *bytes) {
    return needs_none(bytes);
}

int cudnnBatchNormalizationForwardTrainingEx(Handle *handle, int, int, Unread, Unread, Tensor *input) {
    return normalise(handle, "_ZN5cudnn25bn_fw_tr_1C11_kernel_NCHWEv", input);
}

int cudnnBatchNormalizationForwardInference(Handle *handle, int, Unread, Unread, Tensor *input) {
    return normalise(handle, "_ZN5cudnn26bn_fw_inf_1C11_kernel_NCHWEv", input);
}

int cudnnBatchNormalizationBackwardEx(Handle *handle, int, int, Unread, Unread, Unread, Unread, Tensor *input) {
    return normalise(handle, "_ZN5cudnn21bn_bw_1C11_kernel_newEv", input);
}
}
