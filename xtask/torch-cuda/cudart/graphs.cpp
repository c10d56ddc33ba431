// Stream capture and graphs. The runtime's enumerations have the driver's values.
#include "driver.h"

extern "C" {
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode) {
    return INITIALISED(cuThreadExchangeStreamCaptureMode, reinterpret_cast<CUstreamCaptureMode *>(mode));
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
    return IN_CONTEXT(cuStreamBeginCapture, stream, static_cast<CUstreamCaptureMode>(mode));
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    return IN_CONTEXT(cuStreamEndCapture, stream, graph);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status) {
    return IN_CONTEXT(cuStreamIsCapturing, stream, reinterpret_cast<CUstreamCaptureStatus *>(status));
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **tails,
                                     const cudaGraphEdgeData **edges, size_t *count) {
    return IN_CONTEXT(cuStreamGetCaptureInfo, stream, reinterpret_cast<CUstreamCaptureStatus *>(status),
                      reinterpret_cast<cuuint64_t *>(id), graph, tails,
                      reinterpret_cast<const CUgraphEdgeData **>(edges), count);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
    return IN_CONTEXT(cuGraphGetNodes, graph, nodes, count);
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags) {
    return IN_CONTEXT(cuGraphInstantiateWithFlags, executable, graph, flags);
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags) {
    return cudaGraphInstantiateWithFlags(executable, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    RUNTIME_CALL(cudaGraphLaunch_v10000);
    return IN_CONTEXT(cuGraphLaunch, executable, stream);
}

// What a graph owns is never destroyed, which only leaks it.
cudaError_t cudaUserObjectCreate(cudaUserObject_t *object, void *owned, cudaHostFn_t, unsigned, unsigned) {
    *object = static_cast<cudaUserObject_t>(owned);
    return cudaSuccess;
}
cudaError_t cudaGraphRetainUserObject(cudaGraph_t, cudaUserObject_t, unsigned, unsigned) { return cudaSuccess; }
cudaError_t cudaUserObjectRelease(cudaUserObject_t, unsigned) { return cudaSuccess; }

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return IN_CONTEXT(cuGraphDestroy, graph); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return IN_CONTEXT(cuGraphExecDestroy, executable); }
}
