use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use super::bytes::multiply_bytes_by;
use super::dots::Kernels;
use super::product::multiply_by;
use super::*;
use crate::gemm::Block;
use crate::settings::{Isa, isa, with_isa, with_threads};

struct Random(u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        self.0 >> 32
    }

    fn bytes(&mut self, len: usize) -> Vec<u8> {
        (0..len).map(|_| (self.next() >> 8) as u8).collect()
    }

    /// Roughly normal.
    fn floats(&mut self, len: usize) -> Vec<f32> {
        (0..len).map(|_| (0..3).map(|_| (self.next() % 2001) as f32 / 1000.0 - 1.0).sum()).collect()
    }
}

struct Matrix {
    panels: Panels,
    words: Vec<u32>,
}

impl Matrix {
    fn new(panels: Panels, fill: impl FnOnce(&mut [u8]) -> crate::Result) -> Self {
        let mut words = vec![u32::MAX; panels.words().iter().product()];
        fill(bytemuck::cast_slice_mut(&mut words)).unwrap();
        Self { panels, words }
    }

    fn quantized(format: BlockFormat, [rows, columns]: [usize; 2], weights: &[f32]) -> Self {
        let panels = Panels { encoding: Encoding::of(format), rows, columns };
        Self::new(panels, |memory| quantize(&panels, weights, memory))
    }

    fn memory(&self) -> &[u8] {
        bytemuck::cast_slice(&self.words)
    }

    fn weights(&self) -> Vec<f32> {
        let mut weights = vec![f32::NAN; self.panels.rows * self.panels.columns];
        let all: Vec<_> = (0..self.panels.rows as i64).collect();
        dequantize(&self.panels, self.memory(), &all, &mut weights).unwrap();
        weights
    }

    fn product<'a>(&'a self, x: &'a [f32]) -> Product<'a> {
        Product { panels: self.panels, memory: self.memory(), x, bias: None, is_exact: false, epilogue: None }
    }
}

fn run(kernels: &'static Kernels, product: Product) -> Vec<f32> {
    let mut out = vec![f32::NAN; product.x.len() / product.panels.columns * product.panels.rows];
    multiply_by(kernels, product, &mut out).unwrap();
    out
}

/// A matrix as ONNX Runtime keeps it, and its weights.
fn packed(
    random: &mut Random,
    bits: u32,
    block: usize,
    has_zeros: bool,
    [rows, columns]: [usize; 2],
) -> (Matrix, Vec<f32>) {
    let (blocks, middle) = (columns.div_ceil(block), 1u8 << (bits - 1));
    let (codes, scales) = (random.bytes(rows * blocks * block * bits as usize / 8), random.floats(rows * blocks));
    let mask = u8::MAX >> (8 - bits);
    let zeros: Vec<_> =
        random.bytes(if has_zeros { rows * blocks } else { 0 }).iter().map(|zero| zero & mask).collect();
    let weight = |at: usize| {
        let place = at / columns * blocks * block + at % columns;
        let code = codes[place * bits as usize / 8] >> (place * bits as usize % 8) & mask;
        scales[place / block] * (f32::from(code) - f32::from(*zeros.get(place / block).unwrap_or(&middle)))
    };
    let weights = (0..rows * columns).map(weight).collect();
    let values = Values::Offset(if has_zeros { 0 } else { middle });
    let encoding = Encoding { bits, values, scales: Scales::Single { block: block.min(STRETCH) as u16, has_zeros } };
    let panels = Panels { encoding, rows, columns };
    let parts = Packed { block, codes: &codes[..], scales: &scales[..], zeros: &zeros[..] };
    let matrix = Matrix::new(panels, |memory| from_packed(&panels, &parts, memory));

    let (mut codes_again, mut scales_again, mut zeros_again) =
        (vec![0; codes.len()], vec![0.0; scales.len()], vec![0; zeros.len()]);
    to_packed(
        &panels,
        matrix.memory(),
        &mut Packed { block, codes: &mut codes_again, scales: &mut scales_again, zeros: &mut zeros_again },
    );
    assert_eq!((scales_again, zeros_again), (scales, zeros));
    assert!(!columns.is_multiple_of(block) || codes_again == codes);
    (matrix, weights)
}

fn matrices(random: &mut Random) -> Vec<Matrix> {
    let mut all = Vec::new();
    for &format in BlockFormat::ALL {
        let shape = [83, if format.block_len() == STRETCH { 512 } else { 352 }];
        all.push(Matrix::quantized(format, shape, &random.floats(shape[0] * shape[1])));
    }
    for (bits, block, columns) in [(4, 32, 288), (4, 16, 45), (8, 128, 300), (2, 64, 64), (4, 512, 1024), (8, 16, 272)]
    {
        for has_zeros in [false, true] {
            let (matrix, weights) = packed(random, bits, block, has_zeros, [21, columns]);
            assert!(matrix.weights().iter().zip(&weights).all(|(ours, exact)| (ours - exact).abs() < 1e-4));
            all.push(matrix);
        }
    }
    all
}

#[test]
fn any_blocks_come_back_as_they_were_and_take_little_more_room() {
    let mut random = Random(1);
    for &format in BlockFormat::ALL {
        let panels = Panels { encoding: Encoding::of(format), rows: 32, columns: 256 + 3 * format.block_len() };
        let file = random.bytes(panels.rows * panels.columns / format.block_len() * format.block_bytes());
        let matrix = Matrix::new(panels, |memory| from_blocks(format, &panels, &file, memory));
        let mut again = vec![0xff; file.len()];
        to_blocks(format, &panels, matrix.memory(), &mut again).unwrap();
        assert!(again == file, "{format}");
        assert!(matrix.memory().len() * 100 <= file.len() * 106, "{format}");
    }
}

#[test]
fn quantising_loses_what_the_bits_allow() {
    use BlockFormat::*;
    let weights = Random(2).floats(16 * 512);
    let bounds = [(Q8_0, 0.005), (Q6_K, 0.017), (Q5_1, 0.035), (Q5_K, 0.035), (Q5_0, 0.04), (Q4_1, 0.07), (Q4_K, 0.07)];
    let more = [(Q4_0, 0.08), (IQ4_NL, 0.08), (IQ4_XS, 0.08), (MXFP4, 0.13), (Q3_K, 0.15), (Q2_K, 0.29)];
    for (format, bound) in bounds.into_iter().chain(more) {
        for isa in Isa::available() {
            let again = with_isa(isa, || Matrix::quantized(format, [16, 512], &weights)).weights();
            let error: f32 = again.iter().zip(&weights).map(|(a, b)| (a - b).powi(2)).sum();
            let error = (error / weights.iter().map(|x| x * x).sum::<f32>()).sqrt();
            assert!(error < bound, "{format} on {isa:?} loses {error}");
        }
        for level in [0.0, 0.75, -0.75, 1e-30] {
            let again = Matrix::quantized(format, [1, 256], &[level; 256]).weights();
            assert!(again.iter().all(|x| (x - level).abs() < 0.02), "{format} gives {} for {level}", again[0]);
        }
        let panels = Panels { encoding: Encoding::of(format), rows: 1, columns: 256 };
        for unfit in [f32::NAN, f32::INFINITY].into_iter().chain((format != MXFP4).then_some(1e20)) {
            let weights: Vec<_> = (0..256).map(|at| if at == 70 { unfit } else { 1.0 }).collect();
            assert!(quantize(&panels, &weights, &mut vec![0; panels.panel_bytes()]).is_err(), "{format} takes {unfit}");
        }
    }
}

#[test]
fn products_are_those_of_the_weights_with_every_kind_of_kernel() {
    let mut random = Random(3);
    for matrix in matrices(&mut random) {
        let (weights, Panels { rows: outputs, columns, .. }) = (matrix.weights(), matrix.panels);
        let (x, bias) = (random.floats(9 * columns), random.floats(outputs));
        for kernels in Kernels::usable(isa()) {
            for (is_exact, tolerance) in [(false, 0.02), (true, 2e-5)] {
                let out = run(kernels, Product { bias: Some(&bias), is_exact, ..matrix.product(&x) });
                for (at, &found) in out.iter().enumerate() {
                    let (row, own) = (&x[at / outputs * columns..][..columns], &weights[at % outputs * columns..]);
                    let sum: f64 = row.iter().zip(own).map(|(&x, &w)| f64::from(x) * f64::from(w)).sum();
                    let size = own[..columns].iter().map(|w| w * w).sum::<f32>().sqrt();
                    let error = (f64::from(found - bias[at % outputs]) - sum).abs() as f32;
                    assert!(error < 1.5 * tolerance * size, "{} {:?}: {found} for {sum}", kernels.name, matrix.panels);
                }
            }
        }
    }
}

#[test]
fn a_row_has_the_same_bits_alone_among_others_and_on_any_threads() {
    let mut random = Random(4);
    for (index, matrix) in matrices(&mut random).iter().enumerate() {
        let (outputs, columns, rows) =
            (matrix.panels.rows, matrix.panels.columns, if index % 8 == 0 { 301 } else { 15 });
        let x = random.floats(rows * columns);
        for kernels in Kernels::usable(isa()) {
            let alone: Vec<_> = x.chunks(columns).flat_map(|row| run(kernels, matrix.product(row))).collect();
            for threads in [1, 3] {
                let reports: Vec<_> = alone.iter().map(|_| AtomicU8::new(0)).collect();
                let note = |Block { rows, columns, .. }| {
                    rows.for_each(|row| {
                        reports[row * outputs..][columns.clone()]
                            .iter()
                            .for_each(|count| _ = count.fetch_add(1, Relaxed))
                    });
                };
                let together =
                    with_threads(threads, || run(kernels, Product { epilogue: Some(&note), ..matrix.product(&x) }));
                assert!(together == alone, "{} {:?} on {threads} threads", kernels.name, matrix.panels);
                assert!(reports.iter().all(|count| count.load(Relaxed) == 1));
            }
        }
    }
}

#[test]
fn the_largest_codes_and_factors_do_not_saturate() {
    for &format in BlockFormat::ALL {
        let weights: Vec<_> = (0..256).map(|at| if at % 16 == 0 { -1.0 } else { 0.99 }).collect();
        let matrix = Matrix::quantized(format, [1, 256], &weights);
        let sum: f32 = matrix.weights().iter().sum();
        for kernels in Kernels::usable(isa()) {
            for x in [&[1.0; 256][..], &[-1.0; 512]] {
                assert!((run(kernels, matrix.product(x))[0] - x[0] * sum).abs() < 1e-2, "{format} {}", kernels.name);
            }
        }
    }
}

#[test]
fn a_factor_that_is_not_finite_spoils_its_own_row_alone() {
    let matrix = Matrix::quantized(BlockFormat::Q4_0, [5, 64], &Random(5).floats(5 * 64));
    for unfit in [f32::NAN, f32::INFINITY] {
        let mut x = [[1e-40; 64], [1.0; 64], [1e30; 64]];
        x[1][40] = unfit;
        let out = run(Kernels::best(), matrix.product(x.as_flattened()));
        assert!(out.iter().enumerate().all(|(at, y)| y.is_nan() == (at / 5 == 1)), "{out:?}");
    }
}

#[test]
fn products_of_bytes_are_exact() {
    let mut random = Random(6);
    for (rows, terms, columns) in [(1, 3, 1), (7, 300, 83), (101, 64, 130)] {
        let depth = usize::next_multiple_of(terms, BYTE_DEPTH);
        let (mut a, mut b) =
            (random.bytes(rows * terms), random.bytes(usize::next_multiple_of(columns, PANEL) * depth));
        a[..terms].fill(0x80);
        b[..PANEL * depth].fill(0xff);
        let code = |term: usize, column: usize| {
            b[column / PANEL * PANEL * depth + term / 4 * VECTOR_BYTES + column % PANEL * 4 + term % 4]
        };
        let b_zeros: Vec<_> = random.bytes(columns).into_iter().map(i32::from).collect();
        let centred = |term: usize, column: usize| i32::from(code(term, column)) - b_zeros[column];
        let b_sums: Vec<i32> = (0..columns).map(|column| (0..terms).map(|term| centred(term, column)).sum()).collect();
        for (is_signed, zeros) in [(false, 1), (true, rows)] {
            let a_zeros: Vec<_> = random.bytes(zeros).into_iter().map(i32::from).collect();
            let factor = |row: usize, term: usize| {
                let byte = a[row * terms + term];
                (if is_signed { byte.cast_signed().into() } else { i32::from(byte) }) - a_zeros[row % zeros]
            };
            let sum = |at: usize| (0..terms).map(|term| factor(at / columns, term) * centred(term, at % columns)).sum();
            let expected: Vec<i32> = (0..rows * columns).map(sum).collect();
            let (b, b_zeros, b_sums) = (&b[..], &b_zeros[..], &b_sums[..]);
            let product = ByteProduct {
                a: &a,
                is_signed,
                terms,
                a_zeros: &a_zeros,
                b,
                b_zeros,
                b_sums,
                gives_floats: false,
                epilogue: None,
            };
            for kernels in Kernels::usable(isa()) {
                let mut out = vec![0; rows * columns];
                with_threads(3, || multiply_bytes_by(kernels, product, &mut out)).unwrap();
                assert!(out == expected, "{} on {rows} by {terms} by {columns}", kernels.name);
            }
        }
    }
}
