// Kernels that reach Outrigger's proxy only through NCCL's own device code.

#include <outrigger.cuh>

namespace api = outrigger::api;
using outrigger::Contexts;
using outrigger::Gin;
using outrigger::Memory;
using outrigger::Window;

namespace {

constexpr auto UNRELEASED = cuda::thread_scope_thread;
constexpr auto REQUIRED = cuda::thread_scope_device;
constexpr ncclGinSignal_t ROWS = 0, VALUES = 1, ROUNDS = 255;
constexpr ncclGinCounter_t FREED = 0;
constexpr int ROW = 5;
constexpr uint64_t VALUE_GAIN = 0x100020003;
constexpr uint64_t PATIENCE_NS = 5'000'000'000;

__device__ uint64_t nanos() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
  return now;
}

// The word's value, once it has reached `least` or time is up.
__device__ uint64_t await(uint64_t* word, uint64_t least) {
  cuda::atomic_ref<uint64_t, cuda::thread_scope_system> count(*word);
  const uint64_t start = nanos();
  uint64_t seen;
  do {
    seen = count.load(cuda::memory_order_acquire);
  } while (!nccl::utility::rollingLessEq(least, seen) && nanos() - start < PATIENCE_NS);
  return seen;
}

__device__ uint32_t word(uint32_t rank, size_t index) { return (rank + 1) << 28 | index; }

template <typename T>
__device__ void putValue(Gin gin, int peer, void* window, size_t offset, uint64_t value) {
  api::PutValue::call(gin, ncclCoopThread(), peer, window, offset, T(value), true,
                      VALUES, ncclGinSignalAdd, VALUE_GAIN, false, nullptr, REQUIRED,
                      UNRELEASED);
}

}  // namespace

// In each round every thread rewrites its row of `from` and puts it, and a value, to the next rank.
// Each block has a context, and reports three signals, its counter before and after a reset, and
// how many of the previous rank's words it could not see once their signals had come.
extern "C" __global__ void exchange(Contexts contexts, uint32_t rank, uint32_t rounds,
                                    Window<uint32_t> from, Window<uint32_t> to,
                                    Window<uint8_t> values, Memory<uint64_t> reports) {
  __shared__ ncclGinDescriptorSmem descriptor;
  const Gin gin = outrigger::gin(contexts, blockIdx.x, rank);
  const int next = (rank + 1) % gin.nRanks, previous = (rank + gin.nRanks - 1) % gin.nRanks;
  const size_t me = blockIdx.x * blockDim.x + threadIdx.x, everyone = gridDim.x * blockDim.x;
  uint64_t* freed = api::GetCounterPtr::call(gin, FREED);

  for (uint32_t round = 0; round < rounds; round++) {
    const size_t job = round * everyone + me;
    for (int at = 0; at < ROW; at++) from.data[me * ROW + at] = word(rank, job * ROW + at);
    api::Put::call(gin, ncclCoopThread(), next, true, to.handle, job * ROW * 4,
                   from.handle, me * ROW * 4, ROW * 4, true, ROWS, ncclGinSignalInc, 1,
                   true, FREED, false, nullptr, REQUIRED, UNRELEASED);
    const uint64_t value = (job + 1 + (uint64_t(rank) << 32)) * 0x9e3779b97f4a7c15;
    const size_t offset = 16 * job + job % 7;
    switch (round % 4) {
      case 0: putValue<uint8_t>(gin, next, values.handle, offset, value); break;
      case 1: putValue<int16_t>(gin, next, values.handle, offset, value); break;
      case 2: putValue<uint32_t>(gin, next, values.handle, offset, value); break;
      default: putValue<uint64_t>(gin, next, values.handle, offset, value);
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      api::Put::call(gin, ncclCoopThread(), next, false, nullptr, 0, nullptr, 0, 0,
                     true, ROUNDS, ncclGinSignalInc, 1, false, 0, true, &descriptor,
                     REQUIRED, UNRELEASED);
    }
    // Either of these frees the rows for the next round.
    if (round % 2 == 0) {
      api::Flush::call(gin, ncclCoopCta(), cuda::memory_order_acquire);
    } else if (threadIdx.x == 0) {
      await(freed, (round + 1) * blockDim.x);
    }
    __syncthreads();
  }

  api::Flush::call(gin, ncclCoopCta(), cuda::memory_order_acquire);
  __syncthreads();
  uint64_t* report = reports.data + 6 * blockIdx.x;
  if (threadIdx.x == 0) {
    report[0] = await(api::GetSignalPtr::call(gin, ROUNDS), rounds);
    report[1] = await(api::GetSignalPtr::call(gin, ROWS), 0);
    report[2] = await(api::GetSignalPtr::call(gin, VALUES), 0);
    report[3] = await(freed, 0);
    api::ResetCounter::call(gin, FREED);
    report[4] = await(freed, 0);
  }
  __syncthreads();
  unsigned long long unseen = 0;
  for (size_t job = me; job < rounds * everyone; job += everyone) {
    for (size_t at = job * ROW; at < (job + 1) * ROW; at++) {
      unseen += to.data[at] != word(previous, at);
    }
  }
  atomicAdd(reinterpret_cast<unsigned long long*>(&report[5]), unseen);
}

// The twin of the benchmarks' `stream`: rank 0 posts `count` 8-byte puts, or bare signals, to
// rank 1 and flushes. Each block leaves its first and last clock reading in `times`.
extern "C" __global__ void __launch_bounds__(512)
    stream(Contexts contexts, size_t count, uint32_t withData, uint32_t released,
           Window<uint64_t> from, Window<uint64_t> to, Memory<uint64_t> times) {
  const Gin gin = outrigger::gin(contexts, 0, 0);
  const auto given = released ? cuda::thread_scope_system : UNRELEASED;
  const size_t first = blockIdx.x * blockDim.x + threadIdx.x, step = gridDim.x * blockDim.x;
  const uint64_t start = nanos();
  for (size_t index = first; index < count; index += step) {
    if (withData) {
      const size_t slot = index * 40503 & (count - 1);
      api::Put::call(gin, ncclCoopThread(), 1, true, to.handle, 8 * slot, from.handle,
                     8 * index, 8, false, 0, ncclGinSignalInc, 0, false, 0, false,
                     nullptr, REQUIRED, given);
    } else {
      api::Put::call(gin, ncclCoopThread(), 1, false, nullptr, 0, nullptr, 0, 0, true,
                     0, ncclGinSignalInc, 1, false, 0, false, nullptr, REQUIRED, given);
    }
  }
  __syncthreads();
  api::Flush::call(gin, ncclCoopCta(), cuda::memory_order_acquire);
  __syncthreads();
  if (threadIdx.x == 0) {
    times.data[2 * blockIdx.x] = start;
    times.data[2 * blockIdx.x + 1] = nanos();
  }
}
