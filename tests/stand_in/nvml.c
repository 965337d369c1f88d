/* A fake libnvidia-ml.so.1, so that the real pynvml can be tested without a GPU.
 *
 * Each value is a number in a file of the directory that STAND_IN_GPUS names, such as "0.celsius" for
 * the first GPU. "0.error" makes all of that GPU's calls fail, "block" makes every call wait, and
 * "xids" has a line "GPU XID" for each event. With -DOLD_DRIVER it can only list the GPUs.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { NOT_SUPPORTED = 3, TIMEOUT = 10, UNSIGNED_LONG_LONG = 3, XID_EVENT = 8 };
typedef intptr_t Gpu; /* its index plus 1 */
typedef struct { uint32_t id, scope; int64_t at, latency; uint32_t type, error; uint64_t value; } Field;
typedef struct { Gpu gpu; uint64_t type, data; uint32_t instances[2]; } Event;
typedef struct { char legacy[16]; uint32_t domain, bus, device, ids[2]; char text[32]; } Pci;

static FILE *open_value(Gpu gpu, const char *name) {
    char path[4096];
    const char *directory = getenv("STAND_IN_GPUS");
    if (gpu) snprintf(path, sizeof path, "%s/%ld.%s", directory, (long)gpu - 1, name);
    else snprintf(path, sizeof path, "%s/%s", directory, name);
    return fopen(path, "r");
}

static long long value(Gpu gpu, const char *name, long long usual) {
    FILE *file = open_value(gpu, name);
    if (file) {
        if (fscanf(file, "%lld", &usual) != 1) abort();
        fclose(file);
    }
    return usual;
}

static int outcome(Gpu gpu) {
    while (value(0, "block", 0)) usleep(20000);
    return value(gpu, "error", 0);
}

int nvmlInitWithFlags(unsigned flags) { return outcome(0); }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = value(0, "count", 1); return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu *gpu) { *gpu = index + 1; return 0; }

int nvmlDeviceGetUUID(Gpu gpu, char *text, unsigned size) {
    snprintf(text, size, "GPU-%s%ld", strrchr(getenv("STAND_IN_GPUS"), '.') + 1, (long)gpu - 1);
    return 0;
}

#ifndef OLD_DRIVER
#define PLAIN(call, type, name, usual) \
    int nvmlDeviceGet##call(Gpu gpu, type *out) { *out = value(gpu, name, usual); return outcome(gpu); }
#define BY_KIND(call, name, usual) \
    int nvmlDeviceGet##call(Gpu gpu, int kind, unsigned *out) { \
        *out = value(gpu, name, usual); return outcome(gpu); }

PLAIN(PowerUsage, unsigned, "milliwatts", 600000)
PLAIN(EnforcedPowerLimit, unsigned, "limit_milliwatts", 700000)
PLAIN(PcieReplayCounter, unsigned, "pcie_replays", 0)
PLAIN(CurrPcieLinkWidth, unsigned, "pcie_width", 16)
PLAIN(CurrentClocksEventReasons, uint64_t, "clock_reasons", 4)
PLAIN(SupportedEventTypes, uint64_t, "event_types", XID_EVENT)
PLAIN(UtilizationRates, unsigned, "utilization", 0)
BY_KIND(ClockInfo, "mhz", 1980)
BY_KIND(Temperature, "celsius", 60)
BY_KIND(TemperatureThreshold, "slowdown_celsius", 90)

int nvmlDeviceGetPciInfo_v3(Gpu gpu, Pci *pci) { pci->bus = 0x3a + gpu; return 0; }

int nvmlDeviceGetMemoryInfo(Gpu gpu, uint64_t memory[3]) {
    memory[0] = 80LL << 30;
    memory[2] = value(gpu, "used_gib", 40) << 30;
    return outcome(gpu);
}

int nvmlDeviceGetTotalEccErrors(Gpu gpu, int uncorrected, int counter, uint64_t *count) {
    *count = value(gpu, uncorrected ? "ecc_uncorrected" : "ecc_corrected", 0);
    return outcome(gpu);
}

int nvmlDeviceGetRemappedRows(Gpu gpu, unsigned *a, unsigned *b, unsigned *pending, unsigned *failed) {
    *pending = value(gpu, "remap_pending", 0);
    *failed = value(gpu, "remap_failed", 0);
    return outcome(gpu);
}

int nvmlDeviceGetNvLinkState(Gpu gpu, unsigned link, unsigned *active) {
    *active = link < value(gpu, "nvlinks_up", 4);
    return outcome(gpu);
}

int nvmlDeviceGetFieldValues(Gpu gpu, int count, Field *fields) {
    for (Field *field = fields; field < fields + count; field++) {
        long long found = field->id == 230 ? value(gpu, "recovery_action", 0)
                        : field->id == 38  ? value(gpu, "nvlink_errors", 0)
                        : field->id == 91  ? 4 : -1;
        field->type = UNSIGNED_LONG_LONG;
        field->error = found < 0 ? NOT_SUPPORTED : 0;
        field->value = found < 0 ? 0 : found;
    }
    return outcome(gpu);
}

static FILE *xids;
static uint64_t registered;

int nvmlEventSetCreate(void **set) { *set = xids = open_value(0, "xids"); return fseek(xids, 0, SEEK_END); }

int nvmlDeviceRegisterEvents(Gpu gpu, uint64_t types, void *set) {
    if (types & ~(uint64_t)XID_EVENT) return NOT_SUPPORTED;
    registered |= 1ULL << gpu;
    return 0;
}

int nvmlEventSetWait_v2(void *set, Event *event, unsigned wait_ms) {
    for (unsigned waited_ms = 0;; waited_ms += 50) {
        long index, xid;
        clearerr(xids);
        while (fscanf(xids, "%ld %ld", &index, &xid) == 2) {
            *event = (Event){index + 1, XID_EVENT, xid};
            if (registered >> event->gpu & 1) return 0;
        }
        if (waited_ms >= wait_ms) return TIMEOUT;
        usleep(50000);
    }
}
#endif
