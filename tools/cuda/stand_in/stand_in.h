// A stand-in for NVIDIA's driver, NVRTC and cuBLASLt that runs on the CPU, for testing the CUDA runtime unmodified.
//
// A call that breaks a documented rule ends the process, so that the caller cannot swallow the error. Work is put off
// for as long as the rules allow, so a missing wait shows as wrong values. These variables set the scene:
//
//   STAND_IN_KERNELS     the folder for built kernels (required)
//   STAND_IN_VERSION     the driver's CUDA version, as 13000
//   STAND_IN_CARDS       how many cards there are
//   STAND_IN_CAPABILITY  their compute capability, as 90
//   STAND_IN_MEMORY      their memory in MiB, all together
//   STAND_IN_OVERCOMMIT  1 to hand out more than that, as Windows does
//   STAND_IN_REFUSE      1 to refuse stream capture, 2 updates of child graphs, 3 products that are not aligned to 16
//                        bytes, 4 all products
//   STAND_IN_SPOIL       1 for tensor cores that mix up two terms, 2 for a conversion to bf16 that does not round
//   STAND_IN_COUNTS      a file that gets how often each counted thing happened, at exit
#pragma once

#include <cuda.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

[[noreturn]] inline void misuse(const std::string& where, const std::string& what) {
    std::fprintf(stderr, "CUDA stand-in: %s: %s\n", where.c_str(), what.c_str());
    std::abort();
}

#define REQUIRE(condition) ((condition) ? void() : misuse(__func__, "it is required that " #condition))

inline long setting(const char* name, long otherwise) {
    const char* value = std::getenv(name);
    return value ? std::atol(value) : otherwise;
}

// What the stand-in's NVRTC puts before a source, which it hands on as the image.
inline const std::string image_mark = "// image for ";

// driver.cpp

using Work = std::function<void()>;

// Held during every call.
extern std::mutex& calling;

// The context that is current on this thread. There must be one.
CUcontext current_context();

// Puts work on a stream of the current context, or into the graph that it is capturing.
void enqueue(CUstream stream, Work work);

void count(const std::string& event);

// memory.cpp

// The end of the live allocation that holds `bytes` from `start`. There must be one.
CUdeviceptr end_of_allocation(CUdeviceptr start, size_t bytes);

// Lets the kernel that runs next touch these buffers only, each up to the end of its allocation.
void allow(const std::string& kernel, const std::vector<CUdeviceptr>& buffers);

// Checks an access of 16 bytes by the kernel that runs.
void check_wide_access(CUdeviceptr address);

size_t total_memory();

// kernels.cpp

// A launch, with its arguments copied.
Work launch_of(const CUDA_KERNEL_NODE_PARAMS& launch);

// Waits until all 32 threads of the warp are at this `place`. Then `work` gets the `operands` of each.
void with_whole_warp(void (*work)(void* const* operands), void* operands, void* place);

// ptx.cpp

// A kernel's source with each `asm` statement, which ends its line, as a call.
std::string without_assembly(const std::string& source);

bool has_copies_under_way(unsigned thread);
