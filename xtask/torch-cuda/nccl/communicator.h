// NCCL's declarations, and what its handle for a communicator points to.
#pragma once
// nccl.h includes these without using them, and they need headers that no wheel has.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <nccl.h>

#include <map>

#include "channel.h"

struct ncclComm {
    Channel *all;
    // For point-to-point calls, by sender and receiver.
    std::map<std::pair<int, int>, Channel *> pairs = {};
    uint64_t splits = 0;
};
