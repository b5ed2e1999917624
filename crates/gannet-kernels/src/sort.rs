//! The order of the elements along an axis.
//!
//! Each element becomes one unsigned entry: a key that orders as it does, above its position. No two entries are
//! equal, so any way to sort them is stable and gives the same result.

use bytemuck::Pod;

use crate::buffer::Scratch;
use crate::pool::{self, Shared};
use crate::{ArrayMut, ArrayRef, Dims, Dtype, Result};

/// Keys made at a time, and how many of them are compared at once with the worst that is kept.
const BLOCK: usize = 256;
const GROUP: usize = 32;
/// The time to sort one element, in the units of [`pool::task_count`].
const SORT_COST: usize = 100;

/// Writes to the `I64` array `out` the first positions along `axis` in the order of `input`'s values, as many as fit.
/// Equal values keep their order, and NaN is largest. `input` is `F32`, `F64` or `I64`; any layouts will do.
pub fn argsort(input: ArrayRef, axis: usize, descending: bool, out: ArrayMut) -> Result {
    if out.layout().numel() == 0 {
        return Ok(());
    }
    let (job, flip) = (Job { input, axis, out }, if descending { u64::MAX } else { 0 });
    // Adding zero makes -0 equal to 0.
    macro_rules! float_key {
        ($float:ty, $signed:ty, $key:ty) => {
            |x: $float| {
                let bits = (x + 0.0).to_bits();
                let key = bits ^ ((bits as $signed >> (<$key>::BITS - 1)) as $key | <$signed>::MIN as $key);
                (if x.is_nan() { <$key>::MAX } else { key }) ^ flip as $key
            }
        };
    }
    match input.dtype() {
        Dtype::F32 if u32::try_from(input.shape()[axis]).is_ok() => job.run(float_key!(f32, i32, u32)),
        Dtype::F32 => job.run(|x: f32| u64::from(float_key!(f32, i32, u32)(x))),
        Dtype::F64 => job.run(float_key!(f64, i64, u64)),
        _ => job.run(|x: i64| (x ^ i64::MIN) as u64 ^ flip),
    }
}

trait Key: Pod + Ord {
    type Entry: Pod + Ord + Send + Sync;
    fn entry(self, position: usize) -> Self::Entry;
    /// The key and the position.
    fn parts(entry: Self::Entry) -> (Self, i64);
}

macro_rules! keys {
    ($($key:ty: $entry:ty),*) => {$(
        impl Key for $key {
            type Entry = $entry;
            fn entry(self, position: usize) -> $entry {
                <$entry>::from(self) << Self::BITS | position as $entry
            }
            fn parts(entry: $entry) -> (Self, i64) {
                ((entry >> Self::BITS) as Self, entry as Self as i64)
            }
        }
    )*};
}

keys!(u32: u64, u64: u128);

struct Job<'a> {
    input: ArrayRef<'a>,
    axis: usize,
    out: ArrayMut<'a>,
}

impl Job<'_> {
    fn run<T: Pod, K: Key>(mut self, key: impl Fn(T) -> K + Sync) -> Result {
        let (layouts, axis) = ([self.input.layout(), self.out.layout()], self.axis);
        let others: Dims = (0..layouts[0].rank()).filter(|&other| other != axis).collect();
        let (lanes, steps) = (layouts.map(|all| all.permute(&others)), layouts.map(|all| all.strides()[axis]));
        let [len, wanted] = layouts.map(|all| all.shape()[axis]);
        assert!(lanes[0].shape() == lanes[1].shape() && wanted <= len, "the output does not fit");
        let (from, to) = (Shared::new(self.input.first::<T>()), Shared::new(self.out.first::<i64>()));
        pool::try_for_ranges(lanes[0].numel(), 2 * len + SORT_COST * wanted, |range| {
            let mut entries = Scratch::<K::Entry>::new(len.min(2 * wanted + GROUP))?;
            for lane in range {
                let first = from.get().wrapping_offset(lanes[0].distance(lane));
                let keys = |start: usize, keys: &mut [K]| {
                    // SAFETY: `smallest` asks only for positions of the lane.
                    let read = |at: usize, step: isize| key(unsafe { *first.offset((start + at) as isize * step) });
                    match steps[0] {
                        1 => keys.iter_mut().enumerate().for_each(|(at, key)| *key = read(at, 1)),
                        step => keys.iter_mut().enumerate().for_each(|(at, key)| *key = read(at, step)),
                    }
                };
                let places = to.get().wrapping_offset(lanes[1].distance(lane));
                for (rank, &entry) in smallest(&keys, len, wanted, &mut entries).iter().enumerate() {
                    // SAFETY: this lane of `out` is as long as the result, and this task's alone.
                    unsafe { *places.offset(rank as isize * steps[1]) = K::parts(entry).1 };
                }
            }
            Ok(())
        })
    }
}

/// The `wanted` smallest entries of a lane, sorted. Whenever `entries` is full it is cut back to those, and from then
/// on only keys below the worst of them get in.
fn smallest<'a, K: Key>(
    keys: &dyn Fn(usize, &mut [K]),
    len: usize,
    wanted: usize,
    entries: &'a mut [K::Entry],
) -> &'a [K::Entry] {
    let (mut block, mut count, mut worst) = ([K::zeroed(); BLOCK], 0, None);
    for start in (0..len).step_by(BLOCK) {
        let block = &mut block[..BLOCK.min(len - start)];
        keys(start, block);
        for (group, first) in block.chunks(GROUP).zip((start..).step_by(GROUP)) {
            if worst.is_some_and(|worst| !group.iter().fold(false, |any, &key| any | (key < worst))) {
                continue;
            }
            if count + group.len() > entries.len() {
                (worst, count) = (Some(K::parts(*entries[..count].select_nth_unstable(wanted - 1).1).0), wanted);
            }
            for (at, &key) in group.iter().enumerate() {
                entries[count] = key.entry(first + at);
                count += usize::from(worst.is_none_or(|worst| key < worst));
            }
        }
    }
    if count > wanted {
        entries[..count].select_nth_unstable(wanted - 1);
    }
    sort_in_parallel(&mut entries[..wanted]);
    &entries[..wanted]
}

/// Halves the entries at their median, and the halves in turn, until there is a part for each thread.
fn sort_in_parallel<E: Ord + Send>(entries: &mut [E]) {
    let wanted = pool::task_count(entries.len() / 1024, 256).min(pool::threads());
    let (len, all, most) = (entries.len(), Shared::new(entries.as_mut_ptr()), wanted.next_power_of_two());
    let width = len.div_ceil(most);
    for parts in (0..=most.ilog2()).map(|level| 1 << level) {
        let span = width * (most / parts);
        pool::run(parts, |part| {
            let start = len.min(part * span);
            // SAFETY: the parts of one level are disjoint.
            match unsafe { all.slice(start, span.min(len - start)) } {
                part if parts == most => part.sort_unstable(),
                part if part.len() > span / 2 => _ = part.select_nth_unstable(span / 2),
                _ => {}
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Layout;
    use crate::settings::with_threads;

    #[test]
    fn any_number_of_positions_matches_a_stable_sort() {
        let special = [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 0.0, -0.0];
        for (len, threads) in [(1, 1), (33, 1), (1000, 2), (200_003, 1), (200_003, 5)] {
            let value = |i: usize| if i % 97 == 5 { special[i / 97 % 6] } else { (i * 7919 % 1009) as f32 - 500.0 };
            let singles: Vec<f32> = (0..len).map(value).collect();
            let doubles: Vec<f64> = singles.iter().map(|&x| x.into()).collect();
            let layout = Layout::contiguous(&[len]).unwrap();
            for descending in [false, true] {
                let mut expected: Vec<i64> = (0..len as i64).collect();
                expected.sort_by(|&a, &b| {
                    let [a, b] = if descending { [b, a] } else { [a, b] }.map(|at| singles[at as usize]);
                    a.partial_cmp(&b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()))
                });
                for input in
                    [ArrayRef::new(&singles, Dtype::F32, &layout), ArrayRef::new(&doubles, Dtype::F64, &layout)]
                {
                    for count in [1, len.div_ceil(20), len.div_ceil(2), len] {
                        let (mut got, first) = (vec![0i64; count], Layout::contiguous(&[count]).unwrap());
                        let out = ArrayMut::new(&mut got, Dtype::I64, &first);
                        with_threads(threads, || argsort(input, 0, descending, out)).unwrap();
                        assert!(got == expected[..count], "{count} of {len} in {}", input.dtype());
                    }
                }
            }
        }
    }
}
