// What a CUDA C++ kernel needs to post to Outrigger's proxy through NCCL 2.28's device code.
// Launch such a kernel with `Communicator::launch_external`; docs/porting.md has an example.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#ifndef NCCL_GIN_GDAKI_ENABLE
#define NCCL_GIN_GDAKI_ENABLE 0
#endif
#include <nccl_device.h>
#define OUTRIGGER_INLINE __host__ __device__ __forceinline__
#else
#include <nccl.h>
#include <nccl_device/gin/proxy/gin_proxy_device_host_common.h>
#define OUTRIGGER_INLINE inline
#endif

static_assert(sizeof(ncclGinProxyGfd_t) == 64 && sizeof(ncclGinProxyGpuCtx_t) == 48,
              "Outrigger reads the descriptors of NCCL 2.28, and this NCCL's differ");

namespace outrigger {

// Every kernel's first parameter, which the launch supplies: one element for each GIN context.
using Contexts = ncclGinProxyGpuCtx_t*;

// The parameter for a `&Buffer<T>`.
template <typename T>
struct Memory {
  T* data;
  size_t len;
};

// The parameter for a `&Window<T>`. Its `data` and `len` are this rank's part.
template <typename T>
struct Window {
  struct Part {
    T* data;
    size_t bytes;
  };

  T* data;
  size_t len;
  // The `ncclGinWindow_t` that names the window in a put, where offsets count bytes.
  void* handle;
  const Part* parts;
  uint32_t ranks;
  uint32_t inHostMemory;

  // The peer's part, for direct loads and stores. Its `data` is null unless it is mapped here.
  OUTRIGGER_INLINE Memory<T> on(uint32_t peer) const {
    if (peer >= ranks || parts[peer].data == nullptr) return {nullptr, 0};
    return {parts[peer].data, parts[peer].bytes / sizeof(T)};
  }
};

#ifdef __CUDACC__
// NCCL's own entry points for its proxy, each with a static `call`.
namespace api {
using Put = ncclGinApi_Put<NCCL_NET_DEVICE_GIN_PROXY>;
using PutValue = ncclGinApi_PutValue<NCCL_NET_DEVICE_GIN_PROXY>;
using Flush = ncclGinApi_Flush<NCCL_NET_DEVICE_GIN_PROXY>;
using GetSignalPtr = ncclGinApi_GetSignalPtr<NCCL_NET_DEVICE_GIN_PROXY>;
using GetCounterPtr = ncclGinApi_GetCounterPtr<NCCL_NET_DEVICE_GIN_PROXY>;
using ResetSignal = ncclGinApi_ResetSignal<NCCL_NET_DEVICE_GIN_PROXY>;
using ResetCounter = ncclGinApi_ResetCounter<NCCL_NET_DEVICE_GIN_PROXY>;
}  // namespace api

// What each of those, and `ncclGinCall`, takes first.
using Gin = ncclGinCtx_M<1u << NCCL_NET_DEVICE_GIN_PROXY>;

__device__ __forceinline__ Gin gin(Contexts contexts, int context, int rank) {
  return {{NCCL_NET_DEVICE_GIN_PROXY, rank, contexts[context].nranks, &contexts[context]}};
}
#endif

}  // namespace outrigger
