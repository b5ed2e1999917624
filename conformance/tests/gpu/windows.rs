//! Pooling and resizing, with windows for one thread and for many.

use gannet::Dtype::{F32, I64};
use gannet::Interpolation::{Bilinear, Nearest};
use gannet::PoolOptions;

use crate::support::{agree, random};

#[test]
fn pools_take_windows_of_any_size() {
    let ties = [random(&[2, 3, 23, 21], I64, 1).cast(F32).unwrap().with_requires_grad()];
    for options in [
        PoolOptions::new([3, 2]).padding([1, 1]).ceil_mode(true),
        PoolOptions::new([18, 17]).stride([1, 1]).padding([4, 8]),
    ] {
        agree("max_pool2d", &ties, |x| x[0].max_pool2d(options));
        agree("avg_pool2d", &ties, |x| x[0].avg_pool2d(options));
    }
}

#[test]
fn images_shrink_and_grow_by_any_factor() {
    for (from, to) in [([40, 31], [1, 2]), ([1, 3], [29, 40]), ([3, 4], [50, 41]), ([7, 9], [10, 4])] {
        let images = [random(&[2, 3, from[0], from[1]], F32, 1).with_requires_grad()];
        agree("adaptive_avg_pool2d", &images, |x| x[0].adaptive_avg_pool2d(to));
        for (mode, align_corners) in [(Nearest, false), (Bilinear, false), (Bilinear, true)] {
            agree("interpolate", &images, |x| x[0].interpolate(to, mode, align_corners));
        }
    }
}
