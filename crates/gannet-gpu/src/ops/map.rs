//! Elementwise programs, each as one kernel.

use gannet_kernels::Dtype;
use gannet_kernels::map::{Builder, Instruction, Opcode, Program, compute_type, in_order_of};
use gannet_kernels::math::Real;

use super::elementwise::elementwise;
use crate::ir::{self, Buffer, Exact, Type, Value};
use crate::{Array, Result, Script};

/// A program with its inputs, whose elements correspond in row-major order whatever their shapes.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    /// `F32`, `F64` or `I64`: the type that it computes in.
    pub compute: Dtype,
    /// The program.
    pub program: &'a Program,
    /// The program's parameters.
    pub parameters: &'a [f64],
    /// The program's inputs.
    pub inputs: &'a [Array],
}

impl<'a> Job<'a> {
    /// The program's outputs for the elements that come `flat`-th.
    pub fn at(&self, flat: Value) -> Vec<Value> {
        let load = |&input: &Array| {
            let buffer = Buffer::new(input);
            buffer.load(buffer.nth(flat))
        };
        self.formula()(&self.inputs.iter().map(load).collect::<Vec<_>>())
    }

    /// Binds the program to the kernel being written, as a function of an element of each input.
    pub fn formula(&self) -> impl Fn(&[Value]) -> Vec<Value> + use<'a> {
        let ty = Type::of(self.compute);
        let program = self.program;
        // Constants are given with the launch too: kernels are then shared, and the compiler cannot fold them.
        let number = |instruction: &Instruction| match *instruction {
            Instruction::Parameter(number) => Some(ir::number(self.parameters[number], ty)),
            Instruction::Constant(bits) => Some(ir::number(f64::from_bits(bits), ty)),
            _ => None,
        };
        let numbers: Vec<_> = program.instructions().iter().map(number).collect();
        move |inputs| {
            let mut values = Vec::<Value>::new();
            for (&instruction, number) in program.instructions().iter().zip(&numbers) {
                values.push(match instruction {
                    Instruction::Input(number) => inputs[number].to(ty),
                    Instruction::Apply(opcode, arguments) => apply(opcode, arguments.map(|argument| values[argument])),
                    _ => number.expect("the rest are numbers"),
                });
            }
            program.outputs().iter().map(|&output| values[output]).collect()
        }
    }

    /// Stores the program's outputs for `len` elements. An output may be the very same array as an input.
    pub fn run(&self, script: &mut Script, len: usize, outputs: &[Array]) -> Result {
        elementwise(script, "map", len, [self.inputs, outputs], || {
            let formula = self.formula();
            move |bits: &[Value]| {
                let inputs: Vec<_> =
                    bits.iter().zip(self.inputs).map(|(&bits, input)| ir::decode(bits, input.dtype)).collect();
                let results = formula(&inputs).into_iter().zip(outputs);
                results.map(|(value, output)| ir::encode(value, output.dtype)).collect()
            }
        })
    }
}

/// Runs `program` on `inputs`, which broadcast to the one shape of `outputs`.
pub fn run(script: &mut Script, program: &Program, parameters: &[f64], inputs: &[Array], outputs: &[Array]) -> Result {
    let frame = outputs[0].layout;
    let ordered = |arrays: &[Array]| -> Vec<_> {
        arrays.iter().map(|array| array.with_layout(in_order_of(&frame, &array.layout))).collect()
    };
    let compute = compute_type(inputs.iter().map(|input| input.dtype));
    Job { compute, program, parameters, inputs: &ordered(inputs) }.run(script, frame.numel(), &ordered(outputs))
}

/// Adds `source`, broadcast if need be, to `total`.
pub fn add_into(script: &mut Script, source: Array, total: Array) -> Result {
    let builder = Builder::default();
    run(script, &builder.finish(&[builder.input(0) + builder.input(1)]), &[], &[total, source], &[total])
}

/// Casts `source`, broadcast if need be, to `target`.
pub fn convert(script: &mut Script, source: Array, target: Array) -> Result {
    let builder = Builder::default();
    run(script, &builder.finish(&[builder.input(0)]), &[], &[source], &[target])
}

/// `array` if it is of `dtype`, and else a cast of it that lies in the same order and repeats what it repeats.
pub fn converted(script: &mut Script, array: Array, dtype: Dtype) -> Result<Array> {
    if array.dtype == dtype {
        return Ok(array);
    }
    let repeated =
        (0..array.layout.rank()).filter(|&axis| array.layout.strides()[axis] == 0 && array.shape()[axis] > 1);
    let distinct = repeated.fold(array.layout, |layout, axis| layout.slice(axis, 0, 1, 1));
    let copy = script.scratch_in(dtype, distinct.packed_in_order())?;
    convert(script, array.with_layout(distinct), copy)?;
    Ok(copy.with_layout(copy.layout.broadcast_to(array.shape()).expect("it was cut from that")))
}

/// `opcode` on values of one type, with the meaning that it has on the CPU. Arguments past its arity are ignored.
pub fn apply(opcode: Opcode, arguments: [Value; 3]) -> Value {
    let [a, b, c] = arguments;
    let zero = Value::constant(0.0, a.ty);
    match opcode {
        Opcode::Eq => a.eq(b).to(a.ty),
        Opcode::Ne => a.ne(b).to(a.ty),
        Opcode::Lt => a.lt(b).to(a.ty),
        Opcode::Le => a.le(b).to(a.ty),
        Opcode::Select => a.eq(0).select(c, b),
        Opcode::WherePositive => b.le(0).select(zero, a),
        Opcode::Relu => a.lt(0).select(zero, a),
        Opcode::Maximum => (a.is_nan() | a.gt(b)).select(a, b),
        Opcode::Minimum => (a.is_nan() | a.lt(b)).select(a, b),
        Opcode::Sign => a.lt(0).select(Value::constant(-1.0, a.ty), a.gt(0).select(Value::constant(1.0, a.ty), a)),
        _ if a.ty == Type::F64 => on_floats::<true>(opcode, arguments).0,
        _ if a.ty == Type::F32 => on_floats::<false>(opcode, arguments).0,
        _ => on_integers(opcode, a, b),
    }
}

fn on_floats<const DOUBLE: bool>(opcode: Opcode, arguments: [Value; 3]) -> Exact<DOUBLE> {
    let [a, b, _] = arguments.map(Exact::<DOUBLE>);
    match opcode {
        Opcode::Neg => -a,
        Opcode::Abs => a.abs(),
        Opcode::Sqrt => a.sqrt(),
        Opcode::Floor => a.floor(),
        Opcode::Ceil => a.ceil(),
        Opcode::Round => a.round(),
        Opcode::Trunc => a.trunc(),
        Opcode::RoundToF16 => Exact(a.0.cast(Dtype::F16).to(a.0.ty)),
        Opcode::RoundToBF16 => Exact(a.0.cast(Dtype::BF16).to(a.0.ty)),
        Opcode::Add => a + b,
        Opcode::Sub => a - b,
        Opcode::Mul => a * b,
        Opcode::Div => a / b,
        Opcode::Chain => Exact::select(a.0.eq(0) | b.0.eq(0), Exact::constant(0.0), a * b),
        Opcode::Math(function) => Exact(a.0.call(function, &arguments[1..function.arity()])),
        _ => unreachable!("{opcode:?} is the same for every type"),
    }
}

/// `operation` on each half of two `I64`s.
fn by_words(a: Value, b: Value, operation: impl Fn(Value, Value) -> Value) -> Value {
    Value::join(operation(a.to(Type::U32), b.to(Type::U32)), operation(a.high(), b.high()))
}

/// An `I64` moved by `places`, through shifts of words by fewer than 32, as not every device has others.
fn shifted(value: Value, places: Value, is_left: bool) -> Value {
    let low = value.to(Type::U32);
    let high = value.high();
    let zero = Value::constant(0.0, Type::U32);
    let by = places.to(Type::U32) & 31;
    let crosses = places.ge(32);
    // A shift by 32 less `by` is one by 1 and one by this.
    let back = Value::constant(31.0, Type::U32) - by;
    let fill = if is_left { zero } else { zero - (high >> 31) };
    let moved = if is_left {
        let lower = low << by;
        let upper = high << by | low >> 1 >> back;
        Value::join(crosses.select(fill, lower), crosses.select(lower, upper))
    } else {
        let lower = low >> by | high << 1 << back;
        let upper = high >> by | fill << 1 << back;
        Value::join(crosses.select(upper, lower), crosses.select(fill, upper))
    };
    (places.lt(0) | places.ge(64)).select(Value::join(fill, fill), moved)
}

fn on_integers(opcode: Opcode, a: Value, b: Value) -> Value {
    match opcode {
        Opcode::Neg => -a,
        Opcode::Abs => a.lt(0).select(-a, a),
        Opcode::Floor | Opcode::Ceil | Opcode::Round | Opcode::Trunc => a,
        Opcode::Add => a + b,
        Opcode::Sub => a - b,
        Opcode::Mul | Opcode::Chain => a * b,
        Opcode::BitAnd => by_words(a, b, |a, b| a & b),
        Opcode::BitOr => by_words(a, b, |a, b| a | b),
        Opcode::BitXor => by_words(a, b, |a, b| a ^ b),
        Opcode::ShiftLeft | Opcode::ShiftRight => shifted(a, b, opcode == Opcode::ShiftLeft),
        Opcode::Div => {
            ir::check(b.ne(0), "integer division by zero");
            let negates = b.eq(-1.0);
            let divisor = (b.eq(0) | negates).select(Value::constant(1.0, b.ty), b);
            let quotient = a / divisor;
            let rounded_up = (quotient * divisor).ne(a) & (a.lt(0) ^ b.lt(0));
            negates.select(-a, quotient - rounded_up.to(a.ty))
        }
        _ => {
            ir::check(false.into(), "this function needs floats");
            a
        }
    }
}
