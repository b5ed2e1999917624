use super::*;
use crate::conv::tests::assert_close;
use crate::gemm::tests::{Owned, Random};
use crate::image::CHANNELS_LAST;
use crate::settings::{Isa, with_isa, with_threads};
use crate::{Dtype, Layout};

fn images(random: &mut Random, dtype: Dtype, leading: [usize; 2], size: [usize; 2]) -> Owned {
    Owned::new(random, dtype, Layout::ordered(&[leading, size].concat(), &CHANNELS_LAST).unwrap())
}

/// Checks what `run` returns on every instruction set and on 1, 2 and 5 threads.
fn check<const N: usize>(label: &str, expected: &[Vec<f64>; N], run: impl Fn() -> [Owned; N]) {
    for isa in Isa::available() {
        let [one, two, five] = [1, 2, 5].map(|threads| with_isa(isa, || with_threads(threads, &run)));
        for (index, found) in one.iter().enumerate() {
            assert_close(
                &found.values(),
                &expected[index],
                found.dtype,
                &format!("result {index} of {label} on {isa:?}"),
            );
            assert!(found.words == two[index].words && found.words == five[index].words, "threads change {label}");
        }
    }
}

/// A dtype, the batch and channels, the image's size, windows, and how many of those fit.
fn draw(random: &mut Random, is_large: bool) -> (Dtype, [usize; 2], [usize; 2], [Slide; 2], [usize; 2]) {
    let size = [0; 2].map(|_| if is_large { 20 + random.below(25) } else { 1 + random.below(8) });
    let is_wide = is_large && random.below(3) == 0;
    let slides = [0; 2].map(|_| {
        let (size, stride) = if is_wide {
            (17 + random.below(4), 9)
        } else {
            (random.pick(&[1, 2, 2, 3, 3, 5]), random.pick(&[1, 2, 2, 3]))
        };
        Slide { size, stride, padding: random.below(size / 2 + 1) }
    });
    let counts = [0, 1].map(|axis| {
        let Slide { size: window, stride, padding } = slides[axis];
        let fitting = (size[axis] + 2 * padding).saturating_sub(window) / stride + 1;
        (fitting + random.below(2)).min((size[axis] + padding).div_ceil(stride))
    });
    (
        random.pick(&[Dtype::F32, Dtype::F64]),
        [1 + random.below(3), random.pick(&[1, 3, 8, 16, 21, 37])],
        size,
        slides,
        counts,
    )
}

#[test]
fn max_pooling_and_its_derivatives_match_the_definition() {
    let random = &mut Random(1);
    for round in 0..200 {
        let (dtype, leading, size, slides, counts) = draw(random, round % 10 == 0);
        let [mut x, other, pooled] = [size, size, counts].map(|size| images(random, dtype, leading, size));
        for position in 0..x.layout.numel() {
            let value = if random.below(40) == 0 {
                f64::NAN
            } else {
                random.pick(&[f64::NEG_INFINITY, -1.0, 0.0, 1.0, x.get(position)])
            };
            x.set(position, value);
        }
        let (values, others, weights) = (x.values(), other.values(), pooled.values());
        let mut expected = [Vec::new(), Vec::new(), vec![0.0; values.len()]];
        for (flat, weight) in weights.iter().enumerate() {
            let (plane, index) = (flat / (counts[0] * counts[1]), [flat / counts[1] % counts[0], flat % counts[1]]);
            let along = |axis: usize| {
                let Slide { size: window, stride, padding } = slides[axis];
                (0..window)
                    .map(move |tap| (index[axis] * stride + tap).wrapping_sub(padding))
                    .filter(move |&cell| cell < size[axis])
            };
            let cells = along(0).flat_map(|y| along(1).map(move |x| (plane * size[0] + y) * size[1] + x));
            let best = cells
                .reduce(|best, cell| if values[cell] > values[best] || values[cell].is_nan() { cell } else { best })
                .unwrap();
            expected[0].push(values[best]);
            expected[1].push(others[best]);
            expected[2][best] += weight;
        }
        let blank = images(random, position_dtype(slides, size), leading, counts);
        check(&format!("{slides:?} over {:?}", x.layout), &expected, || {
            let [mut largest, mut picked, mut spread, mut positions] = [&pooled, &pooled, &x, &blank].map(Owned::clone);
            max_pool(x.view(), largest.view_mut(), positions.view_mut(), slides).unwrap();
            pick(other.view(), positions.view(), picked.view_mut(), slides).unwrap();
            unpool(pooled.view(), positions.view(), spread.view_mut(), slides).unwrap();
            [largest, picked, spread]
        });
    }
}

/// The weight of input `cell` of `n` in output `i` of `m`.
fn weight(sampling: Sampling, [cell, n, i, m]: [usize; 4]) -> f64 {
    let share =
        |start: usize, end: usize, at: usize| if (start..end).contains(&at) { 1.0 / (end - start) as f64 } else { 0.0 };
    let tent = |at: f64| (1.0 - (cell as f64 - at.clamp(0.0, (n - 1) as f64)).abs()).max(0.0);
    match sampling {
        Sampling::Mean { slide: Slide { size, stride, padding }, counts_padding } => {
            let (low, high) = if counts_padding { (0, n + 2 * padding) } else { (padding, n + padding) };
            share(low.max(i * stride), high.min(i * stride + size), cell + padding)
        }
        Sampling::Area => share(i * n / m, ((i + 1) * n).div_ceil(m), cell),
        Sampling::Nearest => f64::from(cell == i * n / m),
        Sampling::Linear { align_corners: true } => tent((i * (n - 1)) as f64 / (m - 1).max(1) as f64),
        Sampling::Linear { align_corners: false } => tent((i as f64 + 0.5) * n as f64 / m as f64 - 0.5),
        Sampling::Filtered(filter) => {
            let mut weights = Vec::new();
            let cells = filter.taps(i, [n, m], &mut weights);
            if cells.contains(&cell) { weights[cell - cells.start] } else { 0.0 }
        }
    }
}

#[test]
fn resampling_and_its_transpose_match_the_definition() {
    let random = &mut Random(2);
    for round in 0..300 {
        let (dtype, leading, size, slides, mut counts) = draw(random, round % 13 == 0);
        let flag = random.below(2) == 0;
        let samplings = slides.map(|slide| {
            [
                Sampling::Mean { slide, counts_padding: flag },
                Sampling::Area,
                Sampling::Nearest,
                Sampling::Linear { align_corners: flag },
                Sampling::Filtered(if flag { Filter::WideCubic } else { Filter::Cubic { align_corners: true } }),
            ][round % 5]
        });
        if round % 5 > 0 {
            counts = size.map(|len| 1 + random.below(2 * len + 3));
        }
        let [x, y] = [size, counts].map(|size| images(random, dtype, leading, size));
        let [down, across] = [0, 1].map(|axis| {
            let pairs = (0..counts[axis]).flat_map(|i| (0..size[axis]).map(move |cell| (cell, i)));
            let weighted =
                pairs.map(|(cell, i)| (cell, i, weight(samplings[axis], [cell, size[axis], i, counts[axis]])));
            weighted.filter(|entry| entry.2 != 0.0).collect::<Vec<_>>()
        });
        let (inputs, outputs) = (x.values(), y.values());
        let mut expected = [vec![0.0; outputs.len()], vec![0.0; inputs.len()]];
        for (plane, &(row, i, a)) in
            (0..leading[0] * leading[1]).flat_map(|plane| down.iter().map(move |entry| (plane, entry)))
        {
            for &(column, j, b) in &across {
                let (from, to) = ((plane * size[0] + row) * size[1] + column, (plane * counts[0] + i) * counts[1] + j);
                expected[0][to] += a * b * inputs[from];
                expected[1][from] += a * b * outputs[to];
            }
        }
        check(&format!("{samplings:?} from {:?} to {counts:?}", x.layout), &expected, || {
            let [mut sampled, mut spread] = [&y, &x].map(Owned::clone);
            resample(x.view(), sampled.view_mut(), samplings, false).unwrap();
            resample(y.view(), spread.view_mut(), samplings, true).unwrap();
            [sampled, spread]
        });
    }
}
