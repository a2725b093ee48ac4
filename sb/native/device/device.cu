#include "device/device.h"

namespace sb {
namespace {

int attribute(int gpu, decltype(GPU_ATTRIBUTE(MemoryClockRate, MemoryClockRate)) which) {
    int value = 0;
    GPU_CALL(DeviceGetAttribute, &value, which, gpu);
    return value;
}

Json describe(int gpu) {
    GpuProperties properties{};
    GPU_CALL(GetDeviceProperties, &properties, gpu);
    char pci[32] = {};
    GPU_CALL(DeviceGetPCIBusId, pci, sizeof pci, gpu);
#if defined(__HIPCC__)
    const std::string target = properties.gcnArchName;
#else
    const std::string target = "sm_" + std::to_string(10 * properties.major + properties.minor);
#endif
    return Json()
        .text("model", properties.name)
        .text("pci", pci)
        .text("target", target.substr(0, target.find(':')))
        .number("multiprocessors", properties.multiProcessorCount)
        .number("memory_khz", attribute(gpu, GPU_ATTRIBUTE(MemoryClockRate, MemoryClockRate)))
        .number("memory_bus_bits", attribute(gpu, GPU_ATTRIBUTE(GlobalMemoryBusWidth, MemoryBusWidth)));
}

Json list_gpus() {
    int count = 0;
    GPU_CALL(GetDeviceCount, &count);
    std::vector<Json> gpus;
    for (int gpu = 0; gpu < count; ++gpu) gpus.push_back(describe(gpu));
    return Json().list("gpus", gpus);
}

const bool offered = questions().emplace("gpus", list_gpus).second;

}  // namespace

DeviceMemory::DeviceMemory(int gpu, size_t bytes) {
    use_gpu(gpu);
    GPU_CALL(Malloc, &address_, bytes);
}

DeviceMemory::~DeviceMemory() { static_cast<void>(GPU(Free)(address_)); }

Stream::Stream(int gpu) : gpu_(gpu) {
    use();
    GPU_CALL(StreamCreateWithFlags, &handle_, GPU(StreamNonBlocking));
    GPU_CALL(EventCreate, &start_);
    GPU_CALL(EventCreate, &stop_);
}

Stream::~Stream() {
    static_cast<void>(GPU(EventDestroy)(start_));
    static_cast<void>(GPU(EventDestroy)(stop_));
    static_cast<void>(GPU(StreamDestroy)(handle_));
}

void Stream::start() const {
    use();
    GPU_CALL(EventRecord, start_, handle_);
}

void Stream::stop() const {
    use();
    GPU_CALL(EventRecord, stop_, handle_);
}

double Stream::seconds() const {
    float milliseconds = 0;
    GPU_CALL(EventSynchronize, stop_);
    GPU_CALL(EventElapsedTime, &milliseconds, start_, stop_);
    return milliseconds / 1e3;
}

void Stream::wait() const { GPU_CALL(StreamSynchronize, handle_); }

Counter::Counter(int gpu, const Stream& stream) : memory_(gpu, sizeof(Count)), stream_(stream) {
    GPU_CALL(MemsetAsync, address(), 0, sizeof(Count), stream.handle());
}

uint64_t Counter::read() const {
    Count value = 0;
    stream_.use();
    GPU_CALL(MemcpyAsync, &value, address(), sizeof value, GPU(MemcpyDeviceToHost), stream_.handle());
    stream_.wait();
    return value;
}

}  // namespace sb
