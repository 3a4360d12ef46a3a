// A stand-in for libcuda.so.1, for tests only. Device memory is the heap, which AddressSanitizer watches, and a
// "cubin" is a shared library from the nvrtc.cpp beside this file. A stream's work is put off until it is waited for,
// so that a missing wait gives wrong bytes. STAND_IN_* variables describe the host and inject faults.
#include <cuda.h>
#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

struct CUstream_st {
    std::vector<std::function<void()>> queued;
    bool busy = false;
};

struct CUfunc_st {
    void* kernel;
    int arguments;
    std::string name;
};

extern "C" void stand_in_run_grid(void* kernel, unsigned width, unsigned height, unsigned threads, const uint64_t* arguments);

namespace {

constexpr long kMemory = 80l << 30;

std::mutex mutex;
std::map<uintptr_t, size_t> on_device, pinned;
size_t used_bytes, launches, busy_streams;
std::map<std::string, size_t> counts;
thread_local int contexts;

long setting(const char* name, long otherwise) {
    const char* text = getenv((std::string("STAND_IN_") + name).c_str());
    return text ? atol(text) : otherwise;
}

// From then on, work is counted but not done, and takes no time.
bool dry() { return long(launches) >= setting("DRY_AFTER_LAUNCHES", 1l << 60); }

void count_most(const std::string& name, size_t value) { counts[name] = std::max(counts[name], value); }

bool within(const std::map<uintptr_t, size_t>& blocks, uintptr_t at, size_t bytes) {
    auto block = blocks.upper_bound(at);
    return block != blocks.begin() && (--block, at + bytes <= block->first + block->second);
}

void* allocate(std::map<uintptr_t, size_t>& blocks, size_t bytes) {
    void* memory = memset(malloc(bytes), 0xff, dry() ? 0 : bytes);  // NaN, to anything that reads it before writing
    blocks[uintptr_t(memory)] = bytes;
    return memory;
}

CUresult copy(void* to, const void* from, const void* host, CUdeviceptr device, size_t bytes, CUstream stream) {
    if (!stream || !within(pinned, uintptr_t(host), bytes) || !within(on_device, device, bytes)) return CUDA_ERROR_INVALID_VALUE;
    const char flipped = to == host ? setting("FLIPPED_BITS", 0) : 0;
    counts[to == host ? "bytes fetched" : "bytes sent"] += bytes;
    if (!dry()) stream->queued.push_back([=] { memcpy(to, from, bytes), *static_cast<char*>(to) ^= flipped; });
    return CUDA_SUCCESS;
}

}  // namespace

#define IN_CONTEXT                \
    std::lock_guard guard(mutex); \
    if (!contexts) return CUDA_ERROR_INVALID_CONTEXT;

extern "C" {

size_t stand_in_count(const char* name) { return counts[name]; }
void stand_in_reset() { used_bytes = 0, counts.clear(); }

CUresult cuInit(unsigned) {
    if (setting("CRASH", 0)) abort();
    if (setting("HANG", 0)) pause();
    return CUresult(setting("INIT_STATUS", setting("DEVICES", 1) ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE));
}

CUresult cuGetErrorString(CUresult status, const char** text) {
    *text = status == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "an error from the stand-in";
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) { return *version = setting("DRIVER_VERSION", 13000), CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int* count) { return *count = setting("DEVICES", 1), CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int index) { return *device = index, CUDA_SUCCESS; }
CUresult cuDeviceGetName(char* name, int room, CUdevice) { return strncpy(name, "a stand-in on the CPU", room), CUDA_SUCCESS; }

CUresult cuDeviceComputeCapability(int* major, int* minor, CUdevice) {
    const int capability = setting("CAPABILITY", 90);
    return *major = capability / 10, *minor = capability % 10, CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
    return *value = setting("MULTIPROCESSORS", 132), attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return *bytes = setting("MEMORY", kMemory), CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return *context = CUcontext(&mutex), CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext) { return ++contexts, CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext*) {
    if (long(launches) > setting("NO_POP_AFTER_LAUNCHES", 1l << 60)) return CUDA_ERROR_LAUNCH_FAILED;
    return contexts ? (--contexts, CUDA_SUCCESS) : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
    IN_CONTEXT
    if (!bytes) return CUDA_ERROR_INVALID_VALUE;
    if (used_bytes + bytes > size_t(setting("MEMORY", kMemory))) return CUDA_ERROR_OUT_OF_MEMORY;
    count_most("peak bytes", used_bytes += bytes);
    return *address = CUdeviceptr(allocate(on_device, bytes)), CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
    IN_CONTEXT
    used_bytes -= std::min(used_bytes, on_device.at(address));
    return on_device.erase(address), free(reinterpret_cast<void*>(address)), CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** address, size_t bytes, unsigned) {
    IN_CONTEXT
    return *address = allocate(pinned, bytes), CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* address) {
    IN_CONTEXT
    return pinned.erase(uintptr_t(address)), free(address), CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
    IN_CONTEXT
    return copy(reinterpret_cast<void*>(to), from, from, to, bytes, stream);
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
    IN_CONTEXT
    return copy(to, reinterpret_cast<void*>(from), to, from, bytes, stream);
}

CUresult cuStreamCreate(CUstream* stream, unsigned) {
    IN_CONTEXT
    return *stream = new CUstream_st, CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) { return delete stream, CUDA_SUCCESS; }

CUresult cuStreamSynchronize(CUstream stream) {
    IN_CONTEXT
    busy_streams -= stream->busy, stream->busy = false;
    const auto queued = std::move(stream->queued);
    if (long(launches) > setting("LOST_AFTER_LAUNCHES", 1l << 60)) return CUDA_ERROR_LAUNCH_FAILED;
    for (const auto& work : queued) work();
    return CUDA_SUCCESS;
}

// Each library gets a file of its own that stays open, since the loader knows libraries by their paths.
CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned options, CUjit_option*, void** values) {
    IN_CONTEXT
    for (unsigned i = 1; i < options; i += 2) values[i] = nullptr;  // the sizes of the logs
    if (strncmp(static_cast<const char*>(image), ELFMAG, SELFMAG)) return CUDA_ERROR_INVALID_IMAGE;
    const auto* header = static_cast<const Elf64_Ehdr*>(image);
    const std::string bytes(static_cast<const char*>(image), header->e_shoff + header->e_shnum * header->e_shentsize);
    static std::map<std::string, void*> loaded;
    if (!loaded.count(bytes)) {
        dlopen("libcuda.so.1", RTLD_NOW | RTLD_GLOBAL);  // for the names that prelude.h declares
        const int file = memfd_create("module", MFD_CLOEXEC);
        if (write(file, bytes.data(), bytes.size()) < 0) return CUDA_ERROR_OPERATING_SYSTEM;
        loaded[bytes] = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
    }
    return (*module = CUmodule(loaded[bytes])) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    IN_CONTEXT
    const auto* arguments = static_cast<const int*>(dlsym(module, (std::string(name) + "_arguments").c_str()));
    if (!arguments) return CUDA_ERROR_NOT_FOUND;
    *function = new CUfunc_st{dlsym(module, name), *arguments, name};
    return CUDA_SUCCESS;
}

CUresult cuFuncSetBlockShape(CUfunction, int, int, int) { return CUDA_SUCCESS; }

CUresult cuLaunchKernel(CUfunction function, unsigned width, unsigned height, unsigned depth, unsigned threads, unsigned y,
                        unsigned z, unsigned, CUstream stream, void**, void** extra) {
    IN_CONTEXT
    const size_t bytes = *static_cast<size_t*>(extra[3]);
    const bool fits = width && height && height < 65536 && depth * y * z == 1 && threads <= 128;
    if (!stream || !fits || bytes != 8u * function->arguments) return CUDA_ERROR_INVALID_VALUE;
    std::vector<uint64_t> arguments(8);
    memcpy(arguments.data(), extra[1], bytes);
    if (!dry()) stream->queued.push_back([=] { stand_in_run_grid(function->kernel, width, height, threads, arguments.data()); });
    ++launches, ++counts["launches"], ++counts[function->name + " launches"], counts[function->name + " blocks"] += width * height;
    count_most("tallest grid", height);
    if (!stream->busy) stream->busy = true, count_most("busy streams", ++busy_streams);
    return CUDA_SUCCESS;
}
}
