//! Combining values across the threads of a group.

use super::builder::{emit, with};
use super::{Expression, Shared, Type, Value, barrier, thread};

/// The most values that a thread reads between two barriers.
const RADIX: u32 = 8;

/// `values` combined over teams of `count` threads that are `stride` apart; every thread gets its team's result.
///
/// Both numbers are powers of two, and every thread of the group must get here. `combine` is commutative; it is
/// applied in a fixed tree, so the result is repeatable.
pub fn across<const N: usize>(
    count: u32,
    stride: u32,
    mut values: [Value; N],
    combine: impl Fn([Value; N], [Value; N]) -> [Value; N],
) -> [Value; N] {
    let narrow = values.iter().all(|value| matches!(value.ty, Type::U32 | Type::I32 | Type::F32));
    let subgroup = if narrow { with(|recording| recording.capabilities.subgroup) } else { 0 };
    let (mut distance, end) = (stride, stride * count);
    while distance < end.min(subgroup) {
        values = combine(values, values.map(|value| emit(value.ty, Expression::Shuffle(value, distance))));
        distance *= 2;
    }
    while distance < end {
        let radix = RADIX.min(end / distance);
        let arrays = exchanges(values.map(|value| value.ty));
        arrays.iter().zip(values).for_each(|(array, value)| array.store(thread(), value));
        barrier();
        let first = thread() & !((radix - 1) * distance);
        let mut parts: Vec<_> = (0..radix).map(|at| arrays.map(|array| array.load(first + at * distance))).collect();
        barrier();
        while parts.len() > 1 {
            parts = parts.chunks_exact(2).map(|pair| combine(pair[0], pair[1])).collect();
        }
        (values, distance) = (parts[0], distance * radix);
    }
    values
}

/// Distinct shared arrays of these types with a place for each thread.
fn exchanges<const N: usize>(types: [Type; N]) -> [Shared; N] {
    let (mut unused, threads) = with(|recording| (recording.exchanges.clone(), recording.threads));
    types.map(|ty| match unused.iter().position(|array| array.ty == ty) {
        Some(at) => unused.remove(at),
        None => {
            let array = Shared::new(ty, threads);
            with(|recording| recording.exchanges.push(array));
            array
        }
    })
}
