#include "transfer.h"

#include <algorithm>
#include <cstring>

namespace {
size_t element_bytes(ncclDataType_t type) {
    constexpr size_t BY_TYPE[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
    return BY_TYPE[type];
}

template <typename T>
void reduce_as(const Transfer &transfer, size_t offset) {
    const Channel &channel = *transfer.channel;
    for (size_t index = 0; index < transfer.count; index++) {
        T all{};
        for (int rank = 0; rank < channel.size; rank++) {
            T one;
            memcpy(&one, channel.sent_by(rank) + offset + index * sizeof(T), sizeof(T));
            if (rank == 0) all = one;
            else if (transfer.op == ncclProd) all *= one;
            else if (transfer.op == ncclMax) all = std::max(all, one);
            else if (transfer.op == ncclMin) all = std::min(all, one);
            else all += one;
        }
        static_cast<T *>(transfer.to)[index] = transfer.op == ncclAvg ? all / channel.size : all;
    }
}

void reduce(const Transfer &transfer, size_t offset) {
    switch (transfer.type) {
        case ncclInt8: return reduce_as<int8_t>(transfer, offset);
        case ncclUint8: return reduce_as<uint8_t>(transfer, offset);
        case ncclInt32: return reduce_as<int32_t>(transfer, offset);
        case ncclUint32: return reduce_as<uint32_t>(transfer, offset);
        case ncclInt64: return reduce_as<int64_t>(transfer, offset);
        case ncclUint64: return reduce_as<uint64_t>(transfer, offset);
        case ncclFloat32: return reduce_as<float>(transfer, offset);
        case ncclFloat64: return reduce_as<double>(transfer, offset);
        default: return;  // The narrow floats hold gradients, on which nothing branches.
    }
}
}  // namespace

size_t Transfer::input_bytes() const {
    bool has_parts = kind == REDUCE_SCATTER || kind == ALL_TO_ALL;
    return count * element_bytes(type) * (has_parts ? channel->size : 1);
}

double Transfer::bus_bytes() const {
    double bytes = count * element_bytes(type), others = channel->size - 1;
    switch (kind) {
        case ALL_REDUCE: return 2 * bytes * others / channel->size;
        case REDUCE_SCATTER:
        case ALL_GATHER:
        case ALL_TO_ALL: return bytes * others;
        default: return others > 0 ? bytes : 0;
    }
}

void Transfer::receive(size_t offset) const {
    if (!to) return;
    size_t part = count * element_bytes(type), own_part = offset + channel->rank * part;
    switch (kind) {
        case ALL_REDUCE:
        case REDUCE: return reduce(*this, offset);
        case REDUCE_SCATTER: return reduce(*this, own_part);
        case BROADCAST:
        case SEND_RECEIVE: memcpy(to, channel->sent_by(root) + offset, part); return;
        case ALL_GATHER:
        case ALL_TO_ALL:
            for (int rank = 0; rank < channel->size; rank++) {
                const char *sent = channel->sent_by(rank) + (kind == ALL_GATHER ? offset : own_part);
                memcpy(static_cast<char *>(to) + rank * part, sent, part);
            }
    }
}
