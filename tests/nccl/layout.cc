// Runs NCCL's own descriptor builder on the host. It prints a line of sizes and offsets, and then
// the eight words of a descriptor for each line of fields that it reads.

#include <cstring>
#include <cuda/atomic>
#include <iostream>
#include <outrigger.cuh>

// What NCCL declares only for nvcc.
#include <nccl_device/gin/gin_device_common.h>
#undef NCCL_DEVICE_INLINE
#define NCCL_DEVICE_INLINE inline
namespace nccl::utility {
template <typename T> T loadConst(const T* from) { return *from; }
}
template <typename T> void __stwt(T* to, T value) { *to = value; }
template <ncclNetDeviceType> struct ncclGinApi_Put;
template <ncclNetDeviceType> struct ncclGinApi_PutValue;
template <ncclNetDeviceType> struct ncclGinApi_Flush;
template <ncclNetDeviceType> struct ncclGinApi_GetSignalPtr;
template <ncclNetDeviceType> struct ncclGinApi_GetCounterPtr;
template <ncclNetDeviceType> struct ncclGinApi_ResetSignal;
template <ncclNetDeviceType> struct ncclGinApi_ResetCounter;
#include <nccl_device/gin/proxy/gin_proxy.h>

struct Fields {
  uint64_t garbage, isInline, size, value, from, fromOffset, to, toOffset;
  // `signal` is 0 for none, 1 for an increment, and 2 for an add.
  uint64_t signal, signalId, operand, hasCounter, counterId;
};

template <typename T>
void build(ncclGinProxyGfd_t* gfd, const Fields& f) {
  ncclGinProxyOp_t op;
  const auto signalOp = f.signal == 2 ? ncclGinSignalAdd : ncclGinSignalInc;
  nccl::gin::proxy::constructProxyOp(op, f.isInline, f.signal != 0, signalOp, f.hasCounter);
  nccl::gin::proxy::buildGfd(gfd, op, T(f.value), f.isInline, f.fromOffset, (void*)f.from,
                             f.toOffset, (void*)f.to, f.size, f.counterId, f.signalId, f.operand);
}

int main() {
  using Context = ncclGinProxyGpuCtx_t;
  using Window = outrigger::Window<char>;
  for (size_t number :
       {sizeof(Context), offsetof(Context, nranks), offsetof(Context, queueSize),
        offsetof(Context, queues), offsetof(Context, pis), offsetof(Context, cis),
        offsetof(Context, counters), offsetof(Context, signals), sizeof(outrigger::Memory<char>),
        sizeof(Window), offsetof(Window, handle), offsetof(Window, parts), offsetof(Window, ranks),
        offsetof(Window, inHostMemory)}) {
    std::cout << number << ' ';
  }
  Fields f;
  while (std::cin >> f.garbage >> f.isInline >> f.size >> f.value >> f.from >> f.fromOffset >>
         f.to >> f.toOffset >> f.signal >> f.signalId >> f.operand >> f.hasCounter >> f.counterId) {
    ncclGinProxyGfd_t gfd;
    std::memset(&gfd, int(f.garbage), sizeof gfd);
    // Signed, so that the bytes beyond a value's size are not all zeros.
    switch (f.isInline ? f.size : 8) {
      case 1: build<int8_t>(&gfd, f); break;
      case 2: build<int16_t>(&gfd, f); break;
      case 4: build<int32_t>(&gfd, f); break;
      default: build<uint64_t>(&gfd, f);
    }
    std::cout << '\n';
    for (int word = 0; word < 8; word++) std::cout << uint64_t(gfd.qword[word].raw) << ' ';
  }
}
