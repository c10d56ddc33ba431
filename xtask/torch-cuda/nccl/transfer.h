// What one call of NCCL does to its buffers.
#pragma once
#include "communicator.h"

struct Transfer {
    enum Kind { ALL_REDUCE, REDUCE, REDUCE_SCATTER, ALL_GATHER, BROADCAST, ALL_TO_ALL, SEND_RECEIVE };

    Kind kind;
    Channel *channel;
    const void *from;
    // Null on a rank that receives nothing.
    void *to;
    // As the call gives it: for each rank, where the buffers have a part for each.
    size_t count;
    ncclDataType_t type;
    ncclRedOp_t op = ncclSum;
    int root = 0;

    // What this rank sends.
    size_t input_bytes() const;
    // What crosses each link, as nccl-tests counts it for the bus bandwidth.
    double bus_bytes() const;
    // Fills `to`, given where each rank's input starts in what it has sent on the channel.
    void receive(size_t offset) const;
};
