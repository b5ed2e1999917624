//! A formula for complex numbers, as a program on their parts.
//!
//! Every opcode that has a meaning for them is spelled out here once. So each formula that is written with those, and
//! each of its derivatives, works on them too. Branch cuts are those of C and NumPy, with the sign of a zero choosing
//! the side.

use std::f64::consts::{LN_2, LN_10};
use std::ops::{Add, Div, Mul, Neg, Sub};
use std::sync::PoisonError;

use gannet_kernels::map::{Builder, Expr, Instruction, Opcode, Program};
use gannet_kernels::math::Function::{self, *};

use super::Formula;
use crate::ops::is_set;

/// What a formula is applied to.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Signature {
    /// One bit for each input that is complex.
    pub complex: u8,
    /// One bit for each input whose conjugate the formula sees.
    pub conjugated: u8,
    pub gives_complex: bool,
    pub conjugates_result: bool,
}

/// A formula for one signature. Its programs read the parts of input `i` as their inputs `2i` and `2i + 1`.
pub(super) struct Translation {
    pub signature: Signature,
    /// It has an output for each part of the result.
    pub program: Program,
    /// Each of those alone.
    pub parts: Vec<Formula>,
    /// Whether the real formula, run on the real parts and on the imaginary parts, gives the same.
    pub is_separable: bool,
}

impl Formula {
    /// `None` if it has an opcode that means nothing for complex numbers.
    pub(super) fn translated(&self, signature: Signature) -> Option<&'static Translation> {
        let mut known = self.translations.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(translation) = known.iter().find(|translation| translation.signature == signature) {
            return Some(translation);
        }
        // Like the formula itself it lives for good, and there are few signatures.
        known.push(Box::leak(Box::new(translate(self, signature)?)));
        known.last().copied()
    }
}

fn translate(formula: &Formula, signature: Signature) -> Option<Translation> {
    let builder = Builder::default();
    let mut values = Vec::<Number>::new();
    let mut is_separable = signature.conjugated == 0 && !signature.conjugates_result && signature.gives_complex;
    for &instruction in formula.program.instructions() {
        values.push(match instruction {
            Instruction::Input(input) => {
                let im = is_set(signature.complex, input).then(|| builder.input(2 * input + 1));
                is_separable &= im.is_some();
                Number { re: builder.input(2 * input), im }.conjugated_if(is_set(signature.conjugated, input))
            }
            Instruction::Parameter(number) => real(builder.parameter(number)),
            Instruction::Constant(bits) => real(builder.constant(f64::from_bits(bits))),
            Instruction::Apply(opcode, at) => {
                let arguments = at.map(|at| values[at]);
                let are_complex = arguments.map(|argument| argument.im.is_some());
                if are_complex.contains(&true) {
                    is_separable &= separates(opcode, are_complex);
                    apply(opcode, arguments)?
                } else {
                    real(builder.apply(opcode, &arguments.map(|argument| argument.re)[..opcode.arity()]))
                }
            }
        });
    }
    let result = values[formula.program.outputs()[0]].conjugated_if(signature.conjugates_result);
    let both_parts = [result.re, result.imaginary()];
    let outputs = if signature.gives_complex { &both_parts[..] } else { &both_parts[..1] };
    let parts = outputs.iter().map(|&part| Formula::new(formula.name, builder.finish(&[part]))).collect();
    Some(Translation {
        signature,
        program: builder.finish(outputs),
        parts,
        is_separable: is_separable && result.im.is_some(),
    })
}

/// Whether `opcode` does the same to each part, given which arguments are complex.
fn separates(opcode: Opcode, [a, b, _]: [bool; 3]) -> bool {
    match opcode {
        Opcode::Neg => true,
        Opcode::Add | Opcode::Sub => a && b,
        Opcode::Mul => a != b,
        Opcode::Div => !b,
        _ => false,
    }
}

/// `opcode` on arguments of which some are complex. Ordering them, as the slope of a power does, goes by real parts.
fn apply(opcode: Opcode, [a, b, c]: [Number; 3]) -> Option<Number> {
    let zero = a.constant(0.0);
    Some(match opcode {
        Opcode::Neg => -a,
        Opcode::Sqrt => a.sqrt(),
        Opcode::Add => a + b,
        Opcode::Sub => a - b,
        Opcode::Mul => a * b,
        Opcode::Div => a / b,
        Opcode::Chain => select(a.equals(zero).maximum(b.equals(zero)), zero, a * b),
        Opcode::WherePositive => select(b.re.le(0.0), zero, a),
        Opcode::Select => select(a.equals(zero), c, b),
        Opcode::Eq => real(a.equals(b)),
        Opcode::Ne => real(a.equals(b).eq(0.0)),
        Opcode::Le => real(a.re.le(b.re)),
        Opcode::Math(function) => call(function, a, b)?,
        _ => return None,
    })
}

fn call<'b>(function: Function, z: Number<'b>, other: Number<'b>) -> Option<Number<'b>> {
    let x = z.re;
    let y = z.imaginary();
    let one = z.constant(1.0);
    Some(match function {
        Exp => z.exp(),
        Exp2 => (z * z.constant(LN_2)).exp(),
        Expm1 => {
            let half = (y * 0.5).call(Sin);
            complex(x.call(Expm1) * y.call(Cos) - half * half * 2.0, x.call(Exp).chain(y.call(Sin)))
        }
        Log => z.log(),
        Log2 => z.log() / z.constant(LN_2),
        Log10 => z.log() / z.constant(LN_10),
        Log1p => z.log1p(),
        Sinh => complex(x.call(Sinh) * y.call(Cos), x.call(Cosh).chain(y.call(Sin))),
        Cosh => complex(x.call(Cosh) * y.call(Cos), x.call(Sinh).chain(y.call(Sin))),
        Tanh => z.tanh(),
        Atanh => (z.log1p() - (-z).log1p()) * z.constant(0.5),
        Sin => -call(Sinh, z.times_i(), other)?.times_i(),
        Cos => call(Cosh, z.times_i(), other)?,
        Tan => -z.times_i().tanh().times_i(),
        Atan => -call(Atanh, z.times_i(), other)?.times_i(),
        Asinh => -call(Asin, z.times_i(), other)?.times_i(),
        // These three are Kahan's (1987), which cancel nowhere.
        Asin => {
            let product = (one - z).sqrt() * (one + z).sqrt();
            complex(
                x.call_with(Atan2, &[product.re]),
                ((one - z).sqrt().conj() * (one + z).sqrt()).imaginary().call(Asinh),
            )
        }
        Acos => {
            let (minus, plus) = ((one - z).sqrt(), (one + z).sqrt());
            complex(minus.re.call_with(Atan2, &[plus.re]) * 2.0, (plus.conj() * minus).imaginary().call(Asinh))
        }
        Acosh => {
            let (minus, plus) = ((z - one).sqrt(), (z + one).sqrt());
            complex((minus.conj() * plus).re.call(Asinh), minus.imaginary().call_with(Atan2, &[plus.re]) * 2.0)
        }
        Sigmoid => one / (one + (-z).exp()),
        Pow => {
            let zero = z.constant(0.0);
            let general = select(z.equals(zero) * other.re.gt(0.0), zero, (other * z.log()).exp());
            select(other.equals(zero), one, general)
        }
        // Only the slope of `asinh` has it.
        Hypot => (z * z + other * other).sqrt(),
        _ => return None,
    })
}

/// A complex value in a program.
#[derive(Clone, Copy)]
struct Number<'b> {
    re: Expr<'b>,
    /// `None` for a number that is known to be real, which spares arithmetic, and zero times infinity.
    im: Option<Expr<'b>>,
}

fn real(re: Expr) -> Number {
    Number { re, im: None }
}

fn complex<'b>(re: Expr<'b>, im: Expr<'b>) -> Number<'b> {
    Number { re, im: Some(im) }
}

fn select<'b>(test: Expr<'b>, yes: Number<'b>, no: Number<'b>) -> Number<'b> {
    Number {
        re: test.select(yes.re, no.re),
        im: yes.im.or(no.im).map(|_| test.select(yes.imaginary(), no.imaginary())),
    }
}

impl<'b> Number<'b> {
    fn constant(self, value: f64) -> Self {
        real(self.re.constant(value))
    }

    fn imaginary(self) -> Expr<'b> {
        self.im.unwrap_or_else(|| self.re.constant(0.0))
    }

    fn conj(self) -> Self {
        Self { im: self.im.map(Neg::neg), ..self }
    }

    fn conjugated_if(self, conjugates: bool) -> Self {
        if conjugates { self.conj() } else { self }
    }

    fn times_i(self) -> Self {
        complex(-self.imaginary(), self.re)
    }

    fn equals(self, other: Self) -> Expr<'b> {
        self.re.eq(other.re) * self.imaginary().eq(other.imaginary())
    }

    fn size(self) -> Expr<'b> {
        self.re.call_with(Hypot, &[self.imaginary()])
    }

    fn angle(self) -> Expr<'b> {
        self.imaginary().call_with(Atan2, &[self.re])
    }

    fn exp(self) -> Self {
        let size = self.re.call(Exp);
        let y = self.imaginary();
        complex(size * y.call(Cos), size.chain(y.call(Sin)))
    }

    fn log(self) -> Self {
        let x = self.re.abs();
        let y = self.imaginary().abs();
        let (large, small) = (x.maximum(y), x.minimum(y));
        // Near the unit circle, the size has lost the digits that its logarithm consists of.
        let near = ((large - 1.0) * (large + 1.0) + small * small).call(Log1p) * 0.5;
        complex((large.gt(0.5) * large.lt(2.0)).select(near, self.size().call(Log)), self.angle())
    }

    fn log1p(self) -> Self {
        let x = self.re;
        let y = self.imaginary();
        let sum = self + self.constant(1.0);
        let near = (x * (x + 2.0) + y * y).call(Log1p) * 0.5;
        complex(x.abs().maximum(y.abs()).lt(0.5).select(near, sum.size().call(Log)), sum.angle())
    }

    fn sqrt(self) -> Self {
        let (x, y) = (self.re, self.imaginary());
        let larger = (x.abs() * 0.5 + self.size() * 0.5).sqrt();
        let smaller = larger.eq(0.0).select(y, y / (larger * 2.0));
        let is_below = y.lt(0.0).maximum((1.0 / y).lt(0.0));
        select(x.lt(0.0), complex(smaller.abs(), is_below.select(-larger, larger)), complex(larger, smaller))
    }

    fn tanh(self) -> Self {
        // From here on the real part is ±1 even in `f64`, and the squares below could overflow in `f32`.
        const FAR: f64 = 20.0;
        let (x, y) = (self.re, self.imaginary());
        let (tan, sinh) = (y.call(Tan), x.call(Sinh));
        let secant_squared = tan * tan + 1.0;
        let divisor = secant_squared * sinh * sinh + 1.0;
        let far = complex(x.sign(), tan / secant_squared * 4.0 * (x.abs() * -2.0).call(Exp));
        select(x.abs().gt(FAR), far, complex(secant_squared * x.call(Cosh) * sinh / divisor, tan / divisor))
    }
}

impl Neg for Number<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        Self { re: -self.re, im: self.im.map(Neg::neg) }
    }
}

impl Add for Number<'_> {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { re: self.re + other.re, im: self.im.into_iter().chain(other.im).reduce(Add::add) }
    }
}

impl Sub for Number<'_> {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        let im = match (self.im, other.im) {
            (Some(a), Some(b)) => Some(a - b),
            (a, b) => a.or(b.map(Neg::neg)),
        };
        Self { re: self.re - other.re, im }
    }
}

impl Mul for Number<'_> {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        match (self.im, other.im) {
            (Some(a), Some(b)) => complex(self.re * other.re - a * b, self.re * b + a * other.re),
            (a, b) => Self { re: self.re * other.re, im: a.map(|a| a * other.re).or(b.map(|b| self.re * b)) },
        }
    }
}

impl Div for Number<'_> {
    type Output = Self;

    /// Smith's method (1962), which squares nothing.
    fn div(self, other: Self) -> Self {
        let Some(im) = other.im else { return Self { re: self.re / other.re, im: self.im.map(|im| im / other.re) } };
        // Both are first turned so that the divisor's real part is its larger.
        let is_steep = im.abs().gt(other.re.abs());
        let [above, below] = [self, other].map(|number| select(is_steep, number.times_i(), number));
        let ratio = below.imaginary().eq(0.0).select(0.0, below.imaginary() / below.re);
        let x = above.re;
        let y = above.imaginary();
        let divisor = below.re + below.imaginary() * ratio;
        complex((x + y * ratio) / divisor, (y - x * ratio) / divisor)
    }
}
