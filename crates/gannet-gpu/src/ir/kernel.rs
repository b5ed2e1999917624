//! A kernel as data, which is what printers read and caches compare.

use std::hash::{Hash, Hasher};

use gannet_kernels::Dtype;
use gannet_kernels::math::Function;

use super::{CooperativeStatement, CudaStatement};

/// The type of a value. Integers wrap.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Type {
    /// A condition.
    Bool,
    /// Positions and counts, and the bits of elements narrower than a word.
    U32,
    /// A signed word.
    I32,
    /// Two words where the target has no such type, and slower than the others.
    I64,
    /// The bits of an `F64`, on devices that have that.
    U64,
    /// Single precision. Subnormal numbers may become zero in arithmetic.
    F32,
    /// Double precision, on devices that have it.
    F64,
}

impl Type {
    /// The type of an element's bits in memory.
    pub fn stored(dtype: Dtype) -> Self {
        match dtype {
            Dtype::F32 => Self::F32,
            Dtype::F64 => Self::F64,
            Dtype::I64 => Self::I64,
            Dtype::I32 => Self::I32,
            _ => Self::U32,
        }
    }

    /// The type in which an element is loaded: `F32` for half floats, `I32` for signed bytes, `U32` for other ones.
    pub fn of(dtype: Dtype) -> Self {
        match dtype {
            Dtype::F16 | Dtype::BF16 => Self::F32,
            Dtype::I8 => Self::I32,
            _ => Self::stored(dtype),
        }
    }

    /// Whether it is `F32` or `F64`.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64)
    }

    /// The bytes that a value takes in shared memory.
    pub fn size(self) -> u32 {
        if matches!(self, Self::I64 | Self::U64 | Self::F64) { 8 } else { 4 }
    }
}

/// Where a value comes from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Source {
    /// These bits.
    Constant(u64),
    /// The `U32` given with each launch at this place.
    Parameter(u32),
    /// The [`Statement::Let`], [`Statement::Declare`] or argument of this number.
    Named(u32),
    /// The thread's number in its group.
    Thread,
    /// The group's number in the launch.
    Group,
}

/// A scalar in each thread. The operators take another value of the same type, or a literal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Value {
    /// Its type.
    pub ty: Type,
    /// Where it comes from.
    pub source: Source,
}

/// An operation on one value. Those that are not obvious are described at their methods of [`Value`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "see above")]
pub enum Unary {
    Neg,
    Not,
    Abs,
    Sqrt,
    Round,
    Exp2,
    Log2,
    /// To the result's type: between numbers, and never to or from `Bool`. A float must fit its integer.
    Convert,
    Bitcast,
    Pin,
    High,
    /// The `F32` of the `f16` whose bits are the lower half of a `U32`.
    Widen,
}

/// An operation on two values of one type, but for shifts, whose count is a `U32` below the width.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "described at their methods of `Value`")]
pub enum Binary {
    Add,
    Sub,
    Mul,
    /// Integers truncate. Their divisor is not 0, nor -1 if they are signed.
    Div,
    /// Of `U32` only.
    Rem,
    And,
    Or,
    Xor,
    /// Of 32-bit integers and `U64`.
    Shl,
    /// Of 32-bit integers and `U64`.
    Shr,
    Min,
    Max,
    MulHigh,
    Join,
    /// Comparisons are false on NaN, whatever the target's compiler assumes.
    Eq,
    Lt,
    Le,
}

/// An array that a kernel indexes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Place {
    /// This entry of [`Kernel::buffers`], whose elements have the type [`Type::stored`].
    Buffer(u32),
    /// This entry of [`Kernel::shared`].
    Shared(u32),
}

/// What a [`Statement::Let`] computes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Expression {
    /// The present content of a declared variable.
    Get(Value),
    /// An operation on one value.
    Unary(Unary, Value),
    /// An operation on two values.
    Binary(Binary, Value, Value),
    /// `a * b + c` of floats, rounded once or twice.
    MulAdd(Value, Value, Value),
    /// The `U32` whose lower and upper halves are two `F32`s, rounded to this half float.
    Narrow(Dtype, Value, Value),
    /// The second if the first holds, else the third.
    Select(Value, Value, Value),
    /// The element at an index.
    Load(Place, Value),
    /// Raises the element of an `I32` buffer at the index to at least the value, atomically, and gives the old one.
    AtomicMax(u32, Value, Value),
    /// The 32-bit value in the thread whose number differs in these bits, which are below the subgroup size.
    Shuffle(Value, u32),
    /// The [`routine`](super::routine) of the result's type, on as many arguments as it takes.
    Call(Function, [Value; 3]),
}

/// One line of a kernel. Blocks are closed by [`Self::End`].
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Statement {
    /// Names a result.
    Let(Value, Expression),
    /// Makes a variable with a first content.
    Declare(Value, Value),
    /// Changes a variable.
    Set(Value, Value),
    /// Writes at an index, leaving the neighbours alone even where they share a word.
    Store(Place, Value, Value),
    /// Writes a whole `U32` of a buffer of narrow elements, at the index of the first, which starts a word.
    StoreWord(u32, Value, Value),
    /// Names the four 32-bit values at 4 times the index in this shared array, which only quads touch.
    LoadQuad([Value; 4], u32, Value),
    /// Writes the four 32-bit values at 4 times the index in this shared array, which only quads touch.
    StoreQuad(u32, Value, [Value; 4]),
    /// Opens a block that runs if the condition holds.
    If(Value),
    /// Closes that block and opens its alternative.
    Else,
    /// Opens a block that repeats. If it counts, its start, end and step are given, for the estimate of its work.
    Loop(Option<[Value; 3]>),
    /// Leaves the innermost loop if the condition holds.
    LeaveIf(Value),
    /// Closes a block.
    End,
    /// Waits for the whole group, and for its writes to shared memory.
    Barrier,
    /// What only CUDA has.
    Cuda(Box<CudaStatement>),
    /// What only WGSL has.
    Cooperative(CooperativeStatement),
}

/// How a kernel uses a buffer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct BufferUse {
    /// Its elements.
    pub dtype: Dtype,
    /// Whether it is written.
    pub written: bool,
    /// Whether an atomic operation or a store of part of a word touches it.
    pub atomic: bool,
}

/// A function of floats.
#[derive(Debug)]
pub struct Routine {
    /// Its arguments.
    pub arguments: Vec<Value>,
    /// Its body, which calls no other routine.
    pub body: Vec<Statement>,
    /// What it returns.
    pub result: Value,
}

/// A program that each thread of each group runs. No two of its buffers overlap if one is written.
#[derive(Debug, PartialEq, Eq)]
pub struct Kernel {
    /// A hash of the rest, first so that unequal kernels compare quickly.
    pub(super) fingerprint: u64,
    /// The threads in a group.
    pub threads: u32,
    /// How many words are given with each launch.
    pub parameters: u32,
    /// The buffers given with each launch.
    pub buffers: Vec<BufferUse>,
    /// The type and length of each array that a group shares. They start with unspecified content.
    pub shared: Vec<(Type, u32)>,
    /// The statements.
    pub body: Vec<Statement>,
}

impl Hash for Kernel {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.fingerprint.hash(state);
    }
}

impl Kernel {
    /// What each `Let` of the body computes, with its type.
    pub fn expressions(&self) -> impl Iterator<Item = (Type, &Expression)> {
        self.body.iter().filter_map(|statement| match statement {
            Statement::Let(value, expression) => Some((value.ty, expression)),
            _ => None,
        })
    }

    /// Whether this entry of [`Self::shared`] is read and written four values at a time.
    pub fn holds_quads(&self, shared: u32) -> bool {
        self.body.iter().any(|statement| match statement {
            Statement::StoreQuad(array, ..) => *array == shared,
            Statement::Cuda(statement) => {
                matches!(**statement, CudaStatement::Copy { target, .. } if target.0 == shared)
            }
            _ => false,
        })
    }

    /// Whether this entry of [`Self::shared`] holds its `F32`s as `f16`.
    pub fn holds_halves(&self, shared: u32) -> bool {
        self.body.iter().any(|statement| {
            matches!(*statement, Statement::Cooperative(CooperativeStatement::StoreHalf(array, ..)) if array == shared)
        })
    }

    /// The routines that it calls, each once.
    pub fn calls(&self) -> Vec<(Function, Type)> {
        let mut calls = Vec::new();
        for (ty, expression) in self.expressions() {
            if let &Expression::Call(function, _) = expression
                && !calls.contains(&(function, ty))
            {
                calls.push((function, ty));
            }
        }
        calls
    }
}
