// The GPU probe. NVRTC compiles this with no headers. It has not yet run on hardware.
// Every parameter is eight bytes wide, which is how the host packs them.

typedef unsigned int u32;
typedef unsigned long long u64;

// Word i holds i * MIX + stamp, so no two sectors are alike and the host knows their sum.
constexpr u32 MIX = 2654435761u;
constexpr u64 PAGE_BYTES = 2 << 20;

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

// One thread times one load from each address. cycles[count] receives the number of its SM.
extern "C" __global__ void sample(const u64* addresses, u64 count, u32* cycles) {
    __shared__ volatile u32 sink;
#pragma unroll 1
    for (u64 i = 0; i < count; ++i) {
        const u64 address = addresses[i];
        u32 value, started, stopped;
        // The page's first line is never sampled. Loading it puts the page in the TLB.
        asm volatile("ld.global.cg.u32 %0, [%1];" : "=r"(value) : "l"(address & ~(PAGE_BYTES - 1)) : "memory");
        sink = value;
        asm volatile("mov.u32 %0, %%clock;" : "=r"(started) : : "memory");
        asm volatile("ld.global.cg.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
        // The clock does not wait for a load, but it is issued after this store, which does.
        sink = value;
        asm volatile("mov.u32 %0, %%clock;" : "=r"(stopped) : : "memory");
        cycles[i] = stopped - started;
    }
    u32 sm;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
    cycles[count] = sm;
}

// Waits without touching memory.
extern "C" __global__ void spin(u64 cycles) {
    const u64 started = clock64();
    while ((u64)clock64() - started < cycles) {}
}
