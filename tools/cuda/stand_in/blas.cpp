// cuBLASLt's column-major product, computed plainly.
//
// The numbers are those of cublasLt.h, which comes only with half a gigabyte of libraries.

#include <algorithm>
#include <cmath>

#include "stand_in.h"

namespace {

enum Status { success = 0, not_supported = 15 };
enum Type { f32 = 0, f64 = 1, f16 = 2, bf16 = 14 };
enum Compute { compute_f32 = 68, compute_f64 = 70, compute_tf32 = 77 };
enum Epilogue { plain = 1, with_bias = 4 };

size_t size_of(Type type) { return type == f64 ? 8 : type == f32 ? 4 : 2; }

template <class To, class From>
To bit_cast(From from) { return __builtin_bit_cast(To, from); }

// `x` without its last `dropped` bits, rounded to even.
float shortened(float x, int dropped) {
    uint32_t bits = bit_cast<uint32_t>(x), half = 1u << (dropped - 1);
    return std::isnan(x) ? NAN : bit_cast<float>((bits + half - 1 + (bits >> dropped & 1)) >> dropped << dropped);
}

double load(Type type, CUdeviceptr start, size_t at) {
    switch (type) {
        case f64: return reinterpret_cast<double*>(start)[at];
        case f32: return reinterpret_cast<float*>(start)[at];
        case f16: return reinterpret_cast<_Float16*>(start)[at];
        default: return bit_cast<float>(uint32_t(reinterpret_cast<uint16_t*>(start)[at]) << 16);
    }
}

void store(Type type, CUdeviceptr start, size_t at, double x) {
    switch (type) {
        case f64: reinterpret_cast<double*>(start)[at] = x; break;
        case f32: reinterpret_cast<float*>(start)[at] = x; break;
        case f16: reinterpret_cast<_Float16*>(start)[at] = _Float16(float(x)); break;
        default: reinterpret_cast<uint16_t*>(start)[at] = bit_cast<uint32_t>(shortened(x, 16)) >> 16;
    }
}

template <class T>
Status assign(T& attribute, const void* value, size_t bytes) {
    REQUIRE(bytes == sizeof attribute);
    std::memcpy(&attribute, value, bytes);
    return success;
}

template <class T>
Status destroy(T* object) {
    REQUIRE(object);
    delete object;
    return success;
}

}  // namespace

struct Operation {
    Compute compute;
    int32_t transposed[2] = {};
    uint32_t epilogue = plain;
    CUdeviceptr bias = 0;
};

struct Layout {
    Type type;
    uint64_t rows, columns;
    int64_t leading, batch_stride = 0;
    int32_t batches = 1;

    bool operator==(const Layout&) const = default;
    size_t at(size_t batch, size_t row, size_t column) const { return batch * batch_stride + column * leading + row; }
    size_t bytes() const { return (at(batches - 1, rows - 1, columns - 1) + 1) * size_of(type); }
};

// It is also the algorithm, which needs all that it was allowed.
struct Preference {
    uint64_t workspace = 0;
    uint32_t reductions = 7;
    uint32_t alignments[4] = {256, 256, 256, 256};
};

struct Heuristic {
    union {
        Preference algorithm;
        uint64_t words[8];
    };
    size_t workspace;
    Status state;
    float waves;
    int reserved[4];
};

namespace {

Status check(CUcontext handle, const Operation& operation, const Layout& a, const Layout& b, const Layout& c,
             const Layout& d) {
    auto [a_transposed, b_transposed] = operation.transposed;
    REQUIRE(handle == current_context() && c == d && a.batches == d.batches && b.batches == d.batches);
    REQUIRE((a_transposed == 0 || a_transposed == 1) && (b_transposed == 0 || b_transposed == 1));
    REQUIRE((a_transposed ? a.columns : a.rows) == d.rows && (b_transposed ? b.rows : b.columns) == d.columns);
    REQUIRE((a_transposed ? a.rows : a.columns) == (b_transposed ? b.columns : b.rows));
    REQUIRE(a.batch_stride >= 0 && b.batch_stride >= 0 && d.batch_stride >= (d.batches > 1) && d.batches <= 65535);
    REQUIRE(a.type == b.type && (d.type == a.type || (d.type == f32 && size_of(a.type) == 2)));
    REQUIRE((operation.compute == compute_f64) == (a.type == f64) && (operation.compute != compute_tf32 || a.type == f32));
    REQUIRE(operation.epilogue == plain || (operation.epilogue == with_bias && operation.bias && operation.bias % 16 == 0));
    // Some combinations of types have no epilogue, which only the heuristic tells.
    return operation.epilogue == with_bias && a.type == f64 ? not_supported : success;
}

// Whether every column of a matrix at an address of this alignment has it too.
bool keeps(const Layout& layout, uint32_t alignment) {
    return (layout.leading | layout.batch_stride) * size_of(layout.type) % alignment == 0;
}

// The manual's conditions for the fastest kernels on tensor cores.
bool suits_tensor_cores(const Preference& algorithm, std::initializer_list<Layout> layouts) {
    return std::ranges::all_of(algorithm.alignments, [](uint32_t alignment) { return alignment >= 16; }) &&
           std::ranges::all_of(layouts, [](const Layout& layout) { return layout.rows * size_of(layout.type) % 16 == 0; });
}

// The `addend` is laid out as D, or is 0.
void multiply(const Operation& operation, const Layout (&layouts)[3], const CUdeviceptr (&starts)[3], CUdeviceptr addend) {
    auto& d = layouts[2];
    for (int which = 0; which < 3; which++) end_of_allocation(starts[which], layouts[which].bytes());
    if (operation.epilogue == with_bias) end_of_allocation(operation.bias, d.rows * size_of(d.type));
    if (addend) end_of_allocation(addend, d.bytes());
    auto factor = [&](int which, size_t batch, size_t row, size_t column) {
        if (operation.transposed[which]) std::swap(row, column);
        double x = load(layouts[which].type, starts[which], layouts[which].at(batch, row, column));
        return operation.compute == compute_tf32 ? shortened(x, 13) : x;
    };
    size_t depth = operation.transposed[0] ? layouts[0].rows : layouts[0].columns;
    for (int32_t batch = 0; batch < d.batches; batch++) {
        for (size_t column = 0; column < d.columns; column++) {
            for (size_t row = 0; row < d.rows; row++) {
                double sum = operation.epilogue == with_bias ? load(d.type, operation.bias, row) : 0;
                if (addend) sum += load(d.type, addend, d.at(batch, row, column));
                for (size_t k = 0; k < depth; k++) sum += factor(0, batch, row, k) * factor(1, batch, k, column);
                store(d.type, starts[2], d.at(batch, row, column), sum);
            }
        }
    }
}

}  // namespace

extern "C" {

const char* cublasLtGetStatusString(Status) { return "the requested functionality is not supported"; }

Status cublasLtCreate(CUcontext* handle) {
    *handle = current_context();
    return success;
}

Status cublasLtMatmulDescCreate(Operation** operation, Compute compute, Type scale) {
    REQUIRE(compute == compute_f64 ? scale == f64 : (compute == compute_f32 || compute == compute_tf32) && scale == f32);
    *operation = new Operation{compute};
    return success;
}

Status cublasLtMatmulDescSetAttribute(Operation* operation, int attribute, const void* value, size_t bytes) {
    if (attribute == 3 || attribute == 4) return assign(operation->transposed[attribute - 3], value, bytes);
    REQUIRE(attribute == 7 || attribute == 8);
    return attribute == 7 ? assign(operation->epilogue, value, bytes) : assign(operation->bias, value, bytes);
}

Status cublasLtMatrixLayoutCreate(Layout** layout, Type type, uint64_t rows, uint64_t columns, int64_t leading) {
    REQUIRE(type == f32 || type == f64 || type == f16 || type == bf16);
    REQUIRE(rows > 0 && columns > 0 && leading >= int64_t(rows));
    *layout = new Layout{type, rows, columns, leading};
    return success;
}

Status cublasLtMatrixLayoutSetAttribute(Layout* layout, int attribute, const void* value, size_t bytes) {
    REQUIRE(attribute == 5 || attribute == 6);
    return attribute == 5 ? assign(layout->batches, value, bytes) : assign(layout->batch_stride, value, bytes);
}

Status cublasLtMatmulPreferenceCreate(Preference** preference) {
    *preference = new Preference;
    return success;
}

Status cublasLtMatmulPreferenceSetAttribute(Preference* preference, int attribute, const void* value, size_t bytes) {
    if (attribute >= 5 && attribute <= 8) return assign(preference->alignments[attribute - 5], value, bytes);
    REQUIRE(attribute == 1 || attribute == 3);
    return attribute == 1 ? assign(preference->workspace, value, bytes) : assign(preference->reductions, value, bytes);
}

Status cublasLtMatmulDescDestroy(Operation* operation) { return destroy(operation); }
Status cublasLtMatrixLayoutDestroy(Layout* layout) { return destroy(layout); }
Status cublasLtMatmulPreferenceDestroy(Preference* preference) { return destroy(preference); }

Status cublasLtMatmulAlgoGetHeuristic(CUcontext handle, Operation* operation, Layout* a, Layout* b, Layout* c,
                                      Layout* d, Preference* preference, int wanted, Heuristic* results, int* found) {
    REQUIRE(wanted > 0);
    if (Status status = check(handle, *operation, *a, *b, *c, *d)) return status;
    auto [a_alignment, b_alignment, c_alignment, d_alignment] = preference->alignments;
    REQUIRE(keeps(*a, a_alignment) && keeps(*b, b_alignment) && keeps(*c, c_alignment) && keeps(*d, d_alignment));
    long refuses = setting("STAND_IN_REFUSE", 0);
    if (refuses == 4 || (refuses == 3 && !suits_tensor_cores(*preference, {*a, *b, *d}))) return not_supported;
    results->algorithm = *preference;
    results->workspace = preference->workspace;
    results->state = success;
    *found = 1;
    return success;
}

Status cublasLtMatmul(CUcontext handle, Operation* operation, const void* alpha, CUdeviceptr a, Layout* a_layout,
                      CUdeviceptr b, Layout* b_layout, const void* beta, CUdeviceptr c, Layout* c_layout, CUdeviceptr d,
                      Layout* d_layout, const Preference* algorithm, CUdeviceptr workspace, size_t workspace_bytes,
                      CUstream stream) {
    std::lock_guard lock(calling);
    REQUIRE(check(handle, *operation, *a_layout, *b_layout, *c_layout, *d_layout) == success);
    Type scale = operation->compute == compute_f64 ? f64 : f32;
    double factor_of_c = load(scale, CUdeviceptr(beta), 0);
    REQUIRE(load(scale, CUdeviceptr(alpha), 0) == 1 && (factor_of_c == 0 || factor_of_c == 1));
    auto [a_alignment, b_alignment, c_alignment, d_alignment] = algorithm->alignments;
    REQUIRE(a % a_alignment == 0 && b % b_alignment == 0 && c % c_alignment == 0 && d % d_alignment == 0);
    REQUIRE(workspace % 256 == 0 && workspace_bytes >= algorithm->workspace);
    end_of_allocation(workspace, workspace_bytes);
    count(operation->compute == compute_tf32 ? "product_tf32" : "product");
    if (factor_of_c == 1) count("product_adding");
    enqueue(stream, [=, operation = *operation, first = *a_layout, second = *b_layout, result = *d_layout] {
        multiply(operation, {first, second, result}, {a, b, d}, factor_of_c == 1 ? c : 0);
    });
    return success;
}

}  // extern "C"
