//! The kernel being written on this thread: its statements, launch parameters and control flow.

use std::cell::RefCell;
use std::hash::{DefaultHasher, Hash, Hasher};

use gannet_kernels::Dtype;

use super::{Buffer, BufferUse, Expression, Kernel, Operand, Place, Shared, Source, Statement, Type, Value};
use crate::fault::{self, Complaint};
use crate::{Array, Capabilities};

/// A kernel and what one launch gives it.
#[derive(Default)]
pub(crate) struct Recording {
    pub(super) capabilities: Capabilities,
    pub(super) threads: u32,
    pub(super) body: Vec<Statement>,
    pub(super) buffers: Vec<BufferUse>,
    pub(super) shared: Vec<(Type, u32)>,
    /// The arrays through which threads exchange values, reused from one exchange to the next.
    pub(super) exchanges: Vec<Shared>,
    names: u32,
    /// The script's slot behind each buffer.
    pub(crate) slots: Vec<usize>,
    pub(crate) parameters: Vec<u32>,
    /// What each check says when it fails, by the tag that it then leaves.
    pub(crate) complaints: Vec<(u32, Complaint)>,
}

thread_local! {
    static CURRENT: RefCell<Option<Recording>> = const { RefCell::new(None) };
}

/// Runs `write` and returns what it recorded.
pub(crate) fn record<R>(capabilities: Capabilities, threads: u32, write: impl FnOnce() -> R) -> (Recording, R) {
    let outer = CURRENT.replace(Some(Recording { capabilities, threads, ..Recording::default() }));
    let result = write();
    (CURRENT.replace(outer).expect("it was installed above"), result)
}

pub(super) fn with<R>(change: impl FnOnce(&mut Recording) -> R) -> R {
    CURRENT.with_borrow_mut(|current| change(current.as_mut().expect("values exist only while a kernel is written")))
}

impl Recording {
    pub(crate) fn take_kernel(&mut self) -> Kernel {
        let threads = self.threads;
        let parameters = self.parameters.len() as u32;
        let buffers = std::mem::take(&mut self.buffers);
        let shared = std::mem::take(&mut self.shared);
        let body = std::mem::take(&mut self.body);
        let mut hasher = DefaultHasher::new();
        (threads, parameters, &buffers, &shared, &body).hash(&mut hasher);
        Kernel { fingerprint: hasher.finish(), threads, parameters, buffers, shared, body }
    }
}

pub(super) fn push(statement: Statement) {
    with(|recording| recording.body.push(statement));
}

pub(super) fn new_number() -> u32 {
    with(|recording| {
        recording.names += 1;
        recording.names
    })
}

pub(super) fn new_name(ty: Type) -> Value {
    Value { ty, source: Source::Named(new_number()) }
}

/// The kernel's buffer for the slot of `array`.
pub(super) fn buffer_of(array: &Array) -> u32 {
    with(|recording| {
        if let Some(known) = recording.slots.iter().position(|&slot| slot == array.slot) {
            return known as u32;
        }
        recording.slots.push(array.slot);
        recording.buffers.push(BufferUse { dtype: array.dtype, written: false, atomic: false });
        recording.slots.len() as u32 - 1
    })
}

pub(super) fn emit(ty: Type, expression: Expression) -> Value {
    let value = new_name(ty);
    push(Statement::Let(value, expression));
    value
}

/// The thread's number in its group.
pub fn thread() -> Value {
    Value { ty: Type::U32, source: Source::Thread }
}

/// The group's number in the launch.
pub fn group() -> Value {
    Value { ty: Type::U32, source: Source::Group }
}

/// A `U32` given with the launch.
pub fn word(bits: u32) -> Value {
    with(|recording| {
        recording.parameters.push(bits);
        Value { ty: Type::U32, source: Source::Parameter(recording.parameters.len() as u32 - 1) }
    })
}

/// A length or position given with the launch. Arrays are short enough for any of theirs to fit.
pub fn size(len: usize) -> Value {
    word(u32::try_from(len).unwrap_or(u32::MAX))
}

/// An `I64` given with the launch.
pub fn long(value: i64) -> Value {
    Value::join(word(value as u32), word((value >> 32) as u32))
}

/// A number given with the launch, converted as `as` does.
pub fn number(value: f64, ty: Type) -> Value {
    let bits = Value::constant(value, ty).bits().expect("it is a constant");
    let (low, high) = (|| word(bits as u32), || word((bits >> 32) as u32));
    match ty {
        Type::Bool => low().ne(0),
        Type::U32 | Type::I32 | Type::F32 => low().bitcast(ty),
        Type::I64 => Value::join(low(), high()),
        Type::U64 | Type::F64 => ((high().to(Type::U64) << 32) | low().to(Type::U64)).bitcast(ty),
    }
}

/// A variable.
#[derive(Clone, Copy)]
pub struct Local(Value);

impl Local {
    /// A variable of the type of `first`, which it holds.
    pub fn new(first: Value) -> Self {
        let variable = new_name(first.ty);
        push(Statement::Declare(variable, first));
        Self(variable)
    }

    /// What it holds now.
    pub fn get(self) -> Value {
        emit(self.0.ty, Expression::Get(self.0))
    }

    /// Changes what it holds.
    pub fn set(self, value: impl Operand) {
        push(Statement::Set(self.0, value.of_type(self.0.ty)));
    }
}

/// Runs `then` in the threads where `condition` holds.
pub fn when(condition: Value, then: impl FnOnce()) {
    match condition.of_type(Type::Bool).bits() {
        Some(0) => {}
        Some(_) => then(),
        None => {
            push(Statement::If(condition));
            then();
            push(Statement::End);
        }
    }
}

/// Runs `then` in the threads where `condition` holds, and `otherwise` in the rest.
pub fn branch(condition: Value, then: impl FnOnce(), otherwise: impl FnOnce()) {
    push(Statement::If(condition.of_type(Type::Bool)));
    then();
    push(Statement::Else);
    otherwise();
    push(Statement::End);
}

/// Runs `body` until it leaves by [`leave_if`].
///
/// Keep a thread's turns, of all its loops together, under 65,000 whatever the operands' sizes: Mesa's software
/// device stops there without a word, and a desktop's watchdog ends kernels that run for seconds.
pub fn repeat(body: impl FnOnce()) {
    push(Statement::Loop(None));
    body();
    push(Statement::End);
}

/// Leaves the innermost loop if `condition` holds.
pub fn leave_if(condition: Value) {
    push(Statement::LeaveIf(condition.of_type(Type::Bool)));
}

/// Runs `body` for the `U32`s `start`, `start + step` and so on below `end`. See [`repeat`] for the limit.
pub fn for_range(start: impl Operand, end: impl Operand, step: impl Operand, body: impl FnOnce(Value)) {
    let range @ [start, end, step] = [start.of_type(Type::U32), end.of_type(Type::U32), step.of_type(Type::U32)];
    let counter = Local::new(start);
    push(Statement::Loop(Some(range)));
    let index = counter.get();
    leave_if(index.ge(end));
    body(index);
    counter.set(index + step);
    push(Statement::End);
}

/// Waits for the whole group, and for its writes to shared memory. Every thread of the group must reach it.
pub fn barrier() {
    push(Statement::Barrier);
}

fn complain_unless(holds: Value, complaint: Complaint, found: Value) {
    let tag = fault::new_tag();
    with(|recording| recording.complaints.push((tag, complaint)));
    when(!holds, || {
        let record = Buffer::new(Array::faults());
        let first = record.atomic_max(fault::TAKEN, Value::constant(1.0, Type::I32)).eq(0);
        when(first, || {
            for (at, bits) in [(fault::TAG, word(tag)), (fault::LOW, found.to(Type::U32)), (fault::HIGH, found.high())]
            {
                record.store(at, bits);
            }
        });
    });
}

/// Whether a check in an earlier kernel of this host thread has failed, and no read has reported that yet.
pub fn has_failed() -> Value {
    emit(Type::I32, Expression::Load(Place::Buffer(buffer_of(&Array::faults())), fault::TAKEN.into())).ne(0)
}

/// Unless `holds`, makes the next read from the device fail with a domain error that says `cause`.
pub fn check(holds: Value, cause: &'static str) {
    check_with(holds, gannet_kernels::Error::Domain(cause));
}

/// [`check`] with any error.
pub fn check_with(holds: Value, error: gannet_kernels::Error) {
    complain_unless(holds, Complaint::Fixed(error), Value::constant(0.0, Type::I64));
}

/// A user's `index` into an axis of `len` as a `U32` position, counted from the end if it is negative and `wraps`,
/// and whether it is in range. If not, the position is 0 and the next read from the device fails with an index error.
pub fn check_index(index: Value, len: usize, wraps: bool) -> (Value, Value) {
    let index = index.cast(Dtype::I64);
    let low = index.to(Type::U32);
    let high = index.high();
    let end = size(len);
    let mut position = low;
    let mut valid = high.eq(0) & low.lt(end);
    if wraps {
        let from_end = high.eq(u32::MAX) & (low + end).lt(low);
        (position, valid) = (from_end.select(low + end, low), valid | from_end);
    }
    complain_unless(valid, Complaint::Index(len), index);
    (valid.select(position, 0), valid)
}
