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
/// Up to this many comparisons of each element with each that is kept, all of them are made, with no branch.
const FEW_COMPARISONS: usize = 160;
/// Lanes from this length on are sorted by digits, if their keys span at most three of these many bits.
const LONG_LANE: usize = 1024;
const DIGIT_BITS: u32 = 11;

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
        // Entries of half the size are sorted twice as fast.
        _ if input.layout().is_contiguous()
            && u32::try_from(input.shape()[axis]).is_ok()
            && fit_32_bits(input.as_slice()) =>
        {
            job.run(|x: i64| (x as i32 ^ i32::MIN) as u32 ^ flip as u32)
        }
        _ => job.run(|x: i64| (x ^ i64::MIN) as u64 ^ flip),
    }
}

fn fit_32_bits(values: &[i64]) -> bool {
    values.iter().fold(0, |bits, &x| bits | x.wrapping_sub(i32::MIN.into()) as u64) <= u32::MAX.into()
}

trait Key: Pod + Ord + Into<u64> {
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
        let layouts = [self.input.layout(), self.out.layout()];
        let axis = self.axis;
        let others: Dims = (0..layouts[0].rank()).filter(|&other| other != axis).collect();
        let lanes = layouts.map(|all| all.permute(&others));
        let steps = layouts.map(|all| all.strides()[axis]);
        let [len, wanted] = layouts.map(|all| all.shape()[axis]);
        assert!(lanes[0].shape() == lanes[1].shape() && wanted <= len, "the output does not fit");
        let (from, to) = (Shared::new(self.input.first::<T>()), Shared::new(self.out.first::<i64>()));
        pool::try_for_ranges(lanes[0].numel(), 2 * len + SORT_COST * wanted, |range| {
            let mut entries = Scratch::<K::Entry>::new(len.min(2 * wanted + GROUP))?;
            let mut block = [K::zeroed(); BLOCK];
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
                for (rank, &entry) in smallest(&keys, [len, wanted], &mut block, &mut entries)?.iter().enumerate() {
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
    [len, wanted]: [usize; 2],
    block: &mut [K; BLOCK],
    entries: &'a mut [K::Entry],
) -> Result<&'a [K::Entry]> {
    if len.saturating_mul(wanted) <= FEW_COMPARISONS {
        keys(0, &mut block[..len]);
        for (position, key) in block[..len].iter().enumerate() {
            let mut entry = key.entry(position);
            for kept in &mut entries[..position.min(wanted)] {
                (*kept, entry) = (entry.min(*kept), entry.max(*kept));
            }
            if position < wanted {
                entries[position] = entry;
            }
        }
        return Ok(&entries[..wanted]);
    }
    let (mut count, mut worst) = (0, None);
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
    if wanted < len.max(LONG_LANE) || !sort_by_digits::<K>(entries)? {
        sort_in_parallel(&mut entries[..wanted]);
    }
    Ok(&entries[..wanted])
}

/// Sorts entries that are in the order of their positions, unless their keys span too many digits.
fn sort_by_digits<K: Key>(entries: &mut [K::Entry]) -> Result<bool> {
    const VALUES: usize = 1 << DIGIT_BITS;
    let key = |entry: K::Entry| -> u64 { K::parts(entry).0.into() };
    let (least, most) = entries.iter().fold((u64::MAX, 0), |(least, most), &x| (key(x).min(least), key(x).max(most)));
    let digits = (u64::BITS - (most - least).leading_zeros()).div_ceil(DIGIT_BITS) as usize;
    if digits > 3 || u32::try_from(entries.len()).is_err() {
        return Ok(false);
    }
    let digit = |entry: K::Entry, place: usize| ((key(entry) - least) >> (place as u32 * DIGIT_BITS)) as usize % VALUES;
    let mut counts = [[0u32; VALUES]; 3];
    let mut spare = Scratch::<K::Entry>::new(entries.len())?;
    for &entry in &*entries {
        counts.iter_mut().enumerate().take(digits).for_each(|(place, counts)| counts[digit(entry, place)] += 1);
    }
    let (mut from, mut to) = (&mut *entries, &mut spare[..]);
    for (place, next) in counts.iter_mut().enumerate().take(digits) {
        // Each count becomes the place of the first entry with that digit.
        let mut start = 0;
        for count in next.iter_mut() {
            start += std::mem::replace(count, start);
        }
        for &entry in &*from {
            let next = &mut next[digit(entry, place)];
            to[*next as usize] = entry;
            *next += 1;
        }
        std::mem::swap(&mut from, &mut to);
    }
    if digits % 2 == 1 {
        to.copy_from_slice(from);
    }
    Ok(true)
}

/// Halves the entries at their median, and the halves in turn, until there is a part for each thread.
fn sort_in_parallel<E: Ord + Send>(entries: &mut [E]) {
    let wanted = pool::task_count(entries.len() / 1024, 256).min(pool::threads());
    let len = entries.len();
    let all = Shared::new(entries.as_mut_ptr());
    let most = wanted.next_power_of_two();
    let width = len.div_ceil(most);
    for parts in (0..=most.ilog2()).map(|level| 1 << level) {
        let span = width * (most / parts);
        pool::run(parts, |part| {
            let start = len.min(part * span);
            // SAFETY: the parts of one level are disjoint.
            let part = unsafe { all.slice(start, span.min(len - start)) };
            if parts == most {
                part.sort_unstable();
            } else if part.len() > span / 2 {
                part.select_nth_unstable(span / 2);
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
        for (len, threads) in [(1, 1), (11, 1), (33, 1), (1000, 2), (200_003, 1), (200_003, 5)] {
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
                        let mut got = vec![0i64; count];
                        let first = Layout::contiguous(&[count]).unwrap();
                        let out = ArrayMut::new(&mut got, Dtype::I64, &first);
                        with_threads(threads, || argsort(input, 0, descending, out)).unwrap();
                        assert!(got == expected[..count], "{count} of {len} in {}", input.dtype());
                    }
                }
            }
        }
    }

    #[test]
    fn integers_of_any_span_match_a_stable_sort() {
        let layout = Layout::contiguous(&[3001]).unwrap();
        for span in [1, 2048, 2049, 1 << 22, 1 << 32, 1 << 33, 1 << 40] {
            let values: Vec<i64> =
                (0..3001i64).map(|i| (i % 1500).wrapping_mul(0x2545_f491_4f6c_dd1d) % span / 2).collect();
            let (mut expected, mut got): (Vec<i64>, _) = ((0..3001).collect(), vec![0i64; 3001]);
            expected.sort_by_key(|&at| values[at as usize]);
            argsort(
                ArrayRef::new(&values, Dtype::I64, &layout),
                0,
                false,
                ArrayMut::new(&mut got, Dtype::I64, &layout),
            )
            .unwrap();
            assert!(got == expected, "{span}");
        }
    }
}
