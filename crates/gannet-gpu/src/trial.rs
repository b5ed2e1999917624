//! Trials: before a device first runs a kernel that rests on special hardware, a small problem is computed with it and
//! without it. If the results differ, the plain kernel serves for the rest of the process, and a note says so.

use std::io::Write;

use gannet_kernels::{Dtype, Layout};

use crate::ir::{self, Buffer, Type, Value};
use crate::{Array, Error, Gpu, Result, Script};

/// Writes a small problem and its solution, and returns the results: dense arrays of `F32`.
pub(crate) type Problem<'a> = &'a dyn Fn(&mut Script) -> Result<Vec<Array>>;

impl Script {
    /// Whether to use the fast kernel that `name` describes. `problem` asks the same, and is told yes once and no once.
    /// Each element may differ by `tolerance` times the largest of its array.
    pub(crate) fn passes_trial(&self, name: &str, tolerance: f32, problem: Problem) -> bool {
        if let Some((_, is_fast)) = self.on_trial.as_ref().filter(|(tried, _)| tried == name) {
            return *is_fast;
        }
        let gpu = self.gpu();
        if let Some(&passed) = gpu.trial_results().get(name) {
            return passed;
        }
        // The fast one goes first, so that no memory holds the right results by chance.
        let compare = || {
            let fast = solve(gpu, name, true, problem)?;
            let plain = solve(gpu, name, false, problem)?;
            Ok(agree(&fast, &plain, tolerance))
        };
        let failure = match compare() {
            Ok(true) => None,
            Ok(false) => Some("differs from the plain one".to_owned()),
            // There may be room another time.
            Err(Error::OutOfMemory(_)) => return false,
            Err(Error::Device(cause) | Error::Unsupported(cause)) => Some(format!("failed ({cause})")),
            Err(error) => Some(format!("failed ({error:?})")),
        };
        let is_first = gpu.trial_results().insert(name.to_owned(), failure.is_none()).is_none();
        if is_first && let Some(failure) = &failure {
            let device = &gpu.adapter().name;
            let _ =
                writeln!(std::io::stderr(), "gannet: on {device}, the kernel for {name} {failure}, and is not used");
        }
        failure.is_none()
    }

    /// An array of whole numbers from -8 to 7 in no order, times `unit`, for a [`Problem`].
    pub(crate) fn sample(&mut self, dtype: Dtype, layout: Option<Layout>, unit: f64) -> Result<Array> {
        let array = self.scratch_in(dtype, layout.expect("a sample is small"))?;
        self.for_each("sample", array.numel(), |at| {
            // A multiplicative hash, whose top four bits are taken. The prime keeps the arrays of one problem apart.
            let seed = at + ir::size(7919 * array.slot);
            let number = ((seed * 0x9e37_79b9 * (seed | 1)) >> 28).bitcast(Type::I32) - 8;
            Buffer::new(array).store(at, number.to(Type::F32) * ir::number(unit, Type::F32));
        })?;
        Ok(array)
    }

    /// Whether the device's own conversions of half floats give what ours do.
    pub(crate) fn conversions_pass_trial(&self) -> bool {
        self.passes_trial("converting half floats", 0.0, &convert_every_half)
    }
}

/// Widens every half float, and rounds floats of every sign and exponent that are at a tie or just past one.
fn convert_every_half(script: &mut Script) -> Result<Vec<Array>> {
    const HALVES: usize = 1 << 16;
    const CONVERSIONS: u32 = 5;
    let results = script.scratch(Dtype::F32, &[HALVES, CONVERSIONS as usize])?;
    script.has_halves = true;
    script.for_each("convert_halves", HALVES, |bits| {
        let round = |tail: Value, dtype| ((bits << 16) | tail).bitcast(Type::F32).cast(dtype);
        let values: [_; CONVERSIONS as usize] = [
            ir::decode(bits, Dtype::F16),
            round(0x8000.into(), Dtype::BF16),
            round(0x8001.into(), Dtype::BF16),
            round(((bits & 7) << 13) | 0x1000, Dtype::F16),
            round(bits & 1, Dtype::F16),
        ];
        let results = Buffer::new(results);
        (0..).zip(values).for_each(|(at, value)| results.store(bits * CONVERSIONS + at, value));
    })?;
    Ok(vec![results])
}

fn solve(gpu: &'static Gpu, name: &str, is_fast: bool, problem: Problem) -> Result<Vec<Vec<f32>>> {
    let mut script = Script::new(gpu);
    script.on_trial = Some((name.to_owned(), is_fast));
    let mut memories = Vec::new();
    for result in problem(&mut script)? {
        let kept = script.given_whole(Dtype::F32, result.layout)?;
        script.for_each("keep", kept.numel(), |at| Buffer::new(kept).store(at, Buffer::new(result).load(at)))?;
        memories.push(gpu.allocate(4 * kept.numel())?);
    }
    gpu.run(&script, &memories.iter().map(|memory| memory.at(0)).collect::<Vec<_>>())?;
    let read = |memory: &crate::Memory| {
        let mut values = vec![0f32; memory.bytes() / 4];
        gpu.download_unchecked(memory.at(0), bytemuck::cast_slice_mut(&mut values)).map(|()| values)
    };
    memories.iter().map(read).collect()
}

fn agree(fast: &[Vec<f32>], plain: &[Vec<f32>], tolerance: f32) -> bool {
    fast.iter().zip(plain).all(|(fast, plain)| {
        let largest = plain.iter().filter(|x| x.is_finite()).fold(0f32, |largest, x| largest.max(x.abs()));
        let is_close =
            |(a, b): (&f32, &f32)| a == b || (a.is_nan() && b.is_nan()) || (a - b).abs() <= tolerance * largest;
        fast.iter().zip(plain).all(is_close)
    })
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;
    use crate::ops::testing::logical_device;

    #[test]
    fn a_fast_kernel_that_differs_or_fails_gives_way_for_good() {
        let Some(gpu) = logical_device() else { return };
        let script = Script::new(gpu);
        let runs = Cell::new(0);
        let passes = |name: &'static str, fast_unit: Result<f64>| {
            script.passes_trial(name, 0.01, &|script| {
                runs.set(runs.get() + 1);
                let is_fast = script.passes_trial(name, 0.0, &|_| unreachable!());
                let unit = if is_fast { fast_unit.clone()? } else { 1.0 };
                Ok(vec![script.sample(Dtype::F32, Layout::contiguous(&[100]), unit)?])
            })
        };
        assert!(passes("a close test", Ok(1.005)));
        assert!(!passes("a wrong test", Ok(1.02)));
        assert!(!passes("a test that gives NaN", Ok(f64::NAN)));
        assert!(!passes("a refused test", Err(Error::Device("no".into()))));
        let before = runs.get();
        assert!(passes("a close test", Ok(2.0)) && !passes("a wrong test", Ok(1.0)));
        assert_eq!(runs.get(), before);
    }
}
