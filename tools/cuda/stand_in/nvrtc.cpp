// An NVRTC whose image is the source itself, which the stand-in's driver builds.

#include <nvrtc.h>

#include <algorithm>
#include <set>

#include "stand_in.h"

struct _nvrtcProgram {
    std::string source, image = {};
    bool is_native = false;
};

namespace {

const std::vector<int> architectures = {75, 80, 86, 89, 90};

nvrtcResult measure(const std::string& text, size_t* bytes) {
    *bytes = text.size() + 1;
    return NVRTC_SUCCESS;
}

nvrtcResult fetch(const std::string& text, char* bytes) {
    std::memcpy(bytes, text.c_str(), text.size() + 1);
    return NVRTC_SUCCESS;
}

const std::string& cubin_of(nvrtcProgram program) {
    REQUIRE(program->is_native);
    return program->image;
}

}  // namespace

const char* nvrtcGetErrorString(nvrtcResult) { return "NVRTC_ERROR"; }

// No release has this version, so a cache never mistakes these images for real ones.
nvrtcResult nvrtcVersion(int* major, int* minor) {
    *major = *minor = 0;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetNumSupportedArchs(int* count) {
    *count = architectures.size();
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int* supported) {
    std::copy(architectures.begin(), architectures.end(), supported);
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char*, int header_count,
                               const char* const*, const char* const*) {
    REQUIRE(header_count == 0 && !std::strstr(source, "#include"));
    *program = new _nvrtcProgram{source};
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* given) {
    std::set<std::string> options(given, given + count);
    // The host's build is exact, so NVRTC's has to be.
    REQUIRE(options.count("--fmad=false") && !options.count("--use_fast_math"));
    for (int architecture : architectures) {
        for (std::string kind : {"sm_", "compute_"}) {
            if (auto target = kind + std::to_string(architecture); options.count("--gpu-architecture=" + target)) {
                program->image = image_mark + target + "\n" + program->source;
                program->is_native = kind == "sm_";
            }
        }
    }
    return program->image.empty() ? NVRTC_ERROR_INVALID_OPTION : NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram, size_t* bytes) { return measure("", bytes); }
nvrtcResult nvrtcGetProgramLog(nvrtcProgram, char* log) { return fetch("", log); }
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* bytes) { return measure(cubin_of(program), bytes); }
nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* image) { return fetch(cubin_of(program), image); }
nvrtcResult nvrtcGetPTXSize(nvrtcProgram program, size_t* bytes) { return measure(program->image, bytes); }
nvrtcResult nvrtcGetPTX(nvrtcProgram program, char* image) { return fetch(program->image, image); }

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
    delete *program;
    *program = nullptr;
    return NVRTC_SUCCESS;
}
