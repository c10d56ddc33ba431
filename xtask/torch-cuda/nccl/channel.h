// Memory that some ranks share, in a file in the simulator's folder.
#pragma once
#include <atomic>
#include <memory>
#include <vector>

#include "../stand_in.h"

// A number for something within `parent`, on which all ranks agree.
uint64_t derived_id(uint64_t parent, uint64_t first, uint64_t second);

class Channel {
  public:
    // Null if the file cannot be mapped. A channel lasts as long as the process, as queued kernels refer to it.
    static Channel *open(uint64_t id, int size, int rank);

    // Between hosts: waits until every rank has called it, and gives each one's `value`.
    std::vector<uint64_t> exchange(uint64_t value);

    // Between kernels: each rank's calls `send` as it starts, and reads what was sent once all have started.
    void send(const void *data, size_t bytes);
    const char *sent_by(int sender) const;

    const uint64_t id;
    const int size, rank;

  private:
    // Rounds use the two halves in turn, since no rank gets further than one round ahead of another.
    struct Mailbox {
        std::atomic<uint64_t> exchanges;
        uint64_t value[2];
        char data[2][SMALL_BYTES];
    };

    Channel(uint64_t id, int size, int rank, Mailbox *mailboxes) : id(id), size(size), rank(rank), mailboxes(mailboxes) {}

    Mailbox *const mailboxes;
    uint64_t sends = 0;
};
