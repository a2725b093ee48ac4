// As much of CUDA's runtime as sb uses, on the CPU. A kernel's threads run one after another.
#pragma once

#include <cmath>
#include <cstddef>
#include <functional>
#include <type_traits>
#include <vector>

#define CUDART_VERSION 13000
#define __global__
#define __device__

enum cudaError_t {
    cudaSuccess,
    cudaErrorInvalidValue,
    cudaErrorMemoryAllocation,
    cudaErrorInvalidConfiguration,
    cudaErrorInsufficientDriver,
    cudaErrorInvalidDevice,
    cudaErrorECCUncorrectable,
    cudaErrorInvalidResourceHandle,
    cudaErrorIllegalAddress,
    cudaErrorPeerAccessAlreadyEnabled,
    cudaErrorTooManyPeers,
};
enum cudaDeviceAttr { cudaDevAttrMemoryClockRate, cudaDevAttrGlobalMemoryBusWidth };
enum cudaMemcpyKind { cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice, cudaMemcpyDefault };
enum { cudaStreamNonBlocking = 1, cudaHostRegisterPortable = 1, cudaHostRegisterMapped = 2 };

struct cudaDeviceProp {
    char name[256];
    int major, minor, multiProcessorCount;
};

namespace fake {
struct Clock {
    int gpu;
    double seconds;
};
}  // namespace fake

using cudaStream_t = fake::Clock*;
using cudaEvent_t = fake::Clock*;

struct alignas(16) double2 {
    double x, y;
};
struct alignas(16) ulong2 {
    unsigned long x, y;
};
struct Index {
    unsigned x;
};
inline Index threadIdx, blockIdx, blockDim, gridDim;

inline void atomicAdd(unsigned long long* sum, unsigned long long more) { *sum += more; }

const char* cudaGetErrorString(cudaError_t);
cudaError_t cudaGetLastError();
cudaError_t cudaGetDeviceCount(int*);
cudaError_t cudaSetDevice(int);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp*, int);
cudaError_t cudaDeviceGetAttribute(int*, cudaDeviceAttr, int);
cudaError_t cudaDeviceGetPCIBusId(char*, int, int);
cudaError_t cudaDeviceCanAccessPeer(int*, int, int);
cudaError_t cudaDeviceEnablePeerAccess(int, unsigned);
cudaError_t cudaDeviceDisablePeerAccess(int);
cudaError_t cudaDeviceSynchronize();
cudaError_t cudaMemGetInfo(size_t*, size_t*);
cudaError_t cudaMalloc(void**, size_t);
cudaError_t cudaFree(void*);
cudaError_t cudaHostRegister(void*, size_t, unsigned);
cudaError_t cudaHostUnregister(void*);
cudaError_t cudaHostGetDevicePointer(void**, void*, unsigned);
cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t);
cudaError_t cudaMemcpyAsync(void*, const void*, size_t, cudaMemcpyKind, cudaStream_t);
cudaError_t cudaStreamCreateWithFlags(cudaStream_t*, unsigned);
cudaError_t cudaStreamDestroy(cudaStream_t);
cudaError_t cudaStreamSynchronize(cudaStream_t);
cudaError_t cudaEventCreate(cudaEvent_t*);
cudaError_t cudaEventDestroy(cudaEvent_t);
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t);
cudaError_t cudaEventSynchronize(cudaEvent_t);
cudaError_t cudaEventElapsedTime(float*, cudaEvent_t, cudaEvent_t);

namespace fake {

int setting(const char* name, int otherwise);
bool faulty(const char* part);  // whether FAKE_FAULT strikes this use of the part, on the current GPU
void spend(cudaStream_t, double seconds);
void launch(const char* name, unsigned blocks, unsigned threads, cudaStream_t,
            const std::vector<const void*>& pointers, const std::function<void()>& thread);

template <class Argument>
const void* pointer_in(const Argument& argument) {
    if constexpr (std::is_pointer_v<Argument>) return argument;
    return nullptr;
}

template <class Kernel, class... Arguments>
void enqueue(const char* name, Kernel kernel, unsigned blocks, unsigned threads, cudaStream_t stream,
             Arguments... arguments) {
    launch(name, blocks, threads, stream, {pointer_in(arguments)...}, [&] { kernel(arguments...); });
}

}  // namespace fake

#define GPU_ENQUEUE(kernel, ...) fake::enqueue(#kernel, kernel, __VA_ARGS__)
