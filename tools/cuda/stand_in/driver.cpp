// Cards, contexts, streams, events and graphs.

#include <deque>
#include <fstream>
#include <map>
#include <memory>
#include <set>

#include "stand_in.h"

struct CUctx_st {};

struct CUgraphNode_st {
    CUgraph graph;
    size_t position;
    bool is_child;
    std::vector<Work> work;
};

struct CUgraph_st {
    std::deque<CUgraphNode_st> nodes;
};

struct CUgraphExec_st {
    CUcontext context;
    CUgraph source;
    std::vector<std::vector<Work>> work;
};

struct CUstream_st {
    CUcontext context;
    std::deque<Work> waiting = {};
    size_t done = 0;
    CUgraph capture = nullptr;

    void run_until(size_t position) {
        for (; done < position; done++, waiting.pop_front()) waiting.front()();
    }
    size_t end() const { return done + waiting.size(); }
};

struct CUevent_st {
    CUstream stream = nullptr;
    size_t position = 0;
};

std::mutex& calling = *new std::mutex;

namespace {

bool started;
CUctx_st contexts[8];
thread_local CUcontext pushed[4];
thread_local size_t depth;
auto& graphs = *new std::set<const void*>;
auto& counts = *new std::map<std::string, long>;

bool is_card(CUdevice device) { return started && device >= 0 && device < setting("STAND_IN_CARDS", 2); }

__attribute__((destructor)) void write_counts() {
    if (const char* path = std::getenv("STAND_IN_COUNTS")) {
        std::ofstream file(path);
        for (auto& [event, times] : counts) file << event << ' ' << times << '\n';
    }
}

CUgraph new_graph() {
    auto graph = new CUgraph_st;
    graphs.insert(graph);
    return graph;
}

CUgraphNode append(CUgraph graph, bool is_child, std::vector<Work> work) {
    graph->nodes.push_back({graph, graph->nodes.size(), is_child, std::move(work)});
    return &graph->nodes.back();
}

// Nodes that do not wait for the one before would run in any order.
void require_chain(CUgraph graph, const CUgraphNode* after, size_t count) {
    REQUIRE(graphs.count(graph));
    REQUIRE(graph->nodes.empty() ? count == 0 : count == 1 && *after == &graph->nodes.back());
}

std::vector<Work> work_of(CUgraph child) {
    REQUIRE(graphs.count(child));
    std::vector<Work> work;
    for (auto& node : child->nodes) work.insert(work.end(), node.work.begin(), node.work.end());
    return work;
}

std::vector<Work>& work_at(CUgraphExec executable, CUgraphNode node, bool is_child) {
    REQUIRE(graphs.count(executable) && graphs.count(executable->source));
    REQUIRE(node->graph == executable->source && node->is_child == is_child);
    return executable->work[node->position];
}

}  // namespace

void count(const std::string& event) { counts[event]++; }

CUcontext current_context() {
    REQUIRE(depth > 0);
    return pushed[depth - 1];
}

void enqueue(CUstream stream, Work work) {
    REQUIRE(stream && stream->context == current_context());
    if (stream->capture) {
        append(stream->capture, false, {std::move(work)});
        return;
    }
    stream->waiting.push_back(std::move(work));
    if (stream->waiting.size() > 1024) stream->run_until(stream->done + 1);
}

CUresult cuGetErrorString(CUresult error, const char** text) {
    *text = error == CUDA_ERROR_OUT_OF_MEMORY                ? "out of memory"
            : error == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED ? "operation not permitted when stream is capturing"
                                                             : nullptr;
    return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuInit(unsigned flags) {
    REQUIRE(flags == 0);
    started = setting("STAND_IN_CARDS", 2) > 0;
    return started ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

// A real NVRTC asks for this, to keep its results in the driver's cache.
CUresult cuGetExportTable(const void** table, const CUuuid*) {
    *table = nullptr;
    return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuDriverGetVersion(int* version) {
    *version = setting("STAND_IN_VERSION", 13000);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* cards) {
    REQUIRE(started);
    *cards = setting("STAND_IN_CARDS", 2);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    REQUIRE(is_card(ordinal));
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int len, CUdevice device) {
    REQUIRE(is_card(device));
    std::snprintf(name, len, "CUDA stand-in %d", device);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    REQUIRE(is_card(device));
    int capability = setting("STAND_IN_CAPABILITY", 90);
    *value = std::map<CUdevice_attribute, int>{
        {CU_DEVICE_ATTRIBUTE_INTEGRATED, 0},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, capability / 10},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, capability % 10},
    }.at(attribute);
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
    REQUIRE(is_card(device));
    *bytes = total_memory();
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    REQUIRE(is_card(device) && size_t(device) < std::size(contexts));
    *context = &contexts[device];
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    REQUIRE(context && depth < std::size(pushed));
    pushed[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
    *context = current_context();
    depth--;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
    REQUIRE(flags == CU_STREAM_NON_BLOCKING);
    *stream = new CUstream_st{current_context()};
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    std::lock_guard lock(calling);
    REQUIRE(stream->context == current_context() && !stream->capture);
    count("wait");
    stream->run_until(stream->end());
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    std::lock_guard lock(calling);
    REQUIRE(stream->context == current_context() && !stream->capture && mode == CU_STREAM_CAPTURE_MODE_RELAXED);
    if (setting("STAND_IN_REFUSE", 0) == 1) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    stream->capture = new_graph();
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
    std::lock_guard lock(calling);
    REQUIRE(stream->capture);
    *graph = stream->capture;
    stream->capture = nullptr;
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
    REQUIRE(current_context() && flags == CU_EVENT_DISABLE_TIMING);
    *event = new CUevent_st;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    std::lock_guard lock(calling);
    REQUIRE(stream->context == current_context() && !stream->capture);
    *event = {stream, stream->end()};
    return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
    std::lock_guard lock(calling);
    count("wait");
    if (event->stream) event->stream->run_until(event->position);
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void** arguments,
                        void** extra) {
    std::lock_guard lock(calling);
    count("launch");
    enqueue(stream, launch_of({function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, arguments,
                               extra, nullptr, nullptr}));
    return CUDA_SUCCESS;
}

CUresult cuGraphCreate(CUgraph* graph, unsigned flags) {
    std::lock_guard lock(calling);
    REQUIRE(flags == 0);
    *graph = new_graph();
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
    std::lock_guard lock(calling);
    REQUIRE(graphs.erase(graph));
    delete graph;
    return CUDA_SUCCESS;
}

CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS* launch) {
    std::lock_guard lock(calling);
    require_chain(graph, after, count);
    *node = append(graph, false, {launch_of(*launch)});
    return CUDA_SUCCESS;
}

CUresult cuGraphAddChildGraphNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after, size_t count,
                                  CUgraph child) {
    std::lock_guard lock(calling);
    require_chain(graph, after, count);
    *node = append(graph, true, work_of(child));
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long flags) {
    std::lock_guard lock(calling);
    REQUIRE(graphs.count(graph) && flags == 0);
    count("graph_built");
    graphs.insert(*executable = new CUgraphExec_st{current_context(), graph, {}});
    for (auto& node : graph->nodes) (*executable)->work.push_back(node.work);
    return CUDA_SUCCESS;
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec executable, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS* launch) {
    std::lock_guard lock(calling);
    count("node_updated");
    work_at(executable, node, false) = {launch_of(*launch)};
    return CUDA_SUCCESS;
}

CUresult cuGraphExecChildGraphNodeSetParams(CUgraphExec executable, CUgraphNode node, CUgraph child) {
    std::lock_guard lock(calling);
    auto &work = work_at(executable, node, true), next = work_of(child);
    if (next.size() != work.size() || setting("STAND_IN_REFUSE", 0) == 2) return CUDA_ERROR_INVALID_VALUE;
    count("node_updated");
    work = next;
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    std::lock_guard lock(calling);
    REQUIRE(graphs.count(executable) && executable->context == current_context());
    count("graph_launched");
    for (auto& node : executable->work) {
        for (auto& work : node) enqueue(stream, work);
    }
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    std::lock_guard lock(calling);
    REQUIRE(graphs.erase(executable));
    delete executable;
    return CUDA_SUCCESS;
}
