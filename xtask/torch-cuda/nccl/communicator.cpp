// Making communicators, for ranks on one machine. As in NCCL, these calls wait for every rank.
#include "communicator.h"

#include <cstring>
#include <random>

namespace {
ncclResult_t join(ncclComm_t *comm, uint64_t id, int size, int rank) {
    Channel *all = Channel::open(id, size, rank);
    if (!all) return ncclSystemError;
    all->exchange(0);
    *comm = new ncclComm{all};
    return ncclSuccess;
}
}  // namespace

ncclResult_t ncclGetVersion(int *version) {
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t) { return "an error in the stand-in NCCL"; }
const char *ncclGetLastError(ncclComm_t) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId *unique) {
    std::random_device random;
    uint64_t id = derived_id(random(), random(), random());
    *unique = {};
    memcpy(unique->internal, &id, sizeof id);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId unique, int rank) {
    uint64_t id;
    memcpy(&id, unique.internal, sizeof id);
    return join(comm, id, size, rank);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId unique, int rank, ncclConfig_t *) {
    return ncclCommInitRank(comm, size, unique, rank);
}

// Ranks of one colour form a communicator, in the order of their keys and then of their old ranks.
ncclResult_t ncclCommSplit(ncclComm_t parent, int colour, int key, ncclComm_t *comm, ncclConfig_t *) {
    Channel &all = *parent->all;
    std::vector<uint64_t> colours = all.exchange(colour), keys = all.exchange(key);
    uint64_t id = derived_id(all.id, ~parent->splits++, colour);
    *comm = nullptr;
    if (colour == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
    int size = 0, rank = 0;
    for (int other = 0; other < all.size; other++) {
        if (static_cast<int>(colours[other]) != colour) continue;
        size++;
        rank += std::pair(static_cast<int>(keys[other]), other) < std::pair(key, all.rank);
    }
    return join(comm, id, size, rank);
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int *size) {
    *size = comm->all->size;
    return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank) {
    *rank = comm->all->rank;
    return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t *error) { return *error = ncclSuccess; }
ncclResult_t ncclCommFinalize(ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclCommDestroy(ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclCommAbort(ncclComm_t) { return ncclSuccess; }
