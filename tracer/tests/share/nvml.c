// An NVML that says what the file in SCRIPTED_NVML says, however absurd. Its lines:
//   gpu UUID PERCENT MODE      MODE: plain, lost, split (into the instances that follow),
//                              guarded (split, and its own memory is refused), instance (MIG-small has 10 GiB),
//                              metered (split, with counters that show each instance's PERCENT)
//   process PID BYTES PERCENT  has the last device open; a negative PERCENT is no sample
//   client PID BYTES PERCENT   the same, through MPS
//   minor NUMBER 0 0           the last card is /dev/nvidiaNUMBER
//   placed ID START 0          the last instance's id, and its first slice if that is not negative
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
    unsigned percent, listed, served, sampled, minor, id;
    int start;
    Listed list[64], clients[64];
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
        if (strcmp(kind, "gpu") == 0) devices[device_count++] = (Device){.percent = atoll(b), .minor = *count, .start = -1};
        Device *device = &devices[device_count - 1];
        if (strcmp(kind, "gpu") == 0) {
            strcpy(device->uuid, a);
            strcpy(device->mode, c);
            if (!is(device, "instance")) cards[(*count)++] = device;
            device->id = device - cards[*count - 1];
        }
        if (strcmp(kind, "minor") == 0) device->minor = atoi(a);
        if (strcmp(kind, "placed") == 0) device->id = atoi(a), device->start = atoi(b);
        if (!strstr("process client sample", kind)) continue;
        if (strcmp(kind, "client") == 0) device->clients[device->served++] = (Listed){atoi(a), atoll(b), {-1, -1}};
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
    return *current = *pending = is(device, "split") || is(device, "guarded") || is(device, "metered"), 0;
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
int nvmlDeviceGetComputeRunningProcesses_v2(Device *device, unsigned *count, Listed *list) {
    return is(device, "lost") ? LOST : give(list, count, device->list, device->listed, sizeof *list);
}
int nvmlDeviceGetMPSComputeRunningProcesses_v2(Device *device, unsigned *count, Listed *list) {
    return give(list, count, device->clients, device->served, sizeof *list);
}
// On drivers 535.43 to 535.86 these write past the end of the list.
int nvmlDeviceGetComputeRunningProcesses_v3(void) { abort(); }
int nvmlDeviceGetGraphicsRunningProcesses_v3(void) { abort(); }
int nvmlDeviceGetMPSComputeRunningProcesses_v3(void) { abort(); }
int nvmlDeviceGetGraphicsRunningProcesses_v2(Device *device, unsigned *count, Listed *list) { return *count = 0; }
int nvmlDeviceGetMinorNumber(Device *device, unsigned *minor) { return *minor = device->minor, 0; }
int nvmlDeviceGetGpuInstanceId(Device *device, unsigned *id) { return *id = device->id, 0; }

static Device *instance_of(Device *card, unsigned id) {
    while ((++card)->id != id) {}
    return card;
}
int nvmlDeviceGetGpuInstanceById(Device *card, unsigned id, Device **instance) {
    return (*instance = instance_of(card, id))->start < 0 ? NO_PERMISSION : 0;
}
int nvmlGpuInstanceGetInfo(Device *instance, unsigned *info) { return info[4] = instance->start, 0; }

typedef struct { unsigned version, count, *samples[2]; struct { unsigned id, code; double value; } first; } Metrics;
int nvmlGpmQueryDeviceSupport(Device *card, unsigned *support) { return support[1] = is(card, "metered"), 0; }
int nvmlGpmSampleAlloc(unsigned **sample) { return *sample = malloc(sizeof **sample), 0; }
int nvmlGpmSampleFree(unsigned *sample) { return free(sample), 0; }
int nvmlGpmMigSampleGet(Device *card, unsigned id, unsigned *sample) { return *sample = instance_of(card, id)->percent, 0; }
int nvmlGpmMetricsGet(Metrics *metrics) {
    enum { GRAPHICS_UTILISATION = 1 };
    metrics->first.code = metrics->first.id == GRAPHICS_UTILISATION ? 0 : NOT_SUPPORTED;
    return metrics->first.value = *metrics->samples[1], 0;
}

int nvmlDeviceGetProcessUtilization(Device *device, Sample *list, unsigned *count, u64 since) {
    if (is(device, "instance")) return NOT_SUPPORTED;
    return device->sampled ? give(list, count, device->samples, device->sampled, sizeof *list) : NOT_FOUND;
}
