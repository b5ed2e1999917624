// The cards' memory, copies, and the check of each access that a kernel makes.

#include <sys/mman.h>

#include <map>

#include "stand_in.h"

namespace {

// Allocations start in the first half and no address is used twice, so a stray index or a stale pointer stays inside.
constexpr size_t arena_bytes = size_t(1) << 39;
const auto arena = CUdeviceptr(
    mmap(nullptr, arena_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
size_t used_addresses, used_bytes;

auto& allocations = *new std::map<CUdeviceptr, size_t>;
auto& page_locked = *new std::map<const char*, size_t>;

struct Range {
    CUdeviceptr start, end;
};
Range allowed[512];
size_t allowed_count;
const std::string* running;

[[gnu::cold, gnu::noinline]] void refuse_access(const char* what) { misuse(*running, what); }

// Inlined, so that each hook divides by a constant.
[[gnu::always_inline]] inline void check_access(CUdeviceptr address, size_t bytes) {
    if (address - arena >= arena_bytes) return;
    if (bytes == 16) count("wide_access");
    if (address % bytes) return refuse_access("a misaligned access");
    for (Range* range = allowed; range < allowed + allowed_count; range++) {
        if (range->start <= address && address + bytes <= range->end) return;
    }
    refuse_access("an access outside its buffers");
}

bool is_page_locked(const void* start, size_t bytes) {
    auto after = page_locked.upper_bound(static_cast<const char*>(start));
    if (after == page_locked.begin()) return false;
    auto [first, size] = *std::prev(after);
    return static_cast<const char*>(start) + bytes <= first + size;
}

}  // namespace

// GCC's address sanitiser calls these before each access through a pointer.
#define HOOKS(suffix, parameter, bytes)                                                                         \
    extern "C" void __asan_load##suffix##_noabort(CUdeviceptr at, size_t parameter) { check_access(at, bytes); } \
    extern "C" void __asan_store##suffix##_noabort(CUdeviceptr at, size_t parameter) { check_access(at, bytes); }
HOOKS(1, , 1)
HOOKS(2, , 2)
HOOKS(4, , 4)
HOOKS(8, , 8)
HOOKS(16, , 16)
HOOKS(N, bytes, bytes)

void check_wide_access(CUdeviceptr address) {
    REQUIRE(address - arena < arena_bytes);
    check_access(address, 16);
}

size_t total_memory() { return size_t(setting("STAND_IN_MEMORY", 4096)) << 20; }

CUdeviceptr end_of_allocation(CUdeviceptr start, size_t bytes) {
    auto after = allocations.upper_bound(start);
    REQUIRE(after != allocations.begin());
    auto [first, size] = *std::prev(after);
    REQUIRE(start + bytes <= first + size);
    return first + size;
}

void allow(const std::string& kernel, const std::vector<CUdeviceptr>& buffers) {
    running = &kernel;
    allowed_count = 0;
    for (auto start : buffers) allowed[allowed_count++] = {start, end_of_allocation(start, 0)};
}

CUresult cuMemAlloc(CUdeviceptr* start, size_t bytes) {
    std::lock_guard lock(calling);
    REQUIRE(current_context() && bytes > 0 && arena != CUdeviceptr(MAP_FAILED) && used_addresses < arena_bytes / 2);
    if (used_bytes + bytes > total_memory()) {
        if (!setting("STAND_IN_OVERCOMMIT", 0)) return CUDA_ERROR_OUT_OF_MEMORY;
        count("overcommitted");
        REQUIRE(used_bytes + bytes <= 2 * total_memory());
    }
    count("allocation");
    *start = arena + used_addresses;
    allocations[*start] = bytes;
    used_addresses += (bytes / 4096 + 2) * 4096;
    used_bytes += bytes;
    // NaN in every float type. Huge allocations are left untouched, so that they cost nothing.
    std::memset(reinterpret_cast<void*>(*start), 0xff, std::min(bytes, size_t(16) << 20));
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr start) {
    std::lock_guard lock(calling);
    REQUIRE(current_context() && allocations.count(start));
    madvise(reinterpret_cast<void*>(start), allocations[start], MADV_DONTNEED);
    used_bytes -= allocations[start];
    allocations.erase(start);
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** start, size_t bytes, unsigned flags) {
    std::lock_guard lock(calling);
    REQUIRE(current_context() && flags == 0);
    *start = std::malloc(bytes);
    page_locked[static_cast<char*>(*start)] = bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
    std::lock_guard lock(calling);
    REQUIRE(is_page_locked(from, bytes));
    enqueue(stream, [=] {
        end_of_allocation(to, bytes);
        std::memcpy(reinterpret_cast<void*>(to), from, bytes);
    });
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
    std::lock_guard lock(calling);
    enqueue(stream, [=] {
        end_of_allocation(from, bytes);
        std::memcpy(to, reinterpret_cast<void*>(from), bytes);
    });
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    std::lock_guard lock(calling);
    enqueue(stream, [=] {
        REQUIRE(end_of_allocation(to, bytes) != end_of_allocation(from, bytes));
        std::memcpy(reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), bytes);
    });
    return CUDA_SUCCESS;
}
