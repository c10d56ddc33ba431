// An NVML that says what the file in SCRIPTED_NVML says, however absurd. Its lines:
//   gpu UUID PERCENT MODE      MODE: plain, lost, split (into the instances that follow),
//                              guarded (split, and its own memory is refused), instance (MIG-small has 10 GiB)
//   process PID BYTES PERCENT  has the last device open; a negative PERCENT is no sample
//   sample PID 0 PERCENT       only a sample names it
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, LOST = 15 };
typedef unsigned long long u64;
typedef struct { unsigned pid; u64 bytes; unsigned instances[2]; } Listed;
typedef struct { unsigned pid; u64 time; unsigned percent[4]; } Sample;
typedef struct {
    char uuid[96], mode[96];
    unsigned percent, listed, sampled;
    Listed list[64];
    Sample samples[64];
} Device;

static Device devices[16], *cards[16];
static unsigned device_count;

static int is(const Device *device, const char *mode) { return strcmp(device->mode, mode) == 0; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    FILE *script = fopen(getenv("SCRIPTED_NVML"), "r");
    char kind[96], a[96], b[96], c[96];
    *count = device_count = 0;
    while (script && fscanf(script, "%95s %95s %95s %95s", kind, a, b, c) == 4) {
        if (strcmp(kind, "gpu") == 0) devices[device_count++] = (Device){.percent = atoll(b)};
        Device *device = &devices[device_count - 1];
        if (strcmp(kind, "gpu") == 0) {
            strcpy(device->uuid, a);
            strcpy(device->mode, c);
            if (!is(device, "instance")) cards[(*count)++] = device;
            continue;
        }
        if (strcmp(kind, "process") == 0) device->list[device->listed++] = (Listed){atoi(a), atoll(b), {-1, -1}};
        if (atoll(c) >= 0) device->samples[device->sampled++] = (Sample){atoi(a), 1, {atoll(c)}};
    }
    if (script) fclose(script);
    return 0;
}

static int give(void *to, unsigned *count, const void *from, unsigned items, size_t size) {
    unsigned room = to ? *count : 0;
    *count = items;
    if (items > room) return INSUFFICIENT_SIZE;
    if (items) memcpy(to, from, items * size);
    return 0;
}

int nvmlInit_v2(void) { return 0; }
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **device) { return *device = cards[index], 0; }
int nvmlDeviceGetUUID(Device *device, char *text, unsigned room) { return strcpy(text, device->uuid), 0; }
int nvmlDeviceGetName(Device *device, char *text, unsigned room) {
    return strcpy(text, is(device, "instance") ? "NVIDIA H100 80GB HBM3 MIG 3g.40gb" : "NVIDIA H100 80GB HBM3"), 0;
}
int nvmlDeviceGetMemoryInfo_v2(Device *device, u64 *memory) {
    if (is(device, "guarded")) return NO_PERMISSION;
    if (strcmp(device->uuid, "MIG-small") == 0) return memory[1] = 10ull << 30, 0;
    return memory[1] = (is(device, "instance") ? 40ull : 80ull) << 30, 0;
}
int nvmlDeviceGetMigMode(Device *device, unsigned *current, unsigned *pending) {
    return *current = *pending = is(device, "split") || is(device, "guarded"), 0;
}
int nvmlDeviceGetMaxMigDeviceCount(Device *device, unsigned *count) { return *count = 7, 0; }
int nvmlDeviceGetMigDeviceHandleByIndex(Device *card, unsigned index, Device **instance) {
    for (*instance = card + 1; *instance < devices + device_count && is(*instance, "instance"); ++*instance)
        if (index-- == 0) return 0;
    return NOT_FOUND;
}
int nvmlDeviceGetUtilizationRates(Device *device, unsigned *percent) {
    *percent = device->percent;
    return is(device, "instance") ? NOT_SUPPORTED : 0;
}
int nvmlDeviceGetComputeRunningProcesses_v3(Device *device, unsigned *count, Listed *list) {
    return is(device, "lost") ? LOST : give(list, count, device->list, device->listed, sizeof *list);
}
int nvmlDeviceGetProcessUtilization(Device *device, Sample *list, unsigned *count, u64 since) {
    if (is(device, "instance")) return NOT_SUPPORTED;
    return device->sampled ? give(list, count, device->samples, device->sampled, sizeof *list) : NOT_FOUND;
}
