// The GPU probe. NVRTC compiles this with no headers. It has not yet run on hardware.
// Every parameter is eight bytes wide, which is how the host packs them.

typedef unsigned int u32;
typedef unsigned long long u64;

// Word i holds i * MIX + stamp, so no two sectors are alike and the host knows their sum.
constexpr u32 MIX = 2654435761u;
constexpr u64 PAGE_BYTES = 2 << 20, LINE_BYTES = 128;

__device__ u64 first_vector() { return (u64)blockIdx.x * blockDim.x + threadIdx.x; }
__device__ u64 vectors_per_wave() { return (u64)gridDim.x * blockDim.x; }

// A warp writes 512 consecutive bytes. Whole sectors need no fill from DRAM.
extern "C" __global__ void produce(uint4* data, u64 bytes, u64 stamp) {
    for (u64 i = first_vector(); i < bytes / 16; i += vectors_per_wave()) {
        u32 word = (u32)i * 4 * MIX + (u32)stamp;
        data[i] = make_uint4(word, word + MIX, word + 2 * MIX, word + 3 * MIX);
    }
}

// .cg skips the L1, so every load reaches the L2.
__device__ u32 sum_of_vector(const uint4* at) {
    u32 x, y, z, w;
    asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "l"(at));
    return x + y + z + w;
}

__device__ void read_all(const uint4* data, u64 bytes, u64 passes, u32* checksum, u64 wanted) {
    const u64 count = bytes / 16, wave = vectors_per_wave();
    u32 sum = 0;
    for (u64 pass = 0; pass < passes; ++pass) {
        u64 i = first_vector();
        // Four loads in flight per thread, so that bandwidth sets the time rather than latency.
        for (; i + 3 * wave < count; i += 4 * wave) {
            sum += sum_of_vector(data + i) + sum_of_vector(data + i + wave) +
                   sum_of_vector(data + i + 2 * wave) + sum_of_vector(data + i + 3 * wave);
        }
        for (; i < count; i += wave) sum += sum_of_vector(data + i);
    }
    // Testing the sum keeps the loads alive in trials, which write nothing.
    if (wanted || sum == MIX) atomicAdd(checksum, sum);
}

// The flush and the polluter. It differs from the consumer only in name, by which a profiler picks one.
extern "C" __global__ void pollute(const uint4* data, u64 bytes, u64 passes, u32* checksum, u64 wanted) {
    read_all(data, bytes, passes, checksum, wanted);
}

extern "C" __global__ void consume(const uint4* data, u64 bytes, u64 passes, u32* checksum, u64 wanted) {
    read_all(data, bytes, passes, checksum, wanted);
}

// Eight neighbouring blocks read the same bytes, as the tiles of a GEMM do.
extern "C" __global__ void pollute_shared(const uint4* data, u64 bytes, u64 passes, u32* checksum, u64 wanted) {
    const u64 wave = (u64)((gridDim.x + 7) / 8) * blockDim.x;
    u32 sum = 0;
    for (u64 i = (u64)(blockIdx.x / 8) * blockDim.x + threadIdx.x; i < bytes / 16; i += wave) {
        sum += sum_of_vector(data + i);
    }
    if (wanted || sum == MIX) atomicAdd(checksum, sum);
}

// Reads that carry the L2's evict-first policy. The host refuses them on a card without one.
extern "C" __global__ void pollute_evict_first(const uint4* data, u64 bytes, u64 passes, u32* checksum, u64 wanted) {
#if __CUDA_ARCH__ >= 800
    u64 policy;
    asm volatile("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    u32 sum = 0;
    for (u64 i = first_vector(); i < bytes / 16; i += vectors_per_wave()) {
        u32 x, y, z, w;
        asm volatile("ld.global.cg.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                     : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "l"(data + i), "l"(policy));
        sum += x + y + z + w;
    }
    if (wanted || sum == MIX) atomicAdd(checksum, sum);
#endif
}

// Writes the lines whose hash is under a bound, so that no list of them takes room in the cache.
extern "C" __global__ void scatter(uint4* data, u64 bytes, u64 salt, u64 bound) {
    for (u64 i = first_vector(); i < bytes / 16; i += vectors_per_wave()) {
        u32 h = (u32)(i / 8) + (u32)salt;
        h = (h ^ (h >> 16)) * 0x85ebca6bu;
        h = (h ^ (h >> 13)) * 0xc2b2ae35u;
        h ^= h >> 16;
        if (h < bound) data[i] = make_uint4(h, (u32)i * MIX, h * MIX, (u32)i);
    }
}

__device__ u32 word_at(u64 address) {
    u32 value;
    asm volatile("ld.global.cg.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
    return value;
}

__device__ u32 this_sm() {
    u32 sm;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
    return sm;
}

__shared__ volatile u32 sink;

__device__ u32 cycles_to_load(u64 address) {
    u32 started, stopped;
    // The page's first line is never timed. Loading it puts the page in the TLB.
    sink = word_at(address & ~(PAGE_BYTES - 1));
    asm volatile("mov.u32 %0, %%clock;" : "=r"(started) : : "memory");
    // The clock does not wait for a load, but it is issued after this store, which does.
    sink = word_at(address);
    asm volatile("mov.u32 %0, %%clock;" : "=r"(stopped) : : "memory");
    return stopped - started;
}

// One thread times one load from each address. cycles[count] receives the number of its SM.
extern "C" __global__ void sample(const u64* addresses, u64 count, u32* cycles) {
#pragma unroll 1
    for (u64 i = 0; i < count; ++i) cycles[i] = cycles_to_load(addresses[i]);
    cycles[count] = this_sm();
}

// Each round reads `listed` lines and a span of lines, then times the lines at `timed_list`.
// Only the first block to reach SM `sm` works, since the sets that a line falls in depend on who reads it.
// out[0] holds the last ticket, out[1] counts the launches that reached that SM, and the cycles follow.
extern "C" __global__ void conflict(u32* out, u64 ticket, u64 sm, u64 rounds, const u64* list, u64 listed,
                                    u64 span, u64 span_lines, const u64* timed_list, u64 timed) {
    const bool first = threadIdx.x == 0 && this_sm() == sm && atomicExch(out, (u32)ticket) != (u32)ticket;
    if (!__syncthreads_or(first)) return;
    const u64 wave = blockDim.x;
    for (u64 round = 0; round < rounds; ++round) {
        u32 sum = 0;
        for (u64 i = threadIdx.x; i < listed; i += wave) sum += word_at(list[i]);
        u64 i = threadIdx.x;
        for (; i + 7 * wave < span_lines; i += 8 * wave) {
#pragma unroll
            for (int k = 0; k < 8; ++k) sum += word_at(span + (i + k * wave) * LINE_BYTES);
        }
        for (; i < span_lines; i += wave) sum += word_at(span + i * LINE_BYTES);
        // A thread cannot store its sum, and so cannot pass the barrier, until its loads are back.
        sink = sum;
        __syncthreads();
        if (first) {
#pragma unroll 1
            for (u64 k = 0; k < timed; ++k) out[2 + round * timed + k] = cycles_to_load(timed_list[k]);
        }
        __syncthreads();
    }
    if (first) atomicAdd(out + 1, 1);
}

// Waits without touching memory.
extern "C" __global__ void spin(u64 cycles) {
    const u64 started = clock64();
    while ((u64)clock64() - started < cycles) {}
}
