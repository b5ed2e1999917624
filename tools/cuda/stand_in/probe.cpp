// Runs its argument as the body of a kernel of 64 threads on a buffer `b0` of 64 words, to show that the stand-in's
// guards work.

#include "stand_in.h"

int main(int count, char** arguments) {
    REQUIRE(count == 2);
    std::string image = image_mark + "sm_90\nextern \"C\" __global__ void __launch_bounds__(64) probe(int* b0) {\n";
    image += std::string(arguments[1]) + "\n}\n";
    CUcontext context;
    CUstream stream;
    CUmodule module;
    CUfunction kernel;
    CUdeviceptr buffer;
    void* parameters[] = {&buffer};
    return cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxPushCurrent(context) ||
           cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING) || cuMemAlloc(&buffer, 64 * sizeof(int)) ||
           cuModuleLoadData(&module, image.c_str()) || cuModuleGetFunction(&kernel, module, "probe") ||
           cuLaunchKernel(kernel, 1, 1, 1, 64, 1, 1, 0, stream, parameters, nullptr) || cuStreamSynchronize(stream);
}
