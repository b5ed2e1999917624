//! Copies of weights in the layouts that kernels want, made once and not on every run.

use gannet_core::ir::{self, Action, Func, Spec};
use gannet_core::{Device, Result, Tensor};
use gannet_kernels::Layout;

use super::{Role, Schedule, Storage, Value};

/// The copies of one plan may take this share of the memory of its weights, so that a model's memory is not doubled.
const SHARE: usize = 4;
/// Or this much, which holds the weights of a recurrent layer or of a small image model's first stages.
const ALWAYS_ALLOWED: usize = 4 << 20;

/// A copy of a part of an argument, which a run takes as a further argument.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Preparation {
    /// The argument's place.
    pub(crate) argument: usize,
    /// Where the argument began in its memory when it was traced.
    offset: usize,
    part: Layout,
    pub(crate) layout: Layout,
}

pub(super) struct Preparer {
    /// For each argument, whether it is steady.
    is_steady: Vec<bool>,
    bytes_left: usize,
    /// Each original, with its copy.
    made: Vec<(Value, Value)>,
}

fn bytes(spec: &Spec) -> usize {
    spec.layout.numel().saturating_mul(spec.dtype.size_of())
}

impl Preparer {
    pub(super) fn new(func: &Func, roles: &[Role]) -> Self {
        let steady = func.inputs.iter().zip(roles).filter(|(_, role)| **role == Role::Steady).map(|(&input, _)| input);
        let constants = func.nodes.iter().filter(|node| matches!(node.action, Action::Constant(_)));
        let weights = steady.chain(constants.map(|node| node.results.start)).map(|value| &func.specs[value]);
        let held = weights.filter(|spec| !spec.layout.is_broadcast()).map(bytes).fold(0, usize::saturating_add);
        let is_steady = roles.iter().filter(|&&role| !role.is_replaced()).map(|&role| role == Role::Steady).collect();
        Self { is_steady, bytes_left: ALWAYS_ALLOWED.max(held / SHARE), made: Vec::new() }
    }

    /// `value` in `layout`, if it is steady and there is room for a lasting copy.
    pub(super) fn copy(&mut self, schedule: &mut Schedule, value: Value, layout: Layout) -> Result<Option<Value>> {
        let spec = Spec { layout, ..value.spec };
        let whole = &schedule.buffers[value.buffer];
        let is_steady = match whole.storage {
            Storage::Argument(place) => self.is_steady.get(place) == Some(&true),
            ref storage => matches!(storage, Storage::Constant(_)),
        };
        if !is_steady || spec.device != Device::Cpu || layout.numel() == 0 {
            return Ok(None);
        }
        if let Some(&(_, copy)) = self.made.iter().find(|(original, copy)| *original == value && copy.spec == spec) {
            return Ok(Some(copy));
        }
        let Some(bytes_left) = self.bytes_left.checked_sub(bytes(&spec)) else { return Ok(None) };
        let storage = match whole.storage {
            Storage::Argument(argument) => {
                let offset = whole.spec.layout.offset();
                schedule.preparations.push(Preparation { argument, offset, part: value.spec.layout, layout });
                Storage::Argument(self.is_steady.len() + schedule.preparations.len() - 1)
            }
            Storage::Constant(ref tensor) => {
                Storage::Constant(ir::relaid("compile", &ir::view(tensor, value.spec.layout), layout)?)
            }
            _ => return Ok(None),
        };
        let copy = schedule.add_buffer(storage, spec);
        self.bytes_left = bytes_left;
        self.made.push((value, copy));
        Ok(Some(copy))
    }
}

impl Preparation {
    /// The part that is copied, in the memory of `argument`.
    pub(crate) fn part_of(&self, argument: &Tensor) -> Layout {
        super::run::moved_along(&self.part, self.offset, argument)
    }
}

impl Schedule {
    /// The copies that a run takes after its arguments.
    pub(crate) fn preparations(&self) -> &[Preparation] {
        &self.preparations
    }

    /// Whether the argument at `place` is as it was traced.
    pub(crate) fn takes(&self, place: usize, argument: &Tensor) -> bool {
        let buffer =
            self.buffers.iter().find(|buffer| matches!(buffer.storage, Storage::Argument(own) if own == place));
        buffer.is_some_and(|buffer| ir::spec(argument).is_like(&buffer.spec))
    }
}
