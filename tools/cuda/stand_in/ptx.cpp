// The PTX instructions that kernels write by hand, read from their own text.
//
// The layouts are those of the PTX manual's "Matrix fragments for mma.m16n8k16 with floating point type", "... for
// mma.m16n8k8" and "Warp-level matrix load instruction: ldmatrix", in its terms: a lane is `4 * group + member`.

#include <algorithm>
#include <cmath>
#include <deque>
#include <unordered_map>

#include "stand_in.h"

namespace {

// An instruction's name, and for each of its operands the numbers of the registers in it, or a literal.
struct Instruction {
    std::string name;
    std::vector<std::vector<int>> operands;
};

const Instruction& parsed(const char* text) {
    static auto& known = *new std::unordered_map<const char*, Instruction>;
    auto [entry, is_new] = known.try_emplace(text);
    Instruction& instruction = entry->second;
    if (!is_new) return instruction;
    const char* at = text + std::strcspn(text, " ;");
    instruction.name.assign(text, at);
    for (bool in_braces = false; *at != ';'; at++) {
        REQUIRE(*at);
        if (*at == '{') instruction.operands.emplace_back();
        if (*at == '{' || *at == '}') in_braces = *at == '{';
        if (!std::isdigit(*at) || std::isdigit(at[-1])) continue;
        if (!in_braces) instruction.operands.emplace_back();
        instruction.operands.back().push_back(std::atoi(at));
    }
    bool is_old = instruction.name == "cvt.f32.f16" || instruction.name == "ex2.approx.ftz.f32";
    if (!is_old && setting("STAND_IN_CAPABILITY", 90) < 80) misuse(instruction.name, "it needs sm_80");
    return instruction;
}

void require_shape(const Instruction& instruction, std::initializer_list<size_t> sizes) {
    REQUIRE(std::ranges::equal(instruction.operands, sizes, {}, &std::vector<int>::size));
}

bool is_spoiled(long which) {
    static const long spoiled = setting("STAND_IN_SPOIL", 0);
    return spoiled == which;
}

float as_float(uint64_t bits) { return __builtin_bit_cast(float, uint32_t(bits)); }
uint32_t bits_of(float x) { return __builtin_bit_cast(uint32_t, x); }
float from_f16(uint64_t bits) { return __builtin_bit_cast(_Float16, uint16_t(bits)); }
float from_bf16(uint64_t bits) { return as_float(bits << 16); }
uint16_t to_f16(float x) { return std::isnan(x) ? 0x7fff : __builtin_bit_cast(uint16_t, _Float16(x)); }

uint16_t to_bf16(float x) {
    uint32_t bits = bits_of(x);
    return std::isnan(x) ? 0x7fff : (bits + (is_spoiled(2) ? 0 : 0x7fff + (bits >> 16 & 1))) >> 16;
}

// A warp's operands, and what the instruction that it waits in needs besides.
struct Call {
    const Instruction* instruction;
    uint64_t* registers;
    char* shared;

    uint64_t& at(int operand, int element = 0) const { return registers[instruction->operands[operand][element]]; }
};

const Call& call_of(void* const* lanes, int lane) { return *static_cast<const Call*>(lanes[lane]); }

char* in_shared(const Call& call, int operand) {
    char* address = call.shared + uint32_t(call.at(operand));
    if (uintptr_t(address) % 16) misuse(call.instruction->name, "a misaligned access");
    return address;
}

void load_matrices(void* const* lanes) {
    bool transposes = call_of(lanes, 0).instruction->name.find(".trans") != std::string::npos;
    uint16_t elements[4][8][8];
    for (int lane = 0; lane < 32; lane++) std::memcpy(elements[lane / 8][lane % 8], in_shared(call_of(lanes, lane), 1), 16);
    for (int lane = 0; lane < 32; lane++) {
        for (int matrix = 0; matrix < 4; matrix++) {
            int group = lane >> 2, first = lane % 4 * 2;
            auto element = [&](int at) -> uint32_t { return transposes ? elements[matrix][at][group] : elements[matrix][group][at]; };
            call_of(lanes, lane).at(0, matrix) = element(first) | element(first + 1) << 16;
        }
    }
}

void multiply_add(void* const* lanes) {
    count("mma");
    const std::string& name = call_of(lanes, 0).instruction->name;
    bool is_tf32 = name.find("tf32") != name.npos;
    auto widen = name.find("bf16") != name.npos ? from_bf16 : from_f16;
    float a[16][16] = {}, b[16][8] = {};
    for (int lane = 0; lane < 32; lane++) {
        const Call& call = call_of(lanes, lane);
        int group = lane >> 2, member = lane % 4;
        if (is_tf32) {
            auto cut = [&](int operand, int i) { return as_float(call.at(operand, i) & ~0x1fffu); };
            for (int i = 0; i < 4; i++) a[i == 0 || i == 2 ? group : group + 8][i < 2 ? member : member + 4] = cut(1, i);
            for (int i = 0; i < 2; i++) b[i == 0 ? member : member + 4][group] = cut(2, i);
            continue;
        }
        auto half = [&](int operand, int i) { return widen(call.at(operand, i / 2) >> (i % 2 * 16)); };
        for (int i = 0; i < 8; i++) {
            a[i < 2 || (4 <= i && i < 6) ? group : group + 8][member * 2 + (i & 1) + (i < 4 ? 0 : 8)] = half(1, i);
        }
        for (int i = 0; i < 4; i++) b[member * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = half(2, i);
    }
    if (is_spoiled(1)) std::swap(b[0], b[1]);
    for (int lane = 0; lane < 32; lane++) {
        const Call& call = call_of(lanes, lane);
        for (int i = 0; i < 4; i++) {
            int row = (lane >> 2) + (i < 2 ? 0 : 8), column = lane % 4 * 2 + (i & 1);
            double sum = as_float(call.at(3, i));
            for (int k = 0; k < 16; k++) sum += double(a[row][k]) * b[k][column];
            call.at(0, i) = bits_of(sum);
        }
    }
}

// A copy lands as late as it may. Until then its target holds NaN.
struct Copy {
    char* target;
    char bytes[16];
};

struct Copies {
    std::vector<Copy> open;
    std::deque<std::vector<Copy>> committed;
};

auto* const copies_of_thread = new Copies[1024];

void start_copy(const Call& call, Copies& copies) {
    uint64_t bytes = uint32_t(call.at(3));
    REQUIRE(call.instruction->operands[2][0] == 16 && bytes <= 16);
    check_wide_access(call.at(1));
    Copy copy{in_shared(call, 0), {}};
    std::memcpy(copy.bytes, reinterpret_cast<void*>(call.at(1)), bytes);
    std::memset(copy.target, 0xff, 16);
    copies.open.push_back(copy);
}

}  // namespace

bool has_copies_under_way(unsigned thread) {
    return !copies_of_thread[thread].open.empty() || !copies_of_thread[thread].committed.empty();
}

extern "C" void ptx(const char* text, uint64_t* registers, char* shared, unsigned thread) {
    const Instruction& instruction = parsed(text);
    const std::string& name = instruction.name;
    Call call{&instruction, registers, shared};
    Copies& copies = copies_of_thread[thread];
    if (name == "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32" ||
        name == "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32" ||
        name == "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32") {
        require_shape(instruction, {4, 4, 2, 4});
        with_whole_warp(multiply_add, &call, __builtin_return_address(0));
    } else if (name == "ldmatrix.sync.aligned.m8n8.x4.shared.b16" || name == "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16") {
        require_shape(instruction, {4, 1});
        with_whole_warp(load_matrices, &call, __builtin_return_address(0));
    } else if (name == "ex2.approx.ftz.f32") {
        float power = std::exp2(as_float(call.at(1)));
        call.at(0) = bits_of(std::fpclassify(power) == FP_SUBNORMAL ? 0 : power);
    } else if (name == "cvt.f32.f16") {
        call.at(0) = bits_of(from_f16(call.at(1)));
    } else if (name == "cvt.rn.f16x2.f32" || name == "cvt.rn.bf16x2.f32") {
        auto narrow = name == "cvt.rn.f16x2.f32" ? to_f16 : to_bf16;
        call.at(0) = uint32_t(narrow(as_float(call.at(1)))) << 16 | narrow(as_float(call.at(2)));
    } else if (name == "cvt.rna.tf32.f32") {
        call.at(0) = std::isnan(as_float(call.at(1))) ? 0x7fffe000 : (call.at(1) + 0x1000) & ~0x1fffu;
    } else if (name == "cp.async.cg.shared.global") {
        require_shape(instruction, {1, 1, 1, 1});
        start_copy(call, copies);
    } else if (name == "cp.async.commit_group") {
        copies.committed.push_back(std::move(copies.open));
        copies.open.clear();
    } else if (name == "cp.async.wait_group") {
        for (; copies.committed.size() > size_t(instruction.operands[0][0]); copies.committed.pop_front()) {
            for (Copy& copy : copies.committed.front()) std::memcpy(copy.target, copy.bytes, 16);
        }
    } else {
        misuse(name, "the stand-in does not know this instruction");
    }
}

// `asm("TEXT" : "=r"(a) : "f"(b))` becomes a call of `ptx` on an array of the operands' bits.
std::string without_assembly(const std::string& source) {
    std::string result;
    size_t done = 0;
    for (size_t start; (start = source.find("asm", done)) != source.npos;) {
        size_t text = source.find('"', start), at = source.find('"', text + 1) + 1, end = source.find('\n', at);
        std::string registers, results;
        for (int number = 0; (at = source.find("\"(", at)) < end; number++) {
            size_t open = at + 1, close = open;
            for (int depth = 1; depth > 0;) {
                close++;
                depth += (source[close] == '(') - (source[close] == ')');
            }
            std::string operand = source.substr(open, close + 1 - open), own = "registers[" + std::to_string(number) + "]";
            bool is_float = source[at - 1] == 'f';
            if (source[at - 2] == '=') {
                registers += "0, ";
                results += operand + " = " + (is_float ? "__uint_as_float((unsigned)" + own + ")" : own) + "; ";
            } else {
                registers += (is_float ? "__float_as_uint(" + operand + ")" : operand) + ", ";
            }
            at = close;
        }
        result += source.substr(done, start - done) + "{ unsigned long long registers[] = {" + registers + "0}; ptx(" +
                  source.substr(text, source.find('"', text + 1) + 1 - text) + ", registers, __bss_start, threadIdx.x); " +
                  results + "}";
        done = end;
    }
    return result + source.substr(done);
}
