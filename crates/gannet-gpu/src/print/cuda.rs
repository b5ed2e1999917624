//! Kernels as CUDA C that needs no header.
//!
//! The entry point takes a pointer for each buffer and then each of the kernel's parameters. A group is a block of a
//! one-dimensional grid.

use gannet_kernels::Dtype;

use super::ptx;
use crate::ir::{self, Binary, Expression, Kernel, Place, Source, Statement, Type, Unary, Value};

/// What the compiler must be told for arithmetic to be done as written. The source's first line repeats them.
pub const OPTIONS: [&str; 5] =
    ["--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true", "--disable-warnings"];

const TYPES: &str = "typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32; typedef int i32;
typedef unsigned long long u64; typedef long long i64; typedef float f32; typedef double f64;";

/// A word is stored as elements of the buffer's own type, so that the compiler knows which loads it may change.
const WORDS: &str = "struct alignas(4) word_of_u8 { u8 a, b, c, d; }; struct alignas(4) word_of_u16 { u16 a, b; };";

/// The entry point of the kernel that a launch calls `name`, kept apart from CUDA's own functions.
pub fn entry(name: &str) -> String {
    format!("gannet_{name}")
}

/// The source of `kernel`.
pub fn print(kernel_name: &str, kernel: &Kernel) -> String {
    let mut lines = vec![format!("// nvrtc {}", OPTIONS.join(" ")), TYPES.into()];
    if kernel.body.iter().any(|statement| matches!(statement, Statement::StoreWord(..))) {
        lines.push(WORDS.into());
    }
    if kernel.body.iter().any(|statement| matches!(statement, Statement::Cuda(_))) {
        lines.push(ptx::TYPES.into());
    }
    for (function, ty) in kernel.calls() {
        let routine = ir::routine(function, ty);
        let ty = name(ty);
        let arguments: Vec<_> = routine.arguments.iter().map(|&x| format!("{ty} {}", value(x))).collect();
        lines.push(format!("static __device__ {ty} {}_{ty}({}) {{", function.name(), arguments.join(", ")));
        lines.extend(routine.body.iter().map(|line| statement(kernel, line)));
        lines.push(format!("return {};\n}}", value(routine.result)));
    }
    // A written buffer is not `__restrict__`, which would let its loads move past a barrier.
    let buffers = kernel.buffers.iter().enumerate().map(|(number, buffer)| {
        if buffer.written {
            format!("{}* b{number}", element(buffer.dtype))
        } else {
            format!("const {}* __restrict__ b{number}", element(buffer.dtype))
        }
    });
    let arguments: Vec<_> = buffers.chain((0..kernel.parameters).map(|number| format!("u32 p{number}"))).collect();
    lines.push(format!(
        "extern \"C\" __global__ void __launch_bounds__({}) {}({}) {{",
        kernel.threads,
        entry(kernel_name),
        arguments.join(", ")
    ));
    for (number, &(ty, len)) in kernel.shared.iter().enumerate() {
        let ty = name(ty);
        lines.push(if kernel.holds_quads(number as u32) {
            let quad = format!("struct alignas(16) quad{number} {{ {ty} x, y, z, w; }};");
            format!("{quad}\n__shared__ quad{number} shared{number}[{}];", len / 4)
        } else {
            format!("__shared__ {ty} shared{number}[{}];", len.max(1))
        });
    }
    lines.extend(kernel.body.iter().map(|line| statement(kernel, line)));
    lines.push("}\n".into());
    lines.join("\n")
}

fn name(ty: Type) -> &'static str {
    match ty {
        Type::Bool => "bool",
        Type::U32 => "u32",
        Type::I32 => "i32",
        Type::I64 => "i64",
        Type::U64 => "u64",
        Type::F32 => "f32",
        Type::F64 => "f64",
    }
}

fn element(dtype: Dtype) -> &'static str {
    match dtype.size_of() {
        1 => "u8",
        2 => "u16",
        _ => name(Type::stored(dtype)),
    }
}

/// The unsigned type as wide as `ty`, in which C lets arithmetic wrap.
fn unsigned(ty: Type) -> Type {
    if ty.size() == 8 { Type::U64 } else { Type::U32 }
}

fn constant(bits: u64, ty: Type) -> String {
    let (single, double) = (f32::from_bits(bits as u32), f64::from_bits(bits));
    match ty {
        Type::Bool => (bits != 0).to_string(),
        Type::U32 => format!("{bits}u"),
        Type::U64 => format!("{bits}ull"),
        Type::F32 if bits == 0 || single.is_normal() => format!("({single:e}f)"),
        Type::F64 if bits == 0 || double.is_normal() => format!("({double:e})"),
        _ => bitcast(&constant(bits, unsigned(ty)), unsigned(ty), ty),
    }
}

fn bitcast(x: &str, from: Type, to: Type) -> String {
    match (from, to) {
        (_, Type::F32) => format!("__uint_as_float((u32){x})"),
        (_, Type::F64) => format!("__longlong_as_double((i64){x})"),
        (Type::F32, _) => format!("({})__float_as_uint({x})", name(to)),
        (Type::F64, _) => format!("({})__double_as_longlong({x})", name(to)),
        _ => format!("({}){x}", name(to)),
    }
}

pub(super) fn value(value: Value) -> String {
    match value.source {
        Source::Constant(bits) => constant(bits, value.ty),
        Source::Parameter(number) => format!("p{number}"),
        Source::Named(number) => format!("v{number}"),
        Source::Thread => "threadIdx.x".into(),
        Source::Group => "blockIdx.x".into(),
    }
}

fn cell(place: Place, index: Value) -> String {
    match place {
        Place::Buffer(buffer) => format!("b{buffer}[{}]", value(index)),
        Place::Shared(array) => format!("shared{array}[{}]", value(index)),
    }
}

fn statement(kernel: &Kernel, statement: &Statement) -> String {
    match *statement {
        Statement::Let(result, Expression::Unary(Unary::Widen, bits)) => ptx::widen(result, bits),
        Statement::Let(result, Expression::Unary(Unary::Exp2, x)) => ptx::exp2(result, x),
        Statement::Let(result, Expression::Narrow(dtype, low, high)) => ptx::narrow(result, dtype, [low, high]),
        Statement::Let(result, computed) => {
            format!("{} {} = {};", name(result.ty), value(result), expression(computed, result.ty))
        }
        Statement::Declare(variable, first) => format!("{} {} = {};", name(variable.ty), value(variable), value(first)),
        Statement::Set(variable, new) => format!("{} = {};", value(variable), value(new)),
        Statement::Store(place, index, new) => format!("{} = {};", cell(place, index), value(new)),
        Statement::StoreWord(buffer, index, word) => {
            let dtype = kernel.buffers[buffer as usize].dtype;
            let ty = element(dtype);
            let first = cell(Place::Buffer(buffer), index);
            let part = |shift| format!("({ty})({} >> {shift})", value(word));
            let parts: Vec<_> = (0..32).step_by(8 * dtype.size_of()).map(part).collect();
            format!("*(word_of_{ty}*)&{first} = word_of_{ty}{{{}}};", parts.join(", "))
        }
        Statement::LoadQuad(values, array, index) => {
            let ty = name(values[0].ty);
            let [x, y, z, w] = values.map(value);
            let parts = format!("{ty} {x} = q{x}.x, {y} = q{x}.y, {z} = q{x}.z, {w} = q{x}.w;");
            format!("quad{array} q{x} = shared{array}[{}]; {parts}", value(index))
        }
        Statement::StoreQuad(array, index, values) => {
            format!("shared{array}[{}] = quad{array}{{{}}};", value(index), values.map(value).join(", "))
        }
        Statement::If(condition) => format!("if ({}) {{", value(condition)),
        Statement::Else => "} else {".into(),
        Statement::Loop(_) => "for (;;) {".into(),
        Statement::LeaveIf(condition) => format!("if ({}) break;", value(condition)),
        Statement::End => "}".into(),
        Statement::Barrier => "__syncthreads();".into(),
        Statement::Cuda(ref statement) => ptx::statement(statement),
        Statement::Cooperative(_) => unreachable!("a CUDA card offers no cooperative matrices"),
    }
}

fn expression(expression: Expression, ty: Type) -> String {
    match expression {
        Expression::Get(variable) => value(variable),
        Expression::Unary(op, x) => unary(op, x, ty),
        Expression::Binary(op, a, b) => binary(op, a, b),
        Expression::MulAdd(a, b, c) => format!("{}({}, {}, {})", of_floats("fma", ty), value(a), value(b), value(c)),
        Expression::Narrow(..) => unreachable!("it is printed as PTX"),
        Expression::Select(condition, a, b) => format!("{} ? {} : {}", value(condition), value(a), value(b)),
        Expression::Load(place, index) => cell(place, index),
        Expression::AtomicMax(buffer, index, least) => {
            format!("atomicMax(&{}, {})", cell(Place::Buffer(buffer), index), value(least))
        }
        Expression::Shuffle(x, distance) => format!("__shfl_xor_sync(0xffffffffu, {}, {distance})", value(x)),
        Expression::Call(function, arguments) => {
            format!("{}_{}({})", function.name(), name(ty), arguments.map(value)[..function.arity()].join(", "))
        }
    }
}

/// C's name for `function` on floats of `ty`.
fn of_floats(function: &str, ty: Type) -> String {
    format!("{function}{}", if ty == Type::F32 { "f" } else { "" })
}

fn unary(op: Unary, operand: Value, ty: Type) -> String {
    let x = value(operand);
    let call = |function| format!("{}({x})", of_floats(function, ty));
    match op {
        Unary::Neg => format!("-{x}"),
        Unary::Not => format!("!{x}"),
        Unary::Abs => call("fabs"),
        Unary::Sqrt => call("sqrt"),
        Unary::Round => call("rint"),
        Unary::Exp2 | Unary::Widen => unreachable!("they are printed as PTX"),
        Unary::Log2 => call("__log2"),
        Unary::High => format!("(u32)((u64){x} >> 32)"),
        Unary::Bitcast => bitcast(&x, operand.ty, ty),
        Unary::Pin => x,
        // Unlike a cast, these are defined for a float that does not fit, whose result a kernel may discard.
        Unary::Convert if operand.ty.is_float() && !ty.is_float() => {
            let integer = match ty {
                Type::I32 => "int",
                Type::I64 => "ll",
                Type::U64 => "ull",
                _ => "uint",
            };
            format!("__{}2{integer}_rz({x})", if operand.ty == Type::F32 { "float" } else { "double" })
        }
        Unary::Convert => format!("({}){x}", name(ty)),
    }
}

fn binary(op: Binary, first: Value, second: Value) -> String {
    let a = value(first);
    let b = value(second);
    let ty = first.ty;
    let plain = |symbol: &str| format!("{a} {symbol} {b}");
    let wrapping = |symbol: &str, b: &str| match ty {
        Type::I32 | Type::I64 => format!("({})(({wide}){a} {symbol} ({wide}){b})", name(ty), wide = name(unsigned(ty))),
        _ => format!("{a} {symbol} {b}"),
    };
    let count = || format!("({b} & {})", 8 * ty.size() - 1);
    match op {
        Binary::Add => wrapping("+", &b),
        Binary::Sub => wrapping("-", &b),
        Binary::Mul => wrapping("*", &b),
        Binary::Div => plain("/"),
        Binary::Rem => plain("%"),
        Binary::And => plain("&"),
        Binary::Or => plain("|"),
        Binary::Xor => plain("^"),
        Binary::Shl => wrapping("<<", &count()),
        Binary::Shr => format!("{a} >> {}", count()),
        Binary::Min if ty.is_float() => format!("{}({a}, {b})", of_floats("fmin", ty)),
        Binary::Max if ty.is_float() => format!("{}({a}, {b})", of_floats("fmax", ty)),
        Binary::Min => format!("{b} < {a} ? {b} : {a}"),
        Binary::Max => format!("{a} < {b} ? {b} : {a}"),
        Binary::MulHigh => format!("__umulhi({a}, {b})"),
        Binary::Join => format!("(i64)((u64){b} << 32 | {a})"),
        Binary::Eq => plain("=="),
        Binary::Lt => plain("<"),
        Binary::Le => plain("<="),
    }
}
