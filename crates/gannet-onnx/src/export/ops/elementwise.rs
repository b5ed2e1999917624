//! Elementwise programs, a node or a few for each instruction.

use gannet_core::ir::Spec;
use gannet_core::ir::kernels::map::{Instruction, Opcode, Program, compute_type};
use gannet_core::ir::kernels::math::Function;
use gannet_core::ops::elementwise::Map;
use gannet_core::{Dtype, Result, Tensor};

use crate::export::domain;
use crate::export::draft::{Draft, Value, int, text};
use crate::export::recorder::Recorder;

pub(super) fn map(to: &Recorder, map: &Map, x: &[Tensor], out: &Spec) -> Result<Value> {
    let formula = map.formula.program();
    let compute = compute_type(x.iter().map(Tensor::dtype));
    let result = to.cast(program(to, formula, &map.parameters, &to.values(x)?, compute)?, out.dtype);
    // An input that is not read still gives the result its shape.
    let reads_all = (0..x.len()).all(|input| formula.instructions().contains(&Instruction::Input(input)));
    if reads_all { Ok(result) } else { to.expand(result, &out.lengths()) }
}

/// The output of `program`. Its values stay in the dtypes that they have, such as bool for a comparison, until an
/// instruction needs them as `compute`.
pub(in crate::export) fn program(
    to: &Draft,
    program: &Program,
    parameters: &[f64],
    inputs: &[Value],
    compute: Dtype,
) -> Result<Value> {
    let mut values = Vec::<Value>::new();
    for &instruction in program.instructions() {
        values.push(match instruction {
            Instruction::Input(index) => inputs[index],
            Instruction::Parameter(index) => to.number(parameters[index], compute),
            Instruction::Constant(bits) => to.number(f64::from_bits(bits), compute),
            Instruction::Apply(opcode, at) => {
                let arguments: Vec<_> = at[..opcode.arity()].iter().map(|&earlier| values[earlier]).collect();
                logic(to, opcode, &arguments, compute)
                    .map_or_else(|| arithmetic(to, opcode, &arguments, compute), Ok)?
            }
        });
    }
    Ok(values[program.outputs()[0]])
}

/// An instruction that takes booleans as they are.
fn logic(to: &Draft, opcode: Opcode, arguments: &[Value], compute: Dtype) -> Option<Value> {
    let op = match (opcode, arguments) {
        (Opcode::Select, &[test, a, b]) => {
            return Some(to.choose(to.cast(test, Dtype::Bool), to.cast(a, compute), to.cast(b, compute)));
        }
        _ if arguments.iter().any(|argument| argument.dtype != Dtype::Bool) => return None,
        (Opcode::Mul | Opcode::Minimum, _) => "And",
        (Opcode::Maximum, _) => "Or",
        (Opcode::Ne, _) => "Xor",
        _ => return None,
    };
    Some(to.node(op, arguments))
}

fn arithmetic(to: &Draft, opcode: Opcode, arguments: &[Value], compute: Dtype) -> Result<Value> {
    let x: Vec<_> = arguments.iter().map(|&argument| to.cast(argument, compute)).collect();
    let a = x[0];
    let is_whole = !compute.is_float();
    let zero = || to.number(0.0, compute);
    Ok(match opcode {
        Opcode::Floor | Opcode::Ceil | Opcode::Round | Opcode::Trunc if is_whole => a,
        Opcode::Relu if is_whole => to.node("Max", &[a, zero()]),
        Opcode::Chain if is_whole => to.node("Mul", &x),
        // `Div` rounds toward zero, and `Mod` has the sign of the divisor.
        Opcode::Div if is_whole => {
            let quotient = to.node("Div", &x);
            let rest = to.node("Sub", &[a, to.node("Mul", &[quotient, x[1]])]);
            let is_floor = to.test("Equal", &[rest, to.node("Mod", &x)]);
            to.node("Sub", &[quotient, to.cast(to.node("Not", &[is_floor]), compute)])
        }
        Opcode::Neg => to.node("Neg", &x),
        Opcode::Abs => to.node("Abs", &x),
        Opcode::Sign => to.node("Sign", &x),
        Opcode::Sqrt => to.node("Sqrt", &x),
        Opcode::Floor => to.node("Floor", &x),
        Opcode::Ceil => to.node("Ceil", &x),
        Opcode::Round => to.node("Round", &x),
        Opcode::Relu => to.node("Relu", &x),
        Opcode::Add => to.node("Add", &x),
        Opcode::Sub => to.node("Sub", &x),
        Opcode::Mul => to.node("Mul", &x),
        Opcode::Div => to.node("Div", &x),
        Opcode::Maximum => to.node("Max", &x),
        Opcode::Minimum => to.node("Min", &x),
        Opcode::Eq => to.test("Equal", &x),
        Opcode::Ne => to.node("Not", &[to.test("Equal", &x)]),
        Opcode::Lt => to.test("Less", &x),
        Opcode::Le => to.test("LessOrEqual", &x),
        Opcode::Trunc => to.choose(to.test("Less", &[a, zero()]), to.node("Ceil", &x), to.node("Floor", &x)),
        Opcode::RoundToF16 => to.cast(a, Dtype::F16),
        Opcode::RoundToBF16 => to.cast(a, Dtype::BF16),
        Opcode::WherePositive => to.choose(to.test("LessOrEqual", &[x[1], zero()]), zero(), a),
        Opcode::Select => to.choose(to.cast(a, Dtype::Bool), x[1], x[2]),
        // Only a NaN is replaced, so that the product keeps its derivative where a factor is zero.
        Opcode::Chain => {
            let product = to.node("Mul", &x);
            let zero = zero();
            let has_zero = to.node("Or", &[a, x[1]].map(|factor| to.test("Equal", &[factor, zero])));
            to.choose(to.node("And", &[to.test("IsNaN", &[product]), has_zero]), zero, product)
        }
        Opcode::BitAnd => to.node("BitwiseAnd", &x),
        Opcode::BitOr => to.node("BitwiseOr", &x),
        Opcode::BitXor => to.node("BitwiseXor", &x),
        // `BitShift` takes no signed integers, so these multiply and divide by a power of two.
        Opcode::ShiftLeft => to.node("Mul", &[a, power_of_two(to, x[1], 64)]),
        Opcode::ShiftRight => {
            let divisor = power_of_two(to, x[1], 63);
            let is_emptied = to.test("Equal", &[divisor, zero()]);
            let divisor = to.choose(is_emptied, to.number(1.0, compute), divisor);
            let sign = to.node("Neg", &[to.cast(to.test("Less", &[a, zero()]), compute)]);
            to.choose(is_emptied, sign, arithmetic(to, Opcode::Div, &[a, divisor], compute)?)
        }
        Opcode::Math(Function::Fmod) => to.node_with("Mod", &x, &[int("fmod", 1)]),
        Opcode::Math(Function::Gelu) => to.node_with("Gelu", &x, &[text("approximate", "tanh")]),
        Opcode::Math(function) => to.node(operator_of(function)?, &x),
    })
}

/// 2 to the power of `exponent` in 64 bits, or 0 unless that is in `0..end`.
fn power_of_two(to: &Draft, exponent: Value, end: u32) -> Value {
    let table: Vec<i64> = (0..end).map(|power| 1 << power).chain([0]).collect();
    let limits = [-1.0, end.into()].map(|limit| to.number(limit, Dtype::I64));
    // Position -1 is the last too.
    let position = to.node("Min", &[to.node("Max", &[exponent, limits[0]]), limits[1]]);
    to.node("Gather", &[to.ints(&table), position])
}

fn operator_of(function: Function) -> Result<&'static str> {
    macro_rules! same_names {
        ($($name:ident)*) => {
            match function {
                $(Function::$name => Some(stringify!($name)),)*
                Function::GeluErf => Some("Gelu"),
                _ => domain::operator_of(function),
            }
        };
    }
    same_names!(Exp Log Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Erf Sigmoid Softplus Pow)
        .ok_or_else(|| fault!(Unsupported, "{} has no form in ONNX", function.name()))
}
