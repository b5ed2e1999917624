//! Plans for the lengths that were used last.

use std::sync::{Arc, Mutex, PoisonError};

use gannet_kernels::buffer::Buffer;
use gannet_kernels::{Error, Result, fourier};
use realfft::{ComplexToReal, RealFftPlanner, RealToComplex};
use rustfft::{Fft, FftNum, FftPlanner};

use crate::Kind;

/// The most plans that are kept for each type, and the most that their lengths add up to beside that of the last.
const MOST_PLANS: usize = 32;
const MOST_POINTS: usize = 1 << 22;
/// The floats that planning may need for each point, for a prime length.
const FLOATS_PER_POINT: usize = 16;

#[derive(Clone)]
pub(crate) enum Plan<T> {
    InLanes(Arc<fourier::Plan>),
    Complex(Arc<dyn Fft<T>>),
    FromReal(Arc<dyn RealToComplex<T>>),
    ToReal(Arc<dyn ComplexToReal<T>>),
}

/// What a plan is for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Key {
    pub kind: Kind,
    /// The length of the signal.
    pub len: usize,
    pub in_lanes: bool,
}

/// The last used is last.
type Kept<T> = Mutex<Vec<(Key, Plan<T>)>>;

/// `f32` or `f64`.
pub(crate) trait Real: FftNum + bytemuck::Pod {
    fn kept() -> &'static Kept<Self>;
}

macro_rules! real {
    ($($type:ty),*) => {$(
        impl Real for $type {
            fn kept() -> &'static Kept<Self> {
                static KEPT: Kept<$type> = Mutex::new(Vec::new());
                &KEPT
            }
        }
    )*};
}

real!(f32, f64);

pub(crate) fn find<T: Real>(key @ Key { kind, len, in_lanes }: Key) -> Result<Plan<T>> {
    let kept = || T::kept().lock().unwrap_or_else(PoisonError::into_inner);
    {
        let mut kept = kept();
        if let Some(place) = kept.iter().position(|known| known.0 == key) {
            kept[place..].rotate_left(1);
            return Ok(kept[kept.len() - 1].1.clone());
        }
    }
    // A planner aborts if it runs out of memory, so the memory is asked for first.
    Buffer::new(len.checked_mul(FLOATS_PER_POINT * size_of::<T>()).ok_or(Error::OutOfMemory(usize::MAX))?)?;
    let plan = match kind {
        _ if in_lanes => Plan::InLanes(Arc::new(fourier::Plan::new(kind, len))),
        Kind::Forward => Plan::Complex(FftPlanner::new().plan_fft_forward(len)),
        Kind::Inverse => Plan::Complex(FftPlanner::new().plan_fft_inverse(len)),
        Kind::FromReal => Plan::FromReal(RealFftPlanner::new().plan_fft_forward(len)),
        Kind::ToReal => Plan::ToReal(RealFftPlanner::new().plan_fft_inverse(len)),
    };
    let mut kept = kept();
    while kept.len() >= MOST_PLANS || kept.iter().map(|known| known.0.len).sum::<usize>() > MOST_POINTS {
        kept.remove(0);
    }
    kept.push((key, plan.clone()));
    Ok(plan)
}
