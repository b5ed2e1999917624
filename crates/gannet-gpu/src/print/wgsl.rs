//! Kernels as WGSL, which has no bytes, no portable halves or 64-bit integers, and a limit on a binding's size.
//!
//! Binding 0 is a uniform array of words: a zero that the compiler cannot see, the first group of the dispatch and the
//! end of its groups, the element at which each buffer starts in its first binding, and then the kernel's parameters. The
//! buffers' bindings follow.

use std::fmt::Write;

use crate::ir::{
    self, Binary, BufferUse, Cooperative, CooperativeStatement, Expression, InShared, Kernel, Place, Source, Statement,
    Type, Unary, Value,
};

/// The words before the buffers' starts.
pub const HEADER_WORDS: usize = 3;
/// Those of them that say which groups run.
pub const GROUP_WORDS: std::ops::Range<usize> = 1..3;

/// Named once in each function, as translation takes time quadratic in a function's expressions.
const HIDDEN_ZERO: &str = "zero";

/// The source of `kernel`, whose buffers lie in `pieces` bindings each of `piece_bytes`, a power of two.
pub fn print(kernel: &Kernel, pieces: &[usize], piece_bytes: usize) -> String {
    let mut printer = Printer { kernel, text: String::new() };
    let words = HEADER_WORDS + kernel.buffers.len() + kernel.parameters as usize;
    printer.line(format_args!("@group(0) @binding(0) var<uniform> words: array<vec4u, {}>;", words.div_ceil(4)));
    let mut binding = 1;
    for (number, (buffer, &pieces)) in kernel.buffers.iter().zip(pieces).enumerate() {
        printer.buffer(number, buffer, binding..binding + pieces, piece_bytes);
        binding += pieces;
    }
    for (number, &(ty, len)) in kernel.shared.iter().enumerate() {
        let (element, len) = if kernel.holds_quads(number as u32) {
            (format!("vec4<{}>", name(ty)), len / 4)
        } else if kernel.holds_halves(number as u32) {
            ("f16".to_owned(), len)
        } else {
            (name(ty).to_owned(), len)
        };
        printer.line(format_args!("var<workgroup> shared{number}: array<{element}, {len}>;"));
    }
    for (function, ty) in kernel.calls() {
        let routine = ir::routine(function, ty);
        let ty = name(ty);
        let arguments: Vec<_> = routine.arguments.iter().map(|&x| format!("{}: {ty}", printer.value(x))).collect();
        printer.line(format_args!("fn {}_{ty}({}) -> {ty} {{", function.name(), arguments.join(", ")));
        printer.statements(&routine.body);
        printer.line(format_args!("return {};\n}}", printer.value(routine.result)));
    }
    printer.line(format_args!(
        "@compute @workgroup_size({})\nfn main(@builtin(local_invocation_index) thread: u32, \
         @builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u) {{\n\
         let group = words[0].y + id.y * grid.x + id.x;\nif group >= words[0].z {{ return; }}",
        kernel.threads
    ));
    printer.statements(&kernel.body);
    printer.line(format_args!("}}"));
    with_extensions(with_helpers(printer.text))
}

/// `text` after a directive for each extension whose types or literals it has.
fn with_extensions(text: String) -> String {
    let extensions: [(&str, &[&str]); 3] =
        [("wgpu_f64", &["f64", "lf)"]), ("f16", &["<f16"]), ("wgpu_cooperative_matrix", &["coop_mat"])];
    let used = extensions.into_iter().filter(|(_, signs)| signs.iter().any(|sign| text.contains(sign)));
    used.map(|(extension, _)| format!("enable {extension};\n")).collect::<String>() + &text
}

/// A helper calls only those above it, so one pass upwards finds all that are needed.
fn with_helpers(mut text: String) -> String {
    let helpers = include_str!("helpers.wgsl").split("\nfn ").skip(1).collect::<Vec<_>>();
    for helper in helpers.into_iter().rev() {
        if helper.split_inclusive('(').next().is_some_and(|call| text.contains(call)) {
            text += "fn ";
            text += helper;
        }
    }
    text
}

fn name(ty: Type) -> &'static str {
    match ty {
        Type::Bool => "bool",
        Type::U32 => "u32",
        Type::I32 => "i32",
        Type::I64 => "vec2u",
        Type::U64 => "u64",
        Type::F32 => "f32",
        Type::F64 => "f64",
    }
}

fn word(number: usize) -> String {
    format!("words[{}].{}", number / 4, ["x", "y", "z", "w"][number % 4])
}

/// The value of `ty` with `bits`, an unsigned integer as wide, that the compiler cannot trace.
fn hidden(bits: &str, ty: Type) -> String {
    match ty {
        Type::U32 => format!("({bits} + {HIDDEN_ZERO})"),
        Type::I64 => format!("({bits} + vec2u({HIDDEN_ZERO}))"),
        Type::U64 => format!("({bits} + u64({HIDDEN_ZERO}))"),
        Type::F64 => format!("bitcast<f64>({bits} + u64({HIDDEN_ZERO}))"),
        _ => format!("bitcast<{}>({bits} + {HIDDEN_ZERO})", name(ty)),
    }
}

fn raw_bits(bits: u64, ty: Type) -> String {
    match ty {
        Type::I64 => format!("vec2u({}u, {}u)", bits as u32, bits >> 32),
        Type::U64 | Type::F64 => format!("{bits}lu"),
        _ => format!("{bits}u"),
    }
}

fn constant(bits: u64, ty: Type) -> String {
    let (single, double) = (f32::from_bits(bits as u32), f64::from_bits(bits));
    match ty {
        Type::Bool => (bits != 0).to_string(),
        Type::U32 | Type::U64 | Type::I64 => raw_bits(bits, ty),
        Type::I32 => format!("i32({})", bits as i32),
        Type::F32 if bits == 0 || single.is_normal() => format!("({single:e}f)"),
        Type::F64 if bits == 0 || double.is_normal() => format!("({double:e}lf)"),
        // WGSL has no literal for these, or no promise that one keeps its bits.
        Type::F32 | Type::F64 => hidden(&raw_bits(bits, ty), ty),
    }
}

fn may_be_nan(value: Value) -> bool {
    let is_nan =
        |bits| if value.ty == Type::F32 { f32::from_bits(bits as u32).is_nan() } else { f64::from_bits(bits).is_nan() };
    value.bits().is_none_or(is_nan)
}

struct Printer<'a> {
    kernel: &'a Kernel,
    text: String,
}

impl Printer<'_> {
    fn line(&mut self, line: std::fmt::Arguments) {
        let _ = writeln!(self.text, "{line}");
    }

    /// Declares a buffer's bindings, and the functions through which its elements are reached.
    fn buffer(&mut self, number: usize, buffer: &BufferUse, bindings: std::ops::Range<usize>, piece_bytes: usize) {
        let size = buffer.dtype.size_of();
        let ty = name(Type::stored(buffer.dtype));
        let element = if buffer.atomic { format!("atomic<{ty}>") } else { ty.to_owned() };
        let access = if buffer.written { "read_write" } else { "read" };
        for binding in bindings.clone() {
            self.line(format_args!(
                "@group(0) @binding({binding}) var<storage, {access}> b{binding}: array<{element}>;"
            ));
        }
        let (in_word, in_piece) = ((4 / size).max(1), piece_bytes / size.max(4));
        let mut accessor = |signature: String, action: &dyn Fn(&str) -> String| {
            self.line(format_args!("fn {signature} {{\nlet index = position + {};", word(HEADER_WORDS + number)));
            self.line(format_args!("let at = index / {in_word}u; let shift = index % {in_word}u * {}u;", 8 * size));
            for (piece, binding) in bindings.clone().enumerate() {
                let action = action(&format!("b{binding}[at - {}u]", piece * in_piece));
                if binding + 1 < bindings.end {
                    self.line(format_args!("if at < {}u {{ {action} }}", (piece + 1) * in_piece))
                } else {
                    self.line(format_args!("{action}\n}}"))
                }
            }
        };
        let mask = if size < 4 { (1u32 << (8 * size)) - 1 } else { 0 };
        let get = |cell: &str| if buffer.atomic { format!("atomicLoad(&{cell})") } else { cell.to_owned() };
        let put = |cell: &str| {
            if buffer.atomic {
                format!("atomicStore(&{cell}, value); return;")
            } else {
                format!("{cell} = value; return;")
            }
        };
        accessor(format!("load{number}(position: u32) -> {ty}"), &|cell| match size {
            ..4 => format!("return ({} >> shift) & {mask}u;", get(cell)),
            _ => format!("return {};", get(cell)),
        });
        if buffer.written {
            accessor(format!("put{number}(position: u32, value: {ty})"), &put);
        }
        if buffer.atomic && size < 4 {
            // Other threads change other parts of the word, which an exclusive or leaves as it finds them.
            accessor(format!("patch{number}(position: u32, value: u32)"), &|cell| {
                format!("atomicXor(&{cell}, ((({} >> shift) & {mask}u) ^ value) << shift); return;", get(cell))
            });
        } else if buffer.atomic {
            accessor(format!("raise{number}(position: u32, value: {ty}) -> {ty}"), &|cell| {
                format!("return atomicMax(&{cell}, value);")
            });
        }
    }

    fn value(&self, value: Value) -> String {
        match value.source {
            Source::Constant(bits) => constant(bits, value.ty),
            Source::Parameter(number) => word(HEADER_WORDS + self.kernel.buffers.len() + number as usize),
            Source::Named(number) => format!("v{number}"),
            Source::Thread => "thread".into(),
            Source::Group => "group".into(),
        }
    }

    fn statements(&mut self, statements: &[Statement]) {
        self.line(format_args!("let {HIDDEN_ZERO} = {};", word(0)));
        for statement in statements {
            let v = |value| self.value(value);
            let line = match *statement {
                Statement::Let(result, expression) => {
                    format!("let {} = {};", v(result), self.expression(expression, result.ty))
                }
                Statement::Declare(variable, first) => format!("var {} = {};", v(variable), v(first)),
                Statement::Set(variable, value) => format!("{} = {};", v(variable), v(value)),
                Statement::Store(Place::Shared(array), index, value) => {
                    format!("shared{array}[{}] = {};", v(index), v(value))
                }
                Statement::Store(Place::Buffer(buffer), index, value)
                    if self.kernel.buffers[buffer as usize].dtype.size_of() < 4 =>
                {
                    format!("patch{buffer}({}, {});", v(index), v(value))
                }
                Statement::Store(Place::Buffer(buffer), index, value) | Statement::StoreWord(buffer, index, value) => {
                    format!("put{buffer}({}, {});", v(index), v(value))
                }
                Statement::LoadQuad(values, array, index) => {
                    let [x, y, z, w] = values.map(v);
                    let index = v(index);
                    let parts = format!("let {x} = q{x}.x; let {y} = q{x}.y; let {z} = q{x}.z; let {w} = q{x}.w;");
                    format!("let q{x} = shared{array}[{index}]; {parts}")
                }
                Statement::StoreQuad(array, index, values) => {
                    format!("shared{array}[{}] = vec4({});", v(index), values.map(v).join(", "))
                }
                Statement::If(condition) => format!("if {} {{", v(condition)),
                Statement::Else => "} else {".into(),
                Statement::Loop(_) => "loop {".into(),
                Statement::LeaveIf(condition) => format!("if {} {{ break; }}", v(condition)),
                Statement::End => "}".into(),
                Statement::Barrier => "workgroupBarrier();".into(),
                Statement::Cooperative(statement) => self.cooperative(statement),
                Statement::Cuda(_) => unreachable!("only a CUDA card offers these"),
            };
            self.line(format_args!("{line}"));
        }
    }

    fn cooperative(&self, statement: CooperativeStatement) -> String {
        let place = |InShared { array, start, stride }| format!("&shared{array}[{}], {stride}u", self.value(start));
        match statement {
            CooperativeStatement::Declare(sums, Cooperative { side, .. }) => {
                format!("var m{sums} = coop_mat{side}x{side}<f32, C>();")
            }
            CooperativeStatement::Load(factor, Cooperative { side, halves }, is_left, source) => {
                let (element, role) = (if halves { "f16" } else { "f32" }, if is_left { "A" } else { "B" });
                format!("let m{factor} = coopLoadT<coop_mat{side}x{side}<{element}, {role}>>({});", place(source))
            }
            CooperativeStatement::MultiplyAdd(sums, left, right) => {
                format!("m{sums} = coopMultiplyAdd(m{left}, m{right}, m{sums});")
            }
            CooperativeStatement::Store(sums, target) => format!("coopStoreT(m{sums}, {});", place(target)),
            CooperativeStatement::StoreHalf(array, index, value) => {
                format!("shared{array}[{}] = f16({});", self.value(index), self.value(value))
            }
        }
    }

    fn expression(&self, expression: Expression, ty: Type) -> String {
        let v = |value| self.value(value);
        match expression {
            Expression::Get(variable) => v(variable),
            Expression::Unary(op, x) => self.unary(op, x, ty),
            Expression::Binary(op, a, b) => self.binary(op, a, b),
            Expression::MulAdd(a, b, c) => format!("fma({}, {}, {})", v(a), v(b), v(c)),
            Expression::Narrow(..) => unreachable!("WGSL does not say how it rounds"),
            Expression::Select(condition, a, b) => format!("select({}, {}, {})", v(b), v(a), v(condition)),
            Expression::Load(Place::Buffer(buffer), index) => format!("load{buffer}({})", v(index)),
            Expression::Load(Place::Shared(array), index) => format!("shared{array}[{}]", v(index)),
            Expression::AtomicMax(buffer, index, value) => format!("raise{buffer}({}, {})", v(index), v(value)),
            Expression::Shuffle(value, distance) => format!("subgroupShuffleXor({}, {distance}u)", v(value)),
            Expression::Call(function, arguments) => {
                format!("{}_{}({})", function.name(), name(ty), arguments.map(v)[..function.arity()].join(", "))
            }
        }
    }

    fn unary(&self, op: Unary, operand: Value, ty: Type) -> String {
        let x = self.value(operand);
        match (op, operand.ty, ty) {
            (Unary::Neg, ..) => format!("-{x}"),
            (Unary::Not, ..) => format!("!{x}"),
            (Unary::Abs, ..) => format!("abs({x})"),
            (Unary::Sqrt, ..) => format!("sqrt({x})"),
            (Unary::Round, ..) => format!("round({x})"),
            (Unary::Exp2, ..) => format!("exp2({x})"),
            (Unary::Log2, ..) => format!("log2({x})"),
            (Unary::Widen, ..) => format!("unpack2x16float({x}).x"),
            (Unary::High, ..) => format!("{x}.y"),
            (Unary::Bitcast, ..) => format!("bitcast<{}>({x})", name(ty)),
            (Unary::Pin, ..) => match (operand.bits(), ty) {
                (Some(bits), _) => hidden(&raw_bits(bits, ty), ty),
                (_, Type::F32 | Type::I32) => hidden(&format!("bitcast<u32>({x})"), ty),
                (_, Type::F64) => hidden(&format!("bitcast<u64>({x})"), ty),
                _ => hidden(&x, ty),
            },
            (Unary::Convert, Type::I64, Type::F32) => format!("long_to_f32({x})"),
            (Unary::Convert, Type::I64, Type::F64) => format!("f64(bitcast<i64>(u64({x}.x) | (u64({x}.y) << 32u)))"),
            (Unary::Convert, Type::I64, _) => format!("{}({x}.x)", name(ty)),
            (Unary::Convert, Type::F32, Type::I64) => format!("long_from_f32({x})"),
            (Unary::Convert, Type::F64, Type::I64) => format!("vec2u(u32(i64({x})), u32(i64({x}) >> 32u))"),
            (Unary::Convert, Type::I32, Type::I64) => format!("vec2u(u32({x}), u32({x} >> 31u))"),
            (Unary::Convert, _, Type::I64) => format!("vec2u({x}, 0u)"),
            (Unary::Convert, ..) => format!("{}({x})", name(ty)),
        }
    }

    fn binary(&self, op: Binary, first: Value, second: Value) -> String {
        let a = self.value(first);
        let b = self.value(second);
        let ty = first.ty;
        let symbol = match (op, ty) {
            (Binary::Add, Type::I64) => return format!("long_add({a}, {b})"),
            (Binary::Sub, Type::I64) => return format!("long_sub({a}, {b})"),
            (Binary::Mul, Type::I64) => return format!("long_mul({a}, {b})"),
            (Binary::Div, Type::I64) => return format!("long_div({a}, {b})"),
            (Binary::Eq, Type::I64) => return format!("all({a} == {b})"),
            (Binary::Lt, Type::I64) => return format!("long_less({a}, {b})"),
            (Binary::Le, Type::I64) => return format!("!long_less({b}, {a})"),
            (Binary::Min, Type::I64) => return format!("select({a}, {b}, long_less({b}, {a}))"),
            (Binary::Max, Type::I64) => return format!("select({a}, {b}, long_less({a}, {b}))"),
            (Binary::Min, _) => return format!("min({a}, {b})"),
            (Binary::Max, _) => return format!("max({a}, {b})"),
            (Binary::MulHigh, _) => return format!("mul_high({a}, {b})"),
            (Binary::Join, _) => return format!("vec2u({a}, {b})"),
            (Binary::Xor, Type::Bool) => "!=",
            (Binary::Add, _) => "+",
            (Binary::Sub, _) => "-",
            (Binary::Mul, _) => "*",
            (Binary::Div, _) => "/",
            (Binary::Rem, _) => "%",
            (Binary::And, _) => "&",
            (Binary::Or, _) => "|",
            (Binary::Xor, _) => "^",
            (Binary::Shl, _) => "<<",
            (Binary::Shr, _) => ">>",
            (Binary::Eq, _) => "==",
            (Binary::Lt, _) => "<",
            (Binary::Le, _) => "<=",
        };
        let mut text = format!("({a} {symbol} {b})");
        if ty.is_float() && matches!(op, Binary::Eq | Binary::Lt | Binary::Le) {
            // A compiler may assume that there is no NaN, so the bits are asked.
            for operand in [first, second].into_iter().filter(|&operand| may_be_nan(operand)) {
                text += &format!(" & is_number_{}({})", name(ty), self.value(operand));
            }
        }
        text
    }
}
