// A stand-in for libcuda.so.1 and libnvidia-ml.so.1, for tests only. It checks the host code's calls and
// answers from a toy LRU cache. Its UUID marks every measurement as synthetic.
//
//   FAKE_CUDA_NAME, FAKE_CUDA_L2   the card (default: an L40S)
//   FAKE_CUDA_LOG                  a file that receives one line for each call
//   FAKE_CUDA_FAIL=call:n          the nth such call fails
//   FAKE_CUDA_QUIRK                no-device, old-driver, mig, mps, mps-silent, wrong-sum, no-wait, no-cache,
//                                  small-window, sigterm, sigkill-all, hang, other-sm
//   FAKE_CUDA_CACHE                answer from the set-associative cache of fake_cache.h instead
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef uint64_t u64;
enum { OK = 0, INVALID_VALUE = 1, NO_DEVICE = 100, INVALID_IMAGE = 200, INVALID_CONTEXT = 201,
       UNSUPPORTED_LIMIT = 215, NOT_FOUND = 500, NOT_READY = 600, ILLEGAL_ADDRESS = 700, LAUNCH_FAILED = 719 };
enum { MIB = 1 << 20, TOUCHES = 12 };

// The layouts of cuda.h.
typedef struct { u64 base, bytes; float hit_ratio; int hit_property, miss_property; } Window;
typedef struct { int id; char pad[4]; union { char pad[64]; Window window; } value; } Attribute;
typedef struct { unsigned grid[3], block[3], shared; void *stream; Attribute *attributes; unsigned count; } Config;

typedef struct { u64 start, bytes, clock; } Touch;
static Touch touches[TOUCHES];
static Window persisting;
static u64 arena, arena_bytes, traffic, limit = 18 * MIB, last_stamp, now_ns, event_ns[8], seed = 1;
static int current, contexts, busy, events, newest;
static const char *KERNELS[] = {"produce", "pollute", "consume", "sample", "spin",
                                "pollute_shared", "pollute_evict_first", "scatter", "conflict"};

static const char *setting(const char *name, const char *otherwise) { return getenv(name) ? getenv(name) : otherwise; }
static int quirk(const char *name) { return !strcmp(setting("FAKE_CUDA_QUIRK", ""), name); }
static u64 l2(void) { return strtoull(setting("FAKE_CUDA_L2", "100663296"), NULL, 10); }
static u64 max_set_aside(void) { return quirk("mig") ? 0 : l2() / 16 * 11; }
static u64 max_window(void) { return quirk("small-window") ? l2() / 4 : 134217728; }
static unsigned jitter(unsigned below) { seed = seed * 6364136223846793005u + 1; return (seed >> 33) % below; }
static int inside(u64 at, u64 bytes) { return at >= arena && at + bytes <= arena + arena_bytes; }

#include "fake_cache.h"

// Logs the call and says whether it is the one that must fail.
static int fails(const char *call, const char *format, ...) {
    static FILE *log;
    static int seen;
    if (!log && getenv("FAKE_CUDA_LOG")) log = fopen(getenv("FAKE_CUDA_LOG"), "a");
    if (log) {
        va_list arguments;
        va_start(arguments, format);
        fprintf(log, "%s ", call), vfprintf(log, format, arguments), fputc('\n', log), fflush(log);
        va_end(arguments);
    }
    const char *plan = setting("FAKE_CUDA_FAIL", "");
    size_t length = strlen(call);
    return !strncmp(plan, call, length) && plan[length] == ':' && ++seen == atoi(plan + length + 1);
}
#define CALL(...) if (fails(__func__, __VA_ARGS__)) return LAUNCH_FAILED
#define IN_CONTEXT(...) CALL(__VA_ARGS__); if (!current) return INVALID_CONTEXT

static void touch(u64 start, u64 bytes) {
    touches[newest = (newest + 1) % TOUCHES] = (Touch){start, bytes, traffic};
    traffic += bytes;
}

static int resident(u64 address, u64 capacity) {
    u64 offset = address - persisting.base;
    if (offset < persisting.bytes && (offset / 128 * 40503 % 1000) < 1000 * persisting.hit_ratio) return 1;
    for (int age = 0; age < TOUCHES; age++) {
        Touch *one = &touches[(newest + TOUCHES - age) % TOUCHES];
        if (address - one->start < one->bytes) return traffic - one->clock - (address - one->start) < capacity;
    }
    return 0;
}

static int cuInit(unsigned flags) { CALL(" "); return quirk("no-device") ? NO_DEVICE : flags ? INVALID_VALUE : OK; }
static int cuDriverGetVersion(int *version) { *version = quirk("old-driver") ? 12060 : 13000; return OK; }
static int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return OK; }
static int cuDeviceGetUuid(char *uuid, int device) { memcpy(uuid, "cachecliff-test!", 16); return OK; }
static int cuDeviceGetName(char *name, int length, int device) {
    snprintf(name, length, "%s", setting("FAKE_CUDA_NAME", "NVIDIA L40S"));
    return OK;
}
static int cuDeviceGetAttribute(int *value, int attribute, int device) {
    switch (attribute) {
    case 16: *value = 142; return OK;
    case 38: *value = l2(); return OK;
    case 75: *value = 8; return OK;
    case 76: *value = 9; return OK;
    case 108: *value = max_set_aside(); return OK;
    case 109: *value = max_window(); return OK;
    }
    return INVALID_VALUE;
}
static int cuDevicePrimaryCtxRetain(void **context, int device) {
    CALL(" ");
    *context = &contexts, contexts++;
    build_cache();
    return OK;
}
static int cuDevicePrimaryCtxRelease(int device) { CALL(" "); contexts--; return OK; }
static int cuCtxPushCurrent(void *context) { CALL(" "); return (current = context == &contexts) ? OK : INVALID_CONTEXT; }
static int cuCtxPopCurrent(void **context) { IN_CONTEXT(" "); current = 0; return OK; }
static int cuModuleLoadData(void **module, const char *image) {
    IN_CONTEXT(" ");
    *module = KERNELS;
    return memcmp(image, "\177ELF", 4) ? INVALID_IMAGE : OK;
}
static int cuModuleUnload(void *module) { IN_CONTEXT(" "); return OK; }
static int cuModuleGetFunction(const char ***function, void *module, const char *name) {
    for (int i = 0; i < 9; i++) if (!strcmp(name, KERNELS[i])) return *function = &KERNELS[i], OK;
    return NOT_FOUND;
}
static int cuStreamCreate(void **stream, unsigned flags) { IN_CONTEXT(" "); *stream = &busy; return OK; }
static int cuStreamDestroy(void *stream) { IN_CONTEXT(" "); return OK; }
static int cuStreamSynchronize(void *stream) { IN_CONTEXT(" "); busy = 0; return OK; }
static int cuEventCreate(u64 **event, unsigned flags) { IN_CONTEXT(" "); *event = &event_ns[events++ % 8]; return OK; }
static int cuEventDestroy(u64 *event) { IN_CONTEXT(" "); return OK; }
static int cuEventRecord(u64 *event, void *stream) { IN_CONTEXT(" "); *event = now_ns; return stream == &busy ? OK : INVALID_VALUE; }
static int cuEventQuery(u64 *event) { return busy ? NOT_READY : OK; }
static int cuEventElapsedTime(float *ms, u64 *start, u64 *stop) { *ms = (*stop - *start) / 1e6; return busy ? NOT_READY : OK; }

static int cuMemAlloc(u64 *address, size_t bytes) {
    IN_CONTEXT("%zu", bytes);
    // The real driver promises only 256-byte alignment. Pages that nothing copies to are never touched.
    *address = arena = ((u64)malloc(bytes + 1024) | 511) + 257;
    arena_bytes = bytes;
    return OK;
}
static int cuMemFree(u64 address) { IN_CONTEXT(" "); return address == arena ? OK : INVALID_VALUE; }
static int cuMemcpyHtoDAsync(u64 to, void *from, size_t bytes, void *stream) {
    IN_CONTEXT(" ");
    return inside(to, bytes) ? memcpy((void *)to, from, bytes), OK : INVALID_VALUE;
}
static int cuMemcpyDtoHAsync(void *to, u64 from, size_t bytes, void *stream) {
    IN_CONTEXT(" ");
    return inside(from, bytes) ? memcpy(to, (void *)from, bytes), OK : INVALID_VALUE;
}

static int cuCtxGetLimit(size_t *value, int which) { *value = limit; return which == 6 ? OK : UNSUPPORTED_LIMIT; }
static int cuCtxSetLimit(int which, size_t value) {
    IN_CONTEXT("%zu busy=%d", value, busy);
    if (which != 6 || quirk("mig") || quirk("mps")) return UNSUPPORTED_LIMIT;
    // Granted in coarse steps, so that only reading it back gives the right hit ratio.
    u64 step = !cache ? l2() / 8 : has_quota ? 128 : l2() / ways;
    if (!quirk("mps-silent")) limit = value == 18 * MIB ? value : value / step * step;
    return OK;
}
static int cuCtxResetPersistingL2Cache(void) {
    IN_CONTEXT("busy=%d", busy);
    persisting.bytes = 0;
    if (cache) demote_all();
    return OK;
}

static int can_be_timed(u64 address) {
    u64 page = address & ~(u64)(2 * MIB - 1);
    return inside(page, 4) && inside(address, 4) && address % 128 == 0 && address != page;
}

static int sample(u64 *addresses, u64 count, unsigned *cycles) {
    if (!inside((u64)addresses, 8 * count) || !inside((u64)cycles, 4 * count + 4)) return ILLEGAL_ADDRESS;
    u64 capacity = quirk("no-cache") ? 0 : l2();
    int waits = !quirk("no-wait");
    for (u64 i = 0; i < count; i++) {
        if (!can_be_timed(addresses[i])) return ILLEGAL_ADDRESS;
        // Near and far partitions, as published for Hopper.
        if (cache) cycles[i] = timed_read(addresses[i]);
        else cycles[i] = waits ? (resident(addresses[i], capacity) ? 240 + 156 * jitter(2) : 535 + 189 * jitter(2)) + jitter(40) : 8;
    }
    cycles[count] = 7;
    return OK;
}

static int conflict(u64 **p, Window window) {
    unsigned *out = (unsigned *)*p[0];
    u64 rounds = *p[3], *list = (u64 *)*p[4], listed = *p[5], span = *p[6], *timed_list = (u64 *)*p[8], timed = *p[9];
    if (!cache || !inside((u64)out, 8 + 4 * rounds * timed) || !inside(span, 128 * *p[7])) return ILLEGAL_ADDRESS;
    if (*p[2] != 7 || out[0] == *p[1] || quirk("other-sm")) return OK;
    // Sets are independent, so only the part of a span that shares the timed line's set can matter.
    u64 rivals[4096], count = 0;
    for (u64 i = 0; i < listed; i++) if (!inside(rivals[count++] = list[i], 4)) return ILLEGAL_ADDRESS;
    for (u64 i = 0; i < *p[7]; i++) {
        if (slot_of(span + 128 * i) / partitions == slot_of(timed_list[0]) / partitions) rivals[count++] = span + 128 * i;
    }
    for (u64 round = 0; round < rounds; round++) {
        for (u64 i = 0; i < count; i++) read_line(rivals[i], 0, class_in(window, rivals[i]));
        for (u64 k = 0; k < timed; k++) {
            if (!can_be_timed(timed_list[k])) return ILLEGAL_ADDRESS;
            out[2 + round * timed + k] = timed_read(timed_list[k]);
        }
    }
    out[0] = *p[1], out[1]++;
    return OK;
}

static int cuLaunchKernelEx(Config *config, const char **function, u64 **parameters, void **extra) {
    const char *kernel = *function;
    int spin = !strcmp(kernel, "spin"), consumes = !strcmp(kernel, "consume"), reads = consumes || !strncmp(kernel, "pollute", 7);
    u64 at = *parameters[0], bytes = spin ? 0 : *parameters[1], missed = 0;
    Window window = config->count ? config->attributes->value.window : (Window){0};
    int streams = reads || !strcmp(kernel, "produce") || !strcmp(kernel, "scatter");
    if (cache && streams) missed = stream_through(kernel, reads, parameters, window);
    for (int i = 0; consumes && !cache && i < 256; i++) missed += resident(at + bytes / 256 * i, l2()) ? 0 : bytes / 256;
    IN_CONTEXT("%s at=%lu bytes=%lu threads=%u limit=%lu missed=%lu window=%lu window_bytes=%lu ratio=%f hit=%d miss=%d",
               kernel, at, bytes, config->grid[0] * config->block[0], limit, missed, window.base, window.bytes,
               window.hit_ratio, window.hit_property, window.miss_property);
    if (config->stream != &busy || extra || config->block[0] > 1024 || window.bytes > max_window()) return INVALID_VALUE;
    if (config->grid[1] * config->grid[2] * config->block[1] * config->block[2] != 1) return INVALID_VALUE;
    if (config->count && (config->attributes->id != 1 || window.hit_ratio > 1)) return INVALID_VALUE;
    busy = 1;
    if (window.bytes && quirk("sigterm")) raise(SIGTERM);
    if (spin) return OK;
    if (!strcmp(kernel, "scatter") && quirk("sigkill-all")) kill(getppid(), SIGKILL), raise(SIGKILL);
    if (!strcmp(kernel, "sample")) return sample((u64 *)at, bytes, (unsigned *)*parameters[2]);
    if (!strcmp(kernel, "conflict")) return conflict(parameters, window);
    if (!inside(at, bytes) || at % 16 || bytes % 32) return ILLEGAL_ADDRESS;
    if (quirk("hang")) pause();
    if (!reads) last_stamp = *parameters[2];
    if (!reads && window.hit_property == 2 && limit) persisting = window;
    if (reads && *parameters[4]) {
        unsigned *sum = (unsigned *)*parameters[3];
        for (unsigned i = quirk("wrong-sum"); i < bytes / 4; i++) *sum += i * 2654435761u + last_stamp;
    }
    now_ns += 3000 + jitter(200) + bytes * (reads ? *parameters[2] : 1) / 4000 + missed / 1000;
    touch(at, bytes);
    return OK;
}

#define ENTRY(name) if (!strcmp(symbol, #name)) *function = name;
int cuGetProcAddress_v2(const char *symbol, void **function, int version, u64 flags, void *status) {
    *function = NULL;
    ENTRY(cuInit) ENTRY(cuDriverGetVersion) ENTRY(cuDeviceGet) ENTRY(cuDeviceGetUuid) ENTRY(cuDeviceGetName)
    ENTRY(cuDeviceGetAttribute) ENTRY(cuDevicePrimaryCtxRetain) ENTRY(cuDevicePrimaryCtxRelease)
    ENTRY(cuCtxPushCurrent) ENTRY(cuCtxPopCurrent) ENTRY(cuModuleLoadData) ENTRY(cuModuleUnload)
    ENTRY(cuModuleGetFunction) ENTRY(cuStreamCreate) ENTRY(cuStreamDestroy) ENTRY(cuStreamSynchronize)
    ENTRY(cuEventCreate) ENTRY(cuEventDestroy) ENTRY(cuEventRecord) ENTRY(cuEventQuery) ENTRY(cuEventElapsedTime)
    ENTRY(cuMemAlloc) ENTRY(cuMemFree) ENTRY(cuMemcpyHtoDAsync) ENTRY(cuMemcpyDtoHAsync) ENTRY(cuCtxGetLimit)
    ENTRY(cuCtxSetLimit) ENTRY(cuCtxResetPersistingL2Cache) ENTRY(cuLaunchKernelEx)
    return OK;
}

// NVML: one other process is on the card, and the MIG query is unsupported, as on an L40S.
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *version, unsigned length) { snprintf(version, length, "0.test"); return 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, void **device) {
    *device = &contexts;
    const char *expected = quirk("mig") ? "MIG-" : "GPU-";
    return strncmp(uuid, expected, 4) || strcmp(uuid + 4, "63616368-6563-6c69-6666-2d7465737421") ? 6 : 0;
}
int nvmlDeviceGetClockInfo(void *device, int clock, unsigned *mhz) { *mhz = 1000 * clock; return 0; }
int nvmlDeviceGetMigMode(void *device, unsigned *now, unsigned *pending) { return 3; }
int nvmlDeviceGetComputeRunningProcesses_v3(void *device, unsigned *count, void *processes) {
    *count = 1 + contexts;
    return processes ? 0 : 7;
}
