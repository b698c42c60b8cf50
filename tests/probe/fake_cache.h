// A set-associative L2 with hashed sets, for the test driver. Its answers are known, and synthetic.
//
// FAKE_CUDA_CACHE holds any of these words:
//   ways=N           8 unless given
//   two-partitions   a read from the other partition leaves a copy in the reader's own
//   random           victims are picked at random, not by LRU
//   quota            the set-aside is one count of lines, not a number of ways in each set
//   unprotecting     a window does nothing
//   deaf             the evict-first hint does nothing
//   noise=N          N in 1,000 timings are replaced by any latency at all
enum { MAX_WAYS = 32, EVICT_FIRST = 0, NORMAL = 1, PERSISTING = 2 };
typedef struct { u64 line; unsigned used, class; } Way;
static Way *cache;
static u64 slots, persisting_lines;
static unsigned ways, partitions, is_random, has_quota, protects, is_deaf, noise, accesses;

static void build_cache(void) {
    const char *words = getenv("FAKE_CUDA_CACHE");
    if (!words) return;
    partitions = strstr(words, "two-partitions") ? 2 : 1, is_random = !!strstr(words, "random");
    has_quota = !!strstr(words, "quota"), protects = !strstr(words, "unprotecting"), is_deaf = !!strstr(words, "deaf");
    noise = strstr(words, "noise=") ? atoi(strstr(words, "noise=") + 6) : 0;
    ways = strstr(words, "ways=") ? atoi(strstr(words, "ways=") + 5) : 8;
    slots = l2() / 128 / ways, persisting_lines = 0, seed = 1;
    free(cache), cache = calloc(slots * ways, sizeof(Way));
}

static unsigned mixed(unsigned h) {
    h = (h ^ (h >> 16)) * 0x85ebca6bu, h = (h ^ (h >> 13)) * 0xc2b2ae35u;
    return h ^ (h >> 16);
}

// Lines count from the allocation's first page, so that no answer depends on where malloc put it.
static unsigned line_of(u64 address) { return (address - (arena | (2 * MIB - 1)) - 1) / 128; }

// The home set and partition. Each stripe of lines covers all of them once, from a hashed start.
static unsigned slot_of(u64 address) {
    unsigned line = line_of(address);
    return (line + mixed(line / (unsigned)slots)) % (unsigned)slots;
}

static int class_in(Window window, u64 address) {
    int inside = address - window.base < window.bytes && mixed(line_of(address)) % 1000 < 1000 * window.hit_ratio;
    return inside && protects && window.hit_property == 2 ? PERSISTING : NORMAL;
}

static Way *victim(Way *set, unsigned class) {
    Way *choices[MAX_WAYS], *oldest = NULL;
    unsigned count = 0;
    for (Way *way = set; way < set + ways; way++) {
        if (way->class != class) continue;
        choices[count++] = way;
        if (!oldest || way->used < oldest->used) oldest = way;
    }
    return count && is_random ? choices[jitter(count)] : oldest;
}

// Whether the line was in that set. Afterwards it is.
static int access_set(unsigned slot, u64 address, unsigned class) {
    Way *set = cache + slot * ways, *way = NULL;
    unsigned held = 0;
    for (int i = 0; i < ways; i++) {
        if (set[i].line == address) return set[i].used = ++accesses, 1;
        held += set[i].class == PERSISTING;
    }
    int full = has_quota ? persisting_lines >= limit / 128 : held >= limit / (slots * 128);
    if (class == PERSISTING && full && !(way = victim(set, PERSISTING))) class = NORMAL;
    for (unsigned lowest = EVICT_FIRST; !way; lowest++) way = victim(set, lowest);
    persisting_lines += (class == PERSISTING) - (way->class == PERSISTING);
    *way = (Way){address, ++accesses, class};
    return 0;
}

// The latency for a reader in that partition, as published for Hopper.
static unsigned read_line(u64 address, unsigned reader, unsigned class) {
    unsigned home = slot_of(address), local = home - home % partitions + reader;
    if (local == home) return access_set(home, address, class) ? 258 : 555;
    if (access_set(local, address, class == PERSISTING ? NORMAL : class)) return 258;
    return access_set(home, address, class) ? 414 : 744;
}

static unsigned timed_read(u64 address) {
    unsigned cycles = read_line(address, 0, NORMAL) + jitter(40);
    return jitter(1000) < noise ? 200 + jitter(700) : cycles;
}

static void demote_all(void) {
    for (u64 i = 0; persisting_lines && i < slots * ways; i++) {
        if (cache[i].class == PERSISTING) cache[i].class = NORMAL, persisting_lines--;
    }
}

// A kernel that passes over a whole buffer. Returns the bytes that it missed.
static u64 stream_through(const char *kernel, int reads, u64 **p, Window window) {
    u64 at = *p[0], bytes = *p[1], missed = 0;
    int shared = !strcmp(kernel, "pollute_shared"), scatters = !strcmp(kernel, "scatter");
    int first = !strcmp(kernel, "pollute_evict_first") && !is_deaf;
    if (bytes >= 4 * l2() && !first && !scatters) {
        // For speed, a flush is taken to be perfect.
        for (u64 i = 0; i < slots * ways; i++) if (cache[i].class != PERSISTING) cache[i] = (Way){0, 0, NORMAL};
        return bytes;
    }
    for (u64 i = 0; i < bytes / 128; i++) {
        u64 address = at + 128 * i;
        if (scatters && mixed(i + *p[2]) >= *p[3]) continue;
        unsigned class = first ? EVICT_FIRST : class_in(window, address), reader = mixed(~i) % partitions;
        if (!reads) access_set(slot_of(address), address, class);
        else missed += read_line(address, reader, class) > 500 ? 128 : 0;
        if (shared) read_line(address, partitions - 1 - reader, class);
    }
    return missed;
}
