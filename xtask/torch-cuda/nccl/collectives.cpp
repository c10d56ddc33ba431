// Collectives. A call launches a kernel and returns. The simulator keeps that kernel running until every rank's
// has started, and then for the time that its bytes take on a link.
#include <algorithm>
#include <cstring>

#include "transfer.h"

namespace {
// The calls that share a kernel. Small ones also get their values, and then lie one after another in the channel.
struct Batch {
    static constexpr size_t MOST_WITH_VALUES = 8;
    size_t count = 0;
    Transfer transfers[MOST_WITH_VALUES];
};

void send_batch(const void *data) {
    auto &batch = *static_cast<const Batch *>(data);
    std::vector<char> inputs;
    for (size_t index = 0; index < batch.count; index++) {
        const Transfer &transfer = batch.transfers[index];
        size_t offset = inputs.size();
        inputs.resize(offset + transfer.input_bytes());
        if (transfer.from) memcpy(inputs.data() + offset, transfer.from, transfer.input_bytes());
    }
    batch.transfers[0].channel->send(inputs.data(), inputs.size());
}

void receive_batch(const void *data) {
    auto &batch = *static_cast<const Batch *>(data);
    for (size_t index = 0, offset = 0; index < batch.count; offset += batch.transfers[index++].input_bytes())
        batch.transfers[index].receive(offset);
}

// Mangled, as NCCL 2.2x names them.
std::string kernel_name(const Transfer &transfer) {
    const char *TYPES[] = {"i8", "u8", "i32", "u32", "i64", "u64", "f16", "f32", "f64", "bf16", "f8e4m3", "f8e5m2"};
    std::string sum = std::string("_Sum_") + TYPES[transfer.type] + "_RING_LL";
    const std::string KINDS[] = {"AllReduce" + sum,   "Reduce" + sum, "ReduceScatter" + sum, "AllGather_RING_LL",
                                 "Broadcast_RING_LL", "SendRecv",     "SendRecv"};
    std::string function = "ncclDevKernel_" + KINDS[transfer.kind];
    return "_Z" + std::to_string(function.size()) + function + "24ncclDevKernelArgsStorageILm4096EE";
}

// One kernel for `transfers`, which share a channel.
ncclResult_t launch(const std::vector<Transfer> &transfers, cudaStream_t stream) {
    constexpr double LATENCY_NS = 10'000, BLOCKS = 16;
    static double bytes_per_ns = setting("STAND_IN_BUS_GBPS", 100);
    Batch batch;
    double bus_bytes = 0;
    size_t room = SMALL_BYTES;
    for (const Transfer &transfer : transfers) {
        bus_bytes += transfer.bus_bytes();
        if (transfer.input_bytes() > room || batch.count == Batch::MOST_WITH_VALUES) continue;
        room -= transfer.input_bytes();
        batch.transfers[batch.count++] = transfer;
    }
    const Channel &channel = *transfers[0].channel;
    Behaviour behaviour{.group = channel.id, .ranks = static_cast<uint64_t>(channel.size)};
    if (batch.count > 0) behaviour = {behaviour.group, behaviour.ranks, send_batch, receive_batch, &batch, sizeof batch};
    double ns = LATENCY_NS + bus_bytes / bytes_per_ns;
    return standInLaunch(kernel_name(transfers[0]), BLOCKS, ns, stream, &behaviour) ? ncclUnhandledCudaError : ncclSuccess;
}

struct Pending {
    cudaStream_t stream;
    std::vector<Transfer> transfers;
};

thread_local int group_depth;
// By channel. Every rank launches in this order, so that none waits for another that waits for it.
thread_local std::map<uint64_t, Pending> grouped;

ncclResult_t submit(const Transfer &transfer, cudaStream_t stream) {
    if (!transfer.channel) return ncclSystemError;
    if (group_depth == 0) return launch({transfer}, stream);
    grouped.try_emplace(transfer.channel->id, Pending{stream, {}}).first->second.transfers.push_back(transfer);
    return ncclSuccess;
}

// The sender is the channel's rank 0. What a rank sends to itself takes its time but moves nothing.
Channel *pair_channel(ncclComm_t comm, int sender, int receiver) {
    Channel *&channel = comm->pairs[{sender, receiver}];
    uint64_t id = derived_id(comm->all->id, sender, receiver);
    if (!channel) channel = Channel::open(id, sender == receiver ? 1 : 2, comm->all->rank == sender ? 0 : 1);
    return channel;
}
}  // namespace

ncclResult_t ncclGroupStart() {
    group_depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
    if (--group_depth > 0) return ncclSuccess;
    ncclResult_t result = ncclSuccess;
    for (auto &[id, pending] : grouped) result = result ?: launch(pending.transfers, pending.stream);
    grouped.clear();
    return result;
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
    return submit({Transfer::ALL_REDUCE, comm->all, from, to, count, type, op}, stream);
}

ncclResult_t ncclReduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t stream) {
    return submit({Transfer::REDUCE, comm->all, from, comm->all->rank == root ? to : nullptr, count, type, op}, stream);
}

ncclResult_t ncclReduceScatter(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
    return submit({Transfer::REDUCE_SCATTER, comm->all, from, to, count, type, op}, stream);
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
    return submit({Transfer::ALL_GATHER, comm->all, from, to, count, type}, stream);
}

ncclResult_t ncclAlltoAll(const void *from, void *to, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
    return submit({Transfer::ALL_TO_ALL, comm->all, from, to, count, type}, stream);
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
    const void *input = comm->all->rank == root ? from : nullptr;
    return submit({Transfer::BROADCAST, comm->all, input, to, count, type, ncclSum, root}, stream);
}

ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
    return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclSend(const void *from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
    return submit({Transfer::SEND_RECEIVE, pair_channel(comm, comm->all->rank, peer), from, nullptr, count, type}, stream);
}

ncclResult_t ncclRecv(void *to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
    void *output = peer == comm->all->rank ? nullptr : to;
    return submit({Transfer::SEND_RECEIVE, pair_channel(comm, peer, comm->all->rank), nullptr, output, count, type}, stream);
}

// The forms that take a configuration as well, which changes nothing here.
#define CONFIGURED(name) extern "C" decltype(name) name##Configured __asm__(#name "Config") __attribute__((alias(#name)));
CONFIGURED(ncclAllReduce)
CONFIGURED(ncclReduce)
CONFIGURED(ncclReduceScatter)
CONFIGURED(ncclAllGather)
CONFIGURED(ncclAlltoAll)
CONFIGURED(ncclBroadcast)
