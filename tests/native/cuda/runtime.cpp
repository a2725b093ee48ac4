// It refuses what a real GPU would: a stream of another device, a peer's memory without access, host memory
// that is not registered. Time is simulated, so that tests know the rates to expect.
//
//   FAKE_PCI         the GPUs' addresses, separated by commas; none means no driver
//   FAKE_CAPABILITY  90 for 9.0
//   FAKE_PEERS       how many peers a GPU may have at a time; 0 denies peer access
//   FAKE_CUT_OFF     the number of a GPU that has no peer access
//   FAKE_SLOW        the number of a GPU that takes twice as long
//   FAKE_FAULT       PART:GPU:N flips a bit in the output of that kernel, `memcpy` or `matmul` from its Nth
//                    use on; `memcpy-lost` copies nothing
#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <set>
#include <sstream>
#include <string>

namespace {

constexpr int kHost = -1;
constexpr size_t kMemory = 256 << 20;
constexpr double kKernelSeconds = 0.02;
constexpr double kHostRate = 1e6, kPageableRate = 5e5, kPeerRate = 4e6, kLocalRate = 8e6;  // bytes a second

struct Allocation {
    size_t bytes;
    int gpu;
};

std::map<const char*, Allocation> allocations;
std::set<std::pair<int, int>> peers;
int current = 0;
cudaError_t last_error = cudaSuccess;

cudaError_t fail(cudaError_t error) { return last_error = error; }

std::vector<std::string> listed(const char* variable, char separator = ',') {
    std::vector<std::string> items;
    std::istringstream text(getenv(variable) ? getenv(variable) : "");
    for (std::string item; std::getline(text, item, separator);) items.push_back(item);
    return items;
}

// The node's numbers of the GPUs that this process sees.
const std::vector<int>& visible() {
    static const std::vector<int> gpus = [] {
        std::vector<int> found;
        const int count = int(listed("FAKE_PCI").size());
        for (const auto& name : listed("CUDA_VISIBLE_DEVICES")) {
            if (std::stoi(name) < count) found.push_back(std::stoi(name));
        }
        for (int gpu = 0; gpu < count && !getenv("CUDA_VISIBLE_DEVICES"); ++gpu) found.push_back(gpu);
        return found;
    }();
    return gpus;
}

const Allocation* holder(const void* pointer) {
    const char* address = static_cast<const char*>(pointer);
    auto after = allocations.upper_bound(address);
    if (after == allocations.begin()) return nullptr;
    --after;
    return address < after->first + after->second.bytes ? &after->second : nullptr;
}

bool reachable(const Allocation* memory) {
    return memory && (memory->gpu == kHost || memory->gpu == current || peers.count({current, memory->gpu}));
}

int most_peers() { return fake::setting("FAKE_PEERS", 8); }

size_t free_bytes() {
    size_t free = kMemory;
    for (const auto& [address, allocation] : allocations)
        free -= allocation.gpu == current ? allocation.bytes : 0;
    return free;
}

cudaError_t create(fake::Clock** clock) {
    *clock = new fake::Clock{current, 0};
    return cudaSuccess;
}

cudaError_t destroy(fake::Clock* clock) {
    delete clock;
    return cudaSuccess;
}

}  // namespace

int fake::setting(const char* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

bool fake::faulty(const char* part) {
    static const auto fault = listed("FAKE_FAULT", ':');
    static int uses = 0;
    if (fault.empty() || std::string(part).substr(0, strcspn(part, "<")) != fault[0]) return false;
    return visible()[current] == std::stoi(fault.at(1)) && ++uses >= std::stoi(fault.at(2));
}

void fake::spend(cudaStream_t stream, double seconds) {
    stream->seconds += visible()[stream->gpu] == setting("FAKE_SLOW", -1) ? 2 * seconds : seconds;
}

void fake::launch(const char* name, unsigned blocks, unsigned threads, cudaStream_t stream,
                  const std::vector<const void*>& pointers, const std::function<void()>& thread) {
    if (stream->gpu != current) return void(fail(cudaErrorInvalidResourceHandle));
    if (blocks == 0 || threads == 0 || threads > 1024) return void(fail(cudaErrorInvalidConfiguration));
    for (const void* pointer : pointers) {
        if (pointer && !reachable(holder(pointer))) return void(fail(cudaErrorIllegalAddress));
    }
    gridDim.x = blocks;
    blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
        for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) thread();
    }
    if (pointers[0] && faulty(name)) *static_cast<char*>(const_cast<void*>(pointers[0])) ^= 1;
    spend(stream, kKernelSeconds);
}

const char* cudaGetErrorString(cudaError_t error) {
    static const char* const words[] = {"no error",
                                        "invalid argument",
                                        "out of memory",
                                        "invalid configuration argument",
                                        "CUDA driver version is insufficient for CUDA runtime version",
                                        "invalid device ordinal",
                                        "uncorrectable ECC error encountered",
                                        "invalid resource handle",
                                        "an illegal memory access was encountered",
                                        "peer access is already enabled",
                                        "peer mapping resources exhausted"};
    return words[error];
}

cudaError_t cudaGetLastError() {
    const cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

cudaError_t cudaGetDeviceCount(int* count) {
    if (visible().empty()) return fail(cudaErrorInsufficientDriver);
    *count = int(visible().size());
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int gpu) {
    if (gpu < 0 || gpu >= int(visible().size())) return fail(cudaErrorInvalidDevice);
    current = gpu;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
    const int capability = fake::setting("FAKE_CAPABILITY", 80);
    *properties = {"Stand-in \"GPU\"", capability / 10, capability % 10, 2};
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
    *value = which == cudaDevAttrMemoryClockRate ? 10 : 4000;  // 10 MB/s
    return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* address, int size, int gpu) {
    std::snprintf(address, size, "%s", listed("FAKE_PCI").at(visible().at(gpu)).c_str());
    for (char* letter = address; *letter; ++letter) *letter = char(toupper(*letter));
    return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* possible, int gpu, int peer) {
    const int cut_off = fake::setting("FAKE_CUT_OFF", -1);
    *possible = gpu != peer && most_peers() && visible()[gpu] != cut_off && visible()[peer] != cut_off;
    return cudaSuccess;
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned) {
    if (peer == current || !most_peers()) return fail(cudaErrorInvalidDevice);
    if (peers.count({current, peer})) return fail(cudaErrorPeerAccessAlreadyEnabled);
    if (std::distance(peers.lower_bound({current, 0}), peers.lower_bound({current + 1, 0})) >= most_peers())
        return fail(cudaErrorTooManyPeers);
    peers.insert({current, peer});
    return cudaSuccess;
}

cudaError_t cudaDeviceDisablePeerAccess(int peer) {
    return peers.erase({current, peer}) ? cudaSuccess : fail(cudaErrorInvalidDevice);
}

cudaError_t cudaDeviceSynchronize() {
    return fake::faulty("ecc") ? fail(cudaErrorECCUncorrectable) : cudaSuccess;
}
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaDeviceSynchronize(); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaDeviceSynchronize(); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
    *free = free_bytes();
    *total = kMemory;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
    if (bytes > free_bytes()) return fail(cudaErrorMemoryAllocation);
    *address = std::memset(malloc(bytes), 0xee, std::min<size_t>(bytes, 1 << 20));
    allocations[static_cast<char*>(*address)] = {bytes, current};
    return cudaSuccess;
}

cudaError_t cudaFree(void* address) {
    allocations.erase(static_cast<char*>(address));
    free(address);
    return cudaSuccess;
}

cudaError_t cudaHostRegister(void* address, size_t bytes, unsigned) {
    return allocations.insert({static_cast<char*>(address), {bytes, kHost}}).second
               ? cudaSuccess
               : fail(cudaErrorInvalidValue);
}

cudaError_t cudaHostUnregister(void* address) {
    return allocations.erase(static_cast<char*>(address)) ? cudaSuccess : fail(cudaErrorInvalidValue);
}

cudaError_t cudaHostGetDevicePointer(void** on_device, void* address, unsigned) {
    *on_device = address;
    return holder(address) ? cudaSuccess : fail(cudaErrorInvalidValue);
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t bytes, cudaStream_t) {
    if (!reachable(holder(address))) return fail(cudaErrorInvalidValue);
    std::memset(address, value, bytes);
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
    const Allocation *source = holder(from), *target = holder(to);
    if (kind != cudaMemcpyDefault || !fake::faulty("memcpy-lost")) std::memcpy(to, from, bytes);
    if (kind == cudaMemcpyDefault && fake::faulty("memcpy")) static_cast<char*>(to)[bytes - 1] ^= 1;
    double rate = kPageableRate;
    if (source && target) {
        const bool direct =
            source->gpu != kHost && target->gpu != kHost && reachable(source) && reachable(target);
        rate = !direct ? kHostRate : source->gpu == target->gpu ? kLocalRate : kPeerRate;
    }
    fake::spend(stream, double(bytes) / rate);
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return create(stream); }
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return destroy(stream); }
cudaError_t cudaEventCreate(cudaEvent_t* event) { return create(event); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return destroy(event); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    if (event->gpu != stream->gpu) return fail(cudaErrorInvalidResourceHandle);
    event->seconds = stream->seconds;
    return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t stop) {
    *milliseconds = float(1e3 * (stop->seconds - start->seconds));
    return cudaSuccess;
}
