// Modules: their sources built as host C++, and run with a fiber for each thread of a block.

// The fortified `longjmp` refuses to change stacks.
#undef _FORTIFY_SOURCE

#include <dlfcn.h>
#include <setjmp.h>
#include <signal.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <limits>
#include <sstream>

#include "stand_in.h"

struct CUfunc_st {
    CUcontext context;
    std::string source, name, id;
    // Whether a real NVRTC compiled it. Such a kernel is launched, and does nothing.
    bool is_real;
    unsigned most_threads = 1024;
    std::vector<bool> is_pointer = {};
    void (*run)(const uint64_t* arguments) = nullptr;
    void (*spoil_shared)() = nullptr;
};

struct CUmod_st {
    CUcontext context;
    std::string image;
    bool is_real;
};

struct Index {
    unsigned x;
};

extern "C" {
Index threadIdx, blockIdx;
}

namespace {

// Undefined behaviour traps, and each access through a pointer goes to the hooks in memory.cpp.
const std::string compiler =
    "g++ -w -pipe -fPIC -shared -nostdlib -fno-exceptions -fno-asynchronous-unwind-tables -ffp-contract=off "
    "-fsanitize=kernel-address,bounds,shift-exponent,signed-integer-overflow,integer-divide-by-zero,float-cast-overflow "
    "-fsanitize-undefined-trap-on-error --param asan-instrumentation-with-call-threshold=0 --param asan-stack=0 "
    "--param asan-globals=0";

// What NVRTC knows without a header. Shared arrays are all that a library of kernels leaves uninitialised.
const std::string prelude = R"(
#define __global__
#define __device__
#define __launch_bounds__(threads)
#define __shared__ static
#define __uint_as_float(x) __builtin_bit_cast(float, x)
#define __float_as_uint(x) __builtin_bit_cast(unsigned, x)
#define __longlong_as_double(x) __builtin_bit_cast(double, x)
#define __double_as_longlong(x) __builtin_bit_cast(long long, x)
#define __umulhi(a, b) (unsigned)((unsigned long long)(a) * (b) >> 32)
#define __log2f log2f
#define __cvta_generic_to_shared(pointer) ((char*)(pointer) - __bss_start)
#define __cvta_generic_to_global(pointer) (unsigned long long)(pointer)
#define __shfl_xor_sync(mask, x, distance) \
    __builtin_bit_cast(decltype(x), shuffle(mask, __builtin_bit_cast(unsigned, x), distance))
#define FLOATS(name, ...) float name##f(__VA_ARGS__(float)); double name(__VA_ARGS__(double));
#define ONE(T) T
#define TWO(T) T, T
#define THREE(T) T, T, T
#define TRUNCATE(T, name) T __float2##name##_rz(float), __double2##name##_rz(double);
extern "C" {
struct Index { unsigned x; };
extern Index threadIdx, blockIdx;
FLOATS(fabs, ONE) FLOATS(sqrt, ONE) FLOATS(floor, ONE) FLOATS(rint, ONE) FLOATS(log2, ONE)
FLOATS(fmin, TWO) FLOATS(fmax, TWO) FLOATS(fma, THREE)
TRUNCATE(int, int) TRUNCATE(unsigned, uint) TRUNCATE(long long, ll) TRUNCATE(unsigned long long, ull)
void __syncthreads();
unsigned shuffle(unsigned mask, unsigned x, int distance);
int atomicMax(int*, int);
void ptx(const char* text, unsigned long long* registers, char* shared, unsigned thread);
extern char __bss_start[] __attribute__((visibility("hidden"))), _end[] __attribute__((visibility("hidden")));
void spoil_shared() { __builtin_memset(__bss_start, 0xff, _end - __bss_start); }
}
)";

auto& unbuilt = *new std::vector<CUfunction>;

std::filesystem::path library_of(const std::string& id) {
    const char* folder = std::getenv("STAND_IN_KERNELS");
    REQUIRE(folder);
    return std::filesystem::absolute(folder) / (id + ".so");
}

// The kernel under a name of its own, and a function that calls it with an array of arguments.
std::string wrapped(const CUfunc_st& kernel) {
    std::string arguments;
    size_t start = kernel.source.find(kernel.name + "(") + kernel.name.size() + 1;
    std::istringstream declarations(kernel.source.substr(start));
    for (size_t at = 0; at < kernel.is_pointer.size(); at++) {
        std::string declaration;
        std::getline(declarations, declaration, ',');
        std::string cast = kernel.is_pointer[at] ? "(" + declaration.substr(0, declaration.find('*')) + "*)" : "";
        arguments += (at ? ", " : "") + cast + "all.words[" + std::to_string(at) + "]";
    }
    std::string size = std::to_string(kernel.is_pointer.size() + 1);
    return "namespace of_" + kernel.id + " {\n#define " + kernel.name + " " + kernel.id + "_kernel\n" +
           without_assembly(kernel.source) + "struct All { unsigned long long words[" + size + "]; };\nextern \"C\" void " + kernel.id +
           "(const All* given) { All all = *given; " + kernel.name + "(" + arguments + "); }\n#undef " + kernel.name +
           "\n}\n";
}

// Builds all that are waiting and not on disk in one call of the compiler, whose start is most of the cost.
void build() {
    namespace fs = std::filesystem;
    std::string source = prelude;
    std::vector<std::string> ids;
    for (CUfunction kernel : unbuilt) {
        if (!fs::exists(library_of(kernel->id)) && !std::count(ids.begin(), ids.end(), kernel->id)) {
            ids.push_back(kernel->id);
            source += wrapped(*kernel);
        }
    }
    if (!ids.empty()) {
        auto draft = library_of("draft-" + std::to_string(getpid()));
        fs::create_directories(draft.parent_path());
        // Only tiled products run long enough to repay optimising. A higher level could copy a barrier to two places.
        bool is_tiled = source.find("__shared__", prelude.size()) != source.npos && source.find("fma", prelude.size()) != source.npos;
        FILE* input = popen((compiler + (is_tiled ? " -Og -march=native" : " -O0") + " -x c++ - -o '" + draft.string() + "'").c_str(), "w");
        REQUIRE(input && std::fputs(source.c_str(), input) >= 0 && pclose(input) == 0);
        std::error_code built_meanwhile;
        for (auto& id : ids) fs::create_hard_link(draft, library_of(id), built_meanwhile);
        fs::remove(draft);
    }
    // The kernels call back into this library, and through it into the C library's mathematics.
    REQUIRE(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL));
    for (CUfunction kernel : unbuilt) {
        void* library = dlopen(library_of(kernel->id).c_str(), RTLD_NOW);
        if (!library) misuse(kernel->name, dlerror());
        kernel->run = reinterpret_cast<decltype(kernel->run)>(dlsym(library, kernel->id.c_str()));
        kernel->spoil_shared = reinterpret_cast<void (*)()>(dlsym(library, "spoil_shared"));
    }
    unbuilt.clear();
}

enum class State { ready, at_barrier, in_warp_instruction, ended };

struct Fiber {
    jmp_buf resume;
    bool exists;
    State state;
    // Where in the kernel it waits, and what its warp is to do there.
    void* place;
    void (*work)(void* const* operands);
    void* operands;
};

Fiber fibers[1024];
jmp_buf scheduler;
CUfunction running;
const uint64_t* running_arguments;

void pause_fiber(State state, void* place) {
    Fiber& fiber = fibers[threadIdx.x];
    fiber.state = state;
    fiber.place = place;
    if (!_setjmp(fiber.resume)) _longjmp(scheduler, 1);
}

void fiber_main() {
    for (;;) {
        running->run(running_arguments);
        if (has_copies_under_way(threadIdx.x)) misuse(running->name, "it ends with copies under way");
        pause_fiber(State::ended, nullptr);
    }
}

// Runs a thread until it pauses. `setcontext` makes a system call, so it only starts a fiber.
__attribute__((noinline)) void resume_fiber(unsigned thread) {
    threadIdx.x = thread;
    if (_setjmp(scheduler)) return;
    Fiber& fiber = fibers[threadIdx.x];
    if (fiber.exists) _longjmp(fiber.resume, 1);
    fiber.exists = true;
    static ucontext_t start;
    getcontext(&start);
    start.uc_stack.ss_size = 1 << 20;
    start.uc_stack.ss_sp = std::malloc(start.uc_stack.ss_size);
    makecontext(&start, fiber_main, 0);
    setcontext(&start);
}

// Whether the fibers wait in this state. If one does, all must, at the same place.
bool all_wait(Fiber* first, Fiber* end, State state) {
    auto waits = [&](Fiber& fiber) { return fiber.state == state; };
    if (std::none_of(first, end, waits)) return false;
    if (!std::all_of(first, end, [&](Fiber& fiber) { return waits(fiber) && fiber.place == first->place; })) {
        misuse(running->name, "only some threads reach a barrier or an instruction of their warp");
    }
    std::for_each(first, end, [](Fiber& fiber) { fiber.state = State::ready; });
    return true;
}

// Each warp runs as far ahead of the others as it may, first to last or last to first, to expose a missing barrier.
void run_block(unsigned threads, bool backwards) {
    auto in_order = [&](unsigned at, unsigned count) { return backwards ? count - 1 - at : at; };
    unsigned warps = (threads + 31) / 32;
    do {
        for (unsigned turn = 0; turn < warps; turn++) {
            unsigned first = 32 * in_order(turn, warps), lanes = std::min(32u, threads - first);
            for (Fiber* warp = fibers + first;;) {
                for (unsigned lane = 0; lane < lanes; lane++) resume_fiber(first + in_order(lane, lanes));
                if (!all_wait(warp, warp + lanes, State::in_warp_instruction)) break;
                REQUIRE(lanes == 32);
                void* operands[32];
                for (unsigned lane = 0; lane < lanes; lane++) operands[lane] = warp[lane].operands;
                warp->work(operands);
            }
        }
    } while (all_wait(fibers, fibers + threads, State::at_barrier));
}

void report_trap(int) {
    misuse(running ? running->name : "the host", "an overflow, a division by zero or an index past a shared array");
}

void run_grid(CUfunction kernel, unsigned blocks, unsigned threads, const std::vector<uint64_t>& arguments) {
    std::vector<CUdeviceptr> buffers;
    for (size_t at = 0; at < kernel->is_pointer.size(); at++) {
        if (kernel->is_pointer[at]) buffers.push_back(arguments[at]);
    }
    allow(kernel->name, buffers);
    if (!kernel->run) build();
    static const bool traps_are_reported [[maybe_unused]] = (signal(SIGILL, report_trap), signal(SIGTRAP, report_trap));
    static bool backwards;
    backwards = !backwards;
    running = kernel;
    running_arguments = arguments.data();
    kernel->spoil_shared();
    for (unsigned block = 0; block < blocks; block++) {
        blockIdx.x = backwards ? blocks - 1 - block : block;
        run_block(threads, backwards);
    }
    running = nullptr;
}

struct Shuffle {
    unsigned given, distance, got;
};

void exchange(void* const* lanes) {
    for (unsigned lane = 0; lane < 32; lane++) {
        auto own = static_cast<Shuffle*>(lanes[lane]);
        REQUIRE(own->distance < 32);
        own->got = static_cast<Shuffle*>(lanes[lane ^ own->distance])->given;
    }
}

template <class Integer>
Integer truncated(double x) {
    using Limits = std::numeric_limits<Integer>;
    return std::isnan(x) ? 0 : x <= double(Limits::min()) ? Limits::min() : x >= double(Limits::max()) ? Limits::max() : Integer(x);
}

}  // namespace

void with_whole_warp(void (*work)(void* const* operands), void* operands, void* place) {
    fibers[threadIdx.x].work = work;
    fibers[threadIdx.x].operands = operands;
    pause_fiber(State::in_warp_instruction, place);
}

extern "C" {

void __syncthreads() { pause_fiber(State::at_barrier, __builtin_return_address(0)); }

unsigned shuffle(unsigned mask, unsigned x, int distance) {
    REQUIRE(mask == ~0u);
    Shuffle own{x, unsigned(distance), 0};
    with_whole_warp(exchange, &own, __builtin_return_address(0));
    return own.got;
}

int atomicMax(int* cell, int least) {
    end_of_allocation(CUdeviceptr(cell), sizeof *cell);
    int old = *cell;
    *cell = std::max(old, least);
    return old;
}

#define TRUNCATE(Integer, name)                                           \
    Integer __float2##name##_rz(float x) { return truncated<Integer>(x); } \
    Integer __double2##name##_rz(double x) { return truncated<Integer>(x); }
TRUNCATE(int, int)
TRUNCATE(unsigned, uint)
TRUNCATE(long long, ll)
TRUNCATE(unsigned long long, ull)

}  // extern "C"

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    std::lock_guard lock(calling);
    auto bytes = static_cast<const char*>(image);
    if (std::strncmp(bytes, "\177ELF", 4) == 0) {
        // The names of symbols come before the table of sections.
        uint16_t machine;
        uint64_t sections;
        std::memcpy(&machine, bytes + 18, sizeof machine);
        std::memcpy(&sections, bytes + 40, sizeof sections);
        REQUIRE(machine == 190);
        count("real_cubin");
        *module = new CUmod_st{current_context(), {bytes, sections}, true};
    } else {
        *module = new CUmod_st{current_context(), bytes, std::string(bytes).rfind(image_mark, 0) != 0};
        if ((*module)->is_real) {
            REQUIRE((*module)->image.find(".target sm_") != std::string::npos);
            count("real_ptx");
        }
    }
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    std::lock_guard lock(calling);
    const std::string& image = module->image;
    REQUIRE(module->context == current_context() && image.find(name) != std::string::npos);
    std::string source = image.substr(image.find('\n') + 1);
    std::string id = "k" + std::to_string(std::hash<std::string>()(compiler + prelude + source));
    CUfunction kernel = *function = new CUfunc_st{module->context, source, name, id, module->is_real};
    if (kernel->is_real) return CUDA_SUCCESS;

    std::string bounds = "extern \"C\" __global__ void __launch_bounds__(";
    size_t head = source.find(bounds), start = source.find(kernel->name + "(", head);
    REQUIRE(head != std::string::npos && start != std::string::npos);
    kernel->most_threads = std::stoi(source.substr(head + bounds.size(), 8));
    start += kernel->name.size() + 1;
    std::istringstream declarations(source.substr(start, source.find(')', start) - start));
    size_t argument_bytes = 0;
    for (std::string declaration; std::getline(declarations, declaration, ',');) {
        kernel->is_pointer.push_back(declaration.find('*') != std::string::npos);
        argument_bytes += kernel->is_pointer.back() ? 8 : 4;
    }
    REQUIRE(argument_bytes <= 4096);
    unbuilt.push_back(kernel);
    return CUDA_SUCCESS;
}

Work launch_of(const CUDA_KERNEL_NODE_PARAMS& launch) {
    CUfunction kernel = launch.func;
    unsigned blocks = launch.gridDimX, threads = launch.blockDimX;
    REQUIRE(kernel && kernel->context == current_context() && !launch.kern && !launch.extra);
    REQUIRE(blocks >= 1 && blocks <= 0x7fffffff && launch.gridDimY == 1 && launch.gridDimZ == 1);
    REQUIRE(threads >= 1 && threads <= std::min(kernel->most_threads, 1024u));
    REQUIRE(launch.blockDimY == 1 && launch.blockDimZ == 1 && launch.sharedMemBytes == 0);
    if (kernel->is_real) return [] {};
    std::vector<uint64_t> arguments(kernel->is_pointer.size() + 1);
    for (size_t at = 0; at < kernel->is_pointer.size(); at++) {
        std::memcpy(&arguments[at], launch.kernelParams[at], kernel->is_pointer[at] ? 8 : 4);
    }
    return [=] { run_grid(kernel, blocks, threads, arguments); };
}
