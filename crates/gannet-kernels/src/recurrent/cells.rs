//! The arithmetic of one step for some units of one item.

use super::Cell;
use crate::math::{sigmoid, tanh};
use crate::simd::{load_some, prefetch_vector, store_some, vectors};

/// Each pointer is at the first of `len` units. Where there is a value for each gate, they lie `apart`.
pub(super) struct ForwardRow<T> {
    pub cell: Cell,
    pub len: usize,
    pub apart: usize,
    pub driven: *const T,
    /// The hidden state's share of the gates.
    pub recurrent: *const T,
    pub recurrent_apart: usize,
    /// An LSTM's cell state, or a GRU's hidden state, before the step.
    pub old: *const T,
    /// An LSTM's cell state after it.
    pub memory: *mut T,
    /// The new hidden state goes to both.
    pub hidden: [*mut T; 2],
    pub saved: Option<*mut T>,
}

simd! {
    /// # Safety
    /// The row's memory is valid, and nothing else touches what it writes.
    pub(super) unsafe fn forward<T, V>(row: &ForwardRow<T>) {
        let (gates, saves) = (row.cell.gates(), row.cell.saved());
        for (at, left) in vectors::<V>(row.len) {
            // SAFETY: the caller's promise.
            unsafe {
                // The next step's values follow this one's.
                let driven = |gate: usize| {
                    prefetch_vector::<V>(row.driven.wrapping_add((gates + gate) * row.apart + at));
                    load_some::<V>(row.driven.add(gate * row.apart + at), left)
                };
                let recurrent = |gate: usize| load_some::<V>(row.recurrent.add(gate * row.recurrent_apart + at), left);
                let save = |place: usize, value: V| {
                    if let Some(saved) = row.saved {
                        prefetch_vector::<V>(saved.wrapping_add((saves + place) * row.apart + at));
                        store_some(value, saved.add(place * row.apart + at), left);
                    }
                    value
                };
                let old = load_some::<V>(row.old.add(at), left);
                let first = save(0, sigmoid(driven(0) + recurrent(0)));
                let second = save(1, sigmoid(driven(1) + recurrent(1)));
                let hidden = if row.cell == Cell::Lstm {
                    let new = save(2, tanh(driven(2) + recurrent(2)));
                    let output = save(3, sigmoid(driven(3) + recurrent(3)));
                    let memory = save(4, second * old + first * new);
                    store_some(memory, row.memory.add(at), left);
                    output * tanh(memory)
                } else {
                    let new = save(2, tanh(driven(2) + first * save(3, recurrent(2))));
                    new + second * (old - new)
                };
                prefetch_vector::<V>(row.hidden[0].wrapping_add(row.apart + at));
                store_some(hidden, row.hidden[0].add(at), left);
                store_some(hidden, row.hidden[1].add(at), left);
            }
        }
    }
}

/// As [`ForwardRow`]. All but `saved` and `old` are gradients.
pub(super) struct BackwardRow<T> {
    pub cell: Cell,
    pub len: usize,
    pub apart: usize,
    pub saved: *const T,
    pub old: *const T,
    /// Of the new hidden state, from the layer's output and from the next step's gates.
    pub grad_hidden: *const T,
    pub grad_through_weight: Option<*const T>,
    /// Of what is `old` to the next step, and of what is to this one.
    pub old_direct: Option<*const T>,
    pub direct: *mut T,
    pub driven: *mut T,
    /// That of the hidden state's share of the gates goes to both.
    pub recurrent: [*mut T; 2],
}

simd! {
    /// # Safety
    /// As for [`forward`].
    pub(super) unsafe fn backward<T, V>(row: &BackwardRow<T>) {
        let gates = row.cell.gates();
        let saves = row.cell.saved();
        let zero = V::constant(0.0);
        let one = V::constant(1.0);
        for (at, left) in vectors::<V>(row.len) {
            // SAFETY: the caller's promise.
            unsafe {
                let load = |from: *const T| load_some::<V>(from.add(at), left);
                let load_or_zero = |from: Option<*const T>| if let Some(from) = from { load(from) } else { zero };
                // The values of the step before lie before this one's.
                let saved = |place: usize| {
                    prefetch_vector::<V>(row.saved.wrapping_add(place * row.apart + at).wrapping_sub(saves * row.apart));
                    load(row.saved.add(place * row.apart))
                };
                let write = |gate: usize, driven: V, recurrent: V| {
                    let place = gate * row.apart + at;
                    prefetch_vector::<V>(row.driven.wrapping_add(place).wrapping_sub(gates * row.apart));
                    store_some(driven, row.driven.add(place), left);
                    store_some(recurrent, row.recurrent[0].add(place), left);
                    store_some(recurrent, row.recurrent[1].add(place), left);
                };
                let write_both = |gate: usize, slope: V| write(gate, slope, slope);
                prefetch_vector::<V>(row.grad_hidden.wrapping_add(at).wrapping_sub(row.apart));
                let grad_hidden = load(row.grad_hidden) + load_or_zero(row.grad_through_weight);
                let direct = load_or_zero(row.old_direct);
                let old = load(row.old);
                let first = saved(0);
                let second = saved(1);
                let new = saved(2);
                let direct = if row.cell == Cell::Lstm {
                    let output = saved(3);
                    let squashed = tanh(saved(4));
                    let memory = direct + grad_hidden * output * (one - squashed * squashed);
                    write_both(0, memory * new * (first * (one - first)));
                    write_both(1, memory * old * (second * (one - second)));
                    write_both(2, memory * first * (one - new * new));
                    write_both(3, grad_hidden * squashed * (output * (one - output)));
                    memory * second
                } else {
                    let hidden = grad_hidden + direct;
                    let for_new = hidden * (one - second) * (one - new * new);
                    write_both(0, for_new * saved(3) * (first * (one - first)));
                    write_both(1, hidden * (old - new) * (second * (one - second)));
                    write(2, for_new, for_new * first);
                    hidden * second
                };
                store_some(direct, row.direct.add(at), left);
            }
        }
    }
}
