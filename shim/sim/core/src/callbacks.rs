//! CUPTI's callback ids for the functions that the simulated driver has, and for those of the runtime that queue work.

macro_rules! callbacks {
    ($($id:literal $name:ident)*) => {
        /// Each id, with its function's name and a terminator.
        const CALLBACKS: &[(u32, &str)] = &[$(($id, concat!(stringify!($name), "\0"))),*];
    };
}

/// One more than the highest id of CUDA 13.2.
pub const COUNT: u32 = 846;

/// The id of the function `name`. It is meant for constants, where an unknown name stops the build.
pub const fn id(name: &str) -> u32 {
    let mut index = 0;
    loop {
        let (id, candidate) = CALLBACKS[index];
        if candidate.len() == name.len() + 1 && candidate.split_at(name.len()).0.eq_ignore_ascii_case(name) {
            return id;
        }
        index += 1;
    }
}

pub fn name(id: u32) -> Option<&'static std::ffi::CStr> {
    let (_, name) = CALLBACKS.iter().find(|callback| callback.0 == id)?;
    std::ffi::CStr::from_bytes_with_nul(name.as_bytes()).ok()
}

/// One more than the highest id of CUDA 13.2's runtime.
pub const RUNTIME_COUNT: u32 = 559;

pub fn runtime_name(id: u32) -> Option<&'static std::ffi::CStr> {
    Some(match id {
        31 => c"cudaMemcpy_v3020",
        41 => c"cudaMemcpyAsync_v3020",
        44 => c"cudaMemcpy2DAsync_v3020",
        49 => c"cudaMemset_v3020",
        51 => c"cudaMemsetAsync_v3020",
        161 => c"cudaMemcpyPeerAsync_v4000",
        211 => c"cudaLaunchKernel_v7000",
        269 => c"cudaLaunchCooperativeKernel_v9000",
        311 => c"cudaGraphLaunch_v10000",
        430 => c"cudaLaunchKernelExC_v11060",
        _ => return None,
    })
}

callbacks! {
    1 cuInit 2 cuDriverGetVersion 3 cuDeviceGet 4 cuDeviceGetCount 5 cuDeviceGetName
    6 cuDeviceComputeCapability 9 cuDeviceGetAttribute 11 cuCtxDestroy 16 cuCtxGetDevice 17 cuCtxSynchronize
    18 cuModuleLoad 19 cuModuleLoadData 20 cuModuleLoadDataEx 21 cuModuleLoadFatBinary 22 cuModuleUnload
    23 cuModuleGetFunction 38 cuMemFreeHost 39 cuMemHostAlloc 85 cuFuncGetAttribute 89 cuArrayDestroy
    115 cuLaunch 116 cuLaunchGrid 117 cuLaunchGridAsync 118 cuEventCreate 119 cuEventRecord 120 cuEventQuery
    121 cuEventSynchronize 123 cuEventElapsedTime 124 cuStreamCreate 125 cuStreamQuery
    126 cuStreamSynchronize 135 cuGetExportTable 216 cuMemsetD8Async 218 cuMemsetD16Async
    220 cuMemsetD32Async 222 cuMemsetD2D8Async 224 cuMemsetD2D16Async 226 cuMemsetD2D32Async
    235 cuCtxCreate_v2 242 cuMemGetInfo_v2 243 cuMemAlloc_v2 244 cuMemAllocPitch_v2 245 cuMemFree_v2
    246 cuMemGetAddressRange_v2 247 cuMemHostGetDevicePointer_v2 249 cuMemsetD8_v2 250 cuMemsetD16_v2
    251 cuMemsetD32_v2 252 cuMemsetD2D8_v2 253 cuMemsetD2D16_v2 254 cuMemsetD2D32_v2 259 cuDeviceTotalMem_v2
    272 cuArrayCreate_v2 274 cuArray3DCreate_v2 275 cuArray3DGetDescriptor_v2 276 cuMemcpyHtoD_v2
    277 cuMemcpyHtoDAsync_v2 278 cuMemcpyDtoH_v2 279 cuMemcpyDtoHAsync_v2 280 cuMemcpyDtoD_v2
    281 cuMemcpyDtoDAsync_v2 282 cuMemcpyAtoH_v2 283 cuMemcpyAtoHAsync_v2 284 cuMemcpyAtoD_v2
    285 cuMemcpyDtoA_v2 286 cuMemcpyAtoA_v2 287 cuMemcpy2D_v2 288 cuMemcpy2DUnaligned_v2
    289 cuMemcpy2DAsync_v2 290 cuMemcpy3D_v2 291 cuMemcpy3DAsync_v2 292 cuMemcpyHtoA_v2
    293 cuMemcpyHtoAAsync_v2 294 cuMemAllocHost_v2 295 cuStreamWaitEvent 296 cuCtxGetApiVersion
    302 cuMemHostUnregister 303 cuCtxSetCurrent 304 cuCtxGetCurrent 305 cuMemcpy 306 cuMemcpyAsync
    307 cuLaunchKernel 310 cuPointerGetAttribute 312 cuDeviceCanAccessPeer 313 cuCtxEnablePeerAccess
    318 cuMemcpyPeer 319 cuMemcpyPeerAsync 320 cuMemcpy3DPeer 321 cuMemcpy3DPeerAsync 322 cuCtxDestroy_v2
    323 cuCtxPushCurrent_v2 324 cuCtxPopCurrent_v2 325 cuEventDestroy_v2 326 cuStreamDestroy_v2
    332 cuDeviceGetPCIBusId 346 cuStreamAddCallback 367 cuStreamCreateWithPriority 368 cuStreamGetPriority
    369 cuStreamGetFlags 370 cuCtxGetStreamPriorityRange 371 cuMemAllocManaged 372 cuGetErrorString
    373 cuGetErrorName 379 cuMemHostRegister_v2 386 cuDevicePrimaryCtxRetain 387 cuDevicePrimaryCtxRelease
    389 cuDevicePrimaryCtxReset 392 cuDevicePrimaryCtxGetState 397 cuMemcpyHtoD_v2_ptds
    398 cuMemcpyDtoH_v2_ptds 399 cuMemcpyDtoD_v2_ptds 400 cuMemcpyDtoA_v2_ptds 401 cuMemcpyAtoD_v2_ptds
    402 cuMemcpyHtoA_v2_ptds 403 cuMemcpyAtoH_v2_ptds 404 cuMemcpyAtoA_v2_ptds 405 cuMemcpy2D_v2_ptds
    406 cuMemcpy2DUnaligned_v2_ptds 407 cuMemcpy3D_v2_ptds 408 cuMemcpy_ptds 409 cuMemcpyPeer_ptds
    410 cuMemcpy3DPeer_ptds 411 cuMemsetD8_v2_ptds 412 cuMemsetD16_v2_ptds 413 cuMemsetD32_v2_ptds
    414 cuMemsetD2D8_v2_ptds 415 cuMemsetD2D16_v2_ptds 416 cuMemsetD2D32_v2_ptds 418 cuMemcpyAsync_ptsz
    419 cuMemcpyHtoAAsync_v2_ptsz 420 cuMemcpyAtoHAsync_v2_ptsz 421 cuMemcpyHtoDAsync_v2_ptsz
    422 cuMemcpyDtoHAsync_v2_ptsz 423 cuMemcpyDtoDAsync_v2_ptsz 424 cuMemcpy2DAsync_v2_ptsz
    425 cuMemcpy3DAsync_v2_ptsz 426 cuMemcpyPeerAsync_ptsz 427 cuMemcpy3DPeerAsync_ptsz
    428 cuMemsetD8Async_ptsz 429 cuMemsetD16Async_ptsz 430 cuMemsetD32Async_ptsz 431 cuMemsetD2D8Async_ptsz
    432 cuMemsetD2D16Async_ptsz 433 cuMemsetD2D32Async_ptsz 434 cuStreamGetPriority_ptsz
    435 cuStreamGetFlags_ptsz 436 cuStreamWaitEvent_ptsz 437 cuStreamAddCallback_ptsz 439 cuStreamQuery_ptsz
    440 cuStreamSynchronize_ptsz 441 cuEventRecord_ptsz 442 cuLaunchKernel_ptsz 450 cuPointerGetAttributes
    477 cuLaunchCooperativeKernel 478 cuLaunchCooperativeKernel_ptsz
    480 cuLaunchCooperativeKernelMultiDevice 481 cuFuncSetAttribute 482 cuDeviceGetUuid 483 cuStreamGetCtx
    484 cuStreamGetCtx_ptsz 495 cuStreamBeginCapture 496 cuStreamBeginCapture_ptsz 497 cuStreamEndCapture
    498 cuStreamEndCapture_ptsz 499 cuStreamIsCapturing 500 cuStreamIsCapturing_ptsz 501 cuGraphCreate
    502 cuGraphAddKernelNode 503 cuGraphKernelNodeGetParams 505 cuGraphMemcpyNodeGetParams
    507 cuGraphMemsetNodeGetParams 509 cuGraphNodeGetType 513 cuGraphInstantiate 514 cuGraphLaunch
    515 cuGraphLaunch_ptsz 516 cuGraphExecDestroy 517 cuGraphDestroy 525 cuGraphAddChildGraphNode
    526 cuGraphAddEmptyNode 527 cuLaunchHostFunc 528 cuLaunchHostFunc_ptsz 529 cuGraphChildGraphNodeGetGraph
    534 cuGraphGetNodes 536 cuStreamGetCaptureInfo 537 cuStreamGetCaptureInfo_ptsz
    539 cuStreamBeginCapture_v2 540 cuStreamBeginCapture_v2_ptsz 541 cuThreadExchangeStreamCaptureMode
    544 cuDevicePrimaryCtxRelease_v2 545 cuDevicePrimaryCtxReset_v2 546 cuDevicePrimaryCtxSetFlags_v2
    578 cuGraphInstantiate_v2 580 cuGraphUpload 581 cuGraphUpload_ptsz 587 cuEventRecordWithFlags
    588 cuEventRecordWithFlags_ptsz 598 cuMemAllocAsync 599 cuMemAllocAsync_ptsz 600 cuMemFreeAsync
    601 cuMemFreeAsync_ptsz 606 cuDeviceGetDefaultMemPool 611 cuMemAllocFromPoolAsync
    612 cuMemAllocFromPoolAsync_ptsz 626 cuGetProcAddress 629 cuStreamGetCaptureInfo_v2
    630 cuStreamGetCaptureInfo_v2_ptsz 643 cuGraphInstantiateWithFlags 645 cuCtxCreate_v3
    647 cuDeviceGetUuid_v2 652 cuLaunchKernelEx 653 cuLaunchKernelEx_ptsz 656 cuGraphInstantiateWithParams
    657 cuGraphInstantiateWithParams_ptsz 677 cuGetProcAddress_v2 678 cuLibraryLoadData
    679 cuLibraryLoadFromFile 680 cuLibraryUnload 681 cuLibraryGetKernel 682 cuLibraryGetModule
    683 cuKernelGetFunction 689 cuGraphAddKernelNode_v2 690 cuGraphKernelNodeGetParams_v2 693 cuStreamGetId
    694 cuStreamGetId_ptsz 695 cuCtxGetId 718 cuFuncGetName 719 cuKernelGetName
    720 cuStreamBeginCaptureToGraph 721 cuStreamBeginCaptureToGraph_ptsz 729 cuStreamGetCaptureInfo_v3
    730 cuStreamGetCaptureInfo_v3_ptsz 757 cuCtxCreate_v4 759 cuStreamGetCtx_v2 760 cuStreamGetCtx_v2_ptsz
    774 cuStreamGetDevice 775 cuStreamGetDevice_ptsz 776 cuMemcpyBatchAsync 777 cuMemcpyBatchAsync_ptsz
    778 cuMemcpy3DBatchAsync 779 cuMemcpy3DBatchAsync_ptsz 780 cuEventElapsedTime_v2 795 cuCtxGetDevice_v2
    796 cuMemcpyBatchAsync_v2 797 cuMemcpyBatchAsync_v2_ptsz 798 cuMemcpy3DBatchAsync_v2
    799 cuMemcpy3DBatchAsync_v2_ptsz 800 cuCtxSynchronize_v2 831 cuLaunchHostFunc_v2
    832 cuLaunchHostFunc_v2_ptsz 837 cuMemcpyWithAttributesAsync 838 cuMemcpyWithAttributesAsync_ptsz
    839 cuMemcpy3DWithAttributesAsync 840 cuMemcpy3DWithAttributesAsync_ptsz
}
