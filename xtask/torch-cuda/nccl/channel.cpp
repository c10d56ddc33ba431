#include "channel.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <random>

uint64_t derived_id(uint64_t parent, uint64_t first, uint64_t second) {
    std::seed_seq seed{parent >> 32, parent, first, second};
    return std::mt19937_64(seed)();
}

Channel *Channel::open(uint64_t id, int size, int rank) {
    const char *folder = getenv("STEPSCOPE_SIM_DIR");
    if (!folder) return nullptr;
    std::string path = std::string(folder) + "/" + std::to_string(id) + ".nccl";
    int file = ::open(path.c_str(), O_CREAT | O_RDWR | O_CLOEXEC, 0600);
    if (file < 0) return nullptr;
    size_t bytes = size * sizeof(Mailbox);
    void *memory = ftruncate(file, bytes) ? MAP_FAILED : mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return memory == MAP_FAILED ? nullptr : new Channel(id, size, rank, static_cast<Mailbox *>(memory));
}

std::vector<uint64_t> Channel::exchange(uint64_t value) {
    uint64_t round = mailboxes[rank].exchanges + 1;
    mailboxes[rank].value[round % 2] = value;
    mailboxes[rank].exchanges = round;
    std::vector<uint64_t> values;
    for (int other = 0; other < size; other++) {
        while (mailboxes[other].exchanges < round) usleep(1000);
        values.push_back(mailboxes[other].value[round % 2]);
    }
    return values;
}

void Channel::send(const void *data, size_t bytes) {
    sends++;
    if (bytes) memcpy(mailboxes[rank].data[sends % 2], data, bytes);
}

const char *Channel::sent_by(int sender) const { return mailboxes[sender].data[sends % 2]; }
