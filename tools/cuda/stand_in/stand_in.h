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
//   STAND_IN_REFUSE      1 to refuse stream capture, 2 to refuse updates of child graphs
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

size_t total_memory();

// kernels.cpp

// A launch, with its arguments copied.
Work launch_of(const CUDA_KERNEL_NODE_PARAMS& launch);
