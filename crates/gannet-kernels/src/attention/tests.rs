use super::*;
use crate::Layout;
use crate::gemm::tests::{Owned, Random};
use crate::settings::{Isa, with_isa, with_threads};

struct Case {
    q: Owned,
    k: Owned,
    v: Owned,
    mask: Option<Owned>,
    d_out: Owned,
    params: Params,
}

impl Case {
    fn new(
        random: &mut Random,
        dtype: Dtype,
        [batch, key_heads, group, queries, keys, width, value_width]: [usize; 7],
    ) -> Self {
        let heads = key_heads * group;
        let mask = random.pick(&[None, None, Some(Dtype::Bool), Some(dtype)]).map(|dtype| {
            let mut mask = Owned::strided(random, dtype, &[batch, heads, queries, keys], false);
            if dtype.is_float() {
                (0..mask.layout.extent())
                    .filter(|_| random.below(4) == 0)
                    .for_each(|at| mask.set(at, f64::NEG_INFINITY));
            }
            mask
        });
        Self {
            q: Owned::strided(random, dtype, &[batch, heads, queries, width], false),
            k: Owned::strided(random, dtype, &[batch, key_heads, keys, width], false),
            v: Owned::strided(random, dtype, &[batch, key_heads, keys, value_width], false),
            d_out: Owned::strided(random, dtype, &[batch, heads, queries, value_width], false),
            mask,
            params: Params { causal: random.below(2) == 0, scale: random.pick(&[0.25, 1.0, -0.5]) },
        }
    }

    /// `out`, `log_sum_exp`, `dq`, `dk` and `dv` by the definition, in row-major order.
    fn reference(&self) -> [Vec<f64>; 5] {
        let (&[_, heads, queries, width], &[_, key_heads, keys, value_width]) =
            (self.q.layout.shape(), self.v.layout.shape())
        else {
            unreachable!()
        };
        let [q, k, v, d_out] = [&self.q, &self.k, &self.v, &self.d_out].map(Owned::values);
        let mask = self.mask.as_ref().map(|mask| (mask.dtype, mask.values()));
        let lines: usize = self.q.layout.shape()[..3].iter().product();
        let [mut out, mut log_sum_exp, mut dq, mut dk, mut dv] =
            [d_out.len(), lines, q.len(), k.len(), v.len()].map(|len| vec![0.0; len]);
        let dot = |a: &[f64], b: &[f64], len: usize| (0..len).map(|i| a[i] * b[i]).sum::<f64>();
        let add = |sums: &mut [f64], factor: f64, terms: &[f64], len: usize| {
            (0..len).for_each(|i| sums[i] += factor * terms[i])
        };
        for line in 0..lines {
            let first_key = line / queries / (heads / key_heads) * keys;
            let (at, value_at) = (line * width, line * value_width);
            let score = |key: usize| {
                let score = self.params.scale * dot(&q[at..], &k[(first_key + key) * width..], width);
                match &mask {
                    _ if self.params.causal && key + queries > line % queries + keys => f64::NEG_INFINITY,
                    Some((Dtype::Bool, mask)) if mask[line * keys + key] == 0.0 => f64::NEG_INFINITY,
                    Some((Dtype::Bool, _)) | None => score,
                    Some((_, mask)) => score + mask[line * keys + key],
                }
            };
            let scores: Vec<f64> = (0..keys).map(score).collect();
            let peak = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
            log_sum_exp[line] = peak;
            if peak == f64::NEG_INFINITY {
                continue;
            }
            let total: f64 = scores.iter().map(|score| (score - peak).exp()).sum();
            log_sum_exp[line] += total.ln();
            let weights = scores.iter().map(|score| (score - peak).exp() / total).zip(first_key..);
            weights
                .clone()
                .for_each(|(weight, key)| add(&mut out[value_at..], weight, &v[key * value_width..], value_width));
            let delta = dot(&d_out[value_at..], &out[value_at..], value_width);
            for (weight, key) in weights {
                let slope = self.params.scale
                    * weight
                    * (dot(&d_out[value_at..], &v[key * value_width..], value_width) - delta);
                add(&mut dv[key * value_width..], weight, &d_out[value_at..], value_width);
                add(&mut dq[at..], slope, &k[key * width..], width);
                add(&mut dk[key * width..], slope, &q[at..], width);
            }
        }
        [out, log_sum_exp, dq, dk, dv]
    }

    /// Arrays of random strides and content to receive the five results.
    fn outputs(&self, random: &mut Random) -> [Owned; 5] {
        let [out, dq, dk, dv] = [&self.d_out, &self.q, &self.k, &self.v]
            .map(|like| Owned::strided(random, like.dtype, like.layout.shape(), true));
        [out, Owned::new(random, self.q.dtype, Layout::contiguous(&self.q.layout.shape()[..3]).unwrap()), dq, dk, dv]
    }

    fn run(&self, mut outputs: [Owned; 5]) -> [Owned; 5] {
        let [out, log_sum_exp, dq, dk, dv] = &mut outputs;
        let (q, k, v, mask) = (self.q.view(), self.k.view(), self.v.view(), self.mask.as_ref().map(Owned::view));
        forward(q, k, v, mask, self.params, out.view_mut(), log_sum_exp.view_mut()).unwrap();
        let (out, log_sum_exp, d_out) = (out.view(), log_sum_exp.view(), self.d_out.view());
        backward(q, k, v, mask, self.params, out, log_sum_exp, d_out, dq.view_mut(), dk.view_mut(), dv.view_mut())
            .unwrap();
        outputs
    }

    /// Compares with the reference on every instruction set, and the bits on 1, 2 and 5 threads.
    fn check(&self, random: &mut Random) {
        let before = self.outputs(random);
        let mut expected = before.clone();
        for (array, values) in expected.iter_mut().zip(self.reference()) {
            values.into_iter().enumerate().for_each(|(flat, value)| array.set(array.position(flat), value));
        }
        let mask = self.mask.as_ref().map(|mask| (mask.dtype, mask.layout));
        let case =
            format!("{:?}, {:?}, {:?}, {mask:?}, {:?}", self.q.layout, self.k.layout, self.v.layout, self.params);
        let tolerance = if self.q.dtype == Dtype::F32 { 2e-5 } else { 1e-13 };
        for isa in Isa::available() {
            let [one, two, five] =
                [1, 2, 5].map(|threads| with_isa(isa, || with_threads(threads, || self.run(before.clone()))));
            for (index, name) in ["out", "log_sum_exp", "dq", "dk", "dv"].into_iter().enumerate() {
                let (got, wanted) = (&one[index], &expected[index]);
                assert!(
                    got.words == two[index].words && got.words == five[index].words,
                    "{name} depends on threads: {case}"
                );
                let positions = 0..got.layout.extent();
                let size = positions
                    .clone()
                    .map(|at| wanted.get(at).abs())
                    .filter(|size| size.is_finite())
                    .fold(4.0, f64::max);
                for (got, wanted) in positions.map(|at| (got.get(at), wanted.get(at))) {
                    let close = got == wanted || (got - wanted).abs() <= tolerance * size;
                    assert!(close, "{name} on {isa:?}: {got} is not {wanted}: {case}");
                }
            }
        }
    }
}

#[test]
fn small_cases_match_the_reference() {
    let random = &mut Random(5);
    for dtype in [Dtype::F32, Dtype::F32, Dtype::F64].repeat(80) {
        let [batch, key_heads, group] = [(); 3].map(|()| random.pick(&[1, 1, 1, 1, 1, 2, 2, 3]));
        let [queries, keys] = [(); 2].map(|()| random.pick(&[0, 1, 1, 2, 4, 5, 15, 17, 33, 64, 65, 100]));
        let [width, value_width] = [(); 2].map(|()| random.pick(&[0, 1, 3, 8, 16, 20, 32, 32, 70]));
        Case::new(random, dtype, [batch, key_heads, group, queries, keys, width, value_width]).check(random);
    }
}

#[test]
fn long_and_empty_cases_match_the_reference() {
    let random = &mut Random(6);
    let sizes = [
        [1, 1, 1, 520, 530, 8, 5],
        [1, 2, 4, 130, 200, 16, 16],
        [1, 1, 2, 300, 110, 7, 16],
        [2, 2, 6, 1, 700, 32, 32],
        [1, 3, 1, 1, 1100, 64, 130],
        [1, 1, 1, 70, 70, 130, 130],
        [0, 2, 1, 5, 5, 4, 4],
        [2, 0, 1, 5, 5, 4, 4],
        [2, 2, 0, 5, 5, 4, 4],
    ];
    for dtype in [Dtype::F32, Dtype::F64] {
        for sizes in sizes {
            let mut case = Case::new(random, dtype, sizes);
            for causal in [false, true] {
                case.params.causal = causal;
                case.check(random);
            }
        }
    }
}

#[test]
fn a_huge_mask_on_a_whole_row_leaves_its_weights_normalised() {
    let random = &mut Random(7);
    let mut case = Case::new(random, Dtype::F32, [1, 1, 1, 20, 150, 8, 8]);
    let mut mask = Owned::new(random, Dtype::F32, Layout::contiguous(&[1, 1, 20, 150]).unwrap());
    (450..600).for_each(|at| mask.set(at, f32::MIN.into()));
    case.mask = Some(mask);
    case.check(random);
}

#[test]
fn a_nan_reaches_the_queries_that_see_it() {
    let random = &mut Random(8);
    for queries in [3, 130] {
        let mut case = Case::new(random, Dtype::F32, [1, 1, 1, queries, 130, 16, 16]);
        case.k = Owned::new(random, Dtype::F32, case.k.layout.packed());
        case.k.set(128 * 16, f64::NAN);
        (case.mask, case.params.causal) = (None, true);
        for isa in Isa::available() {
            let [out, ..] = with_isa(isa, || case.run(case.outputs(random)));
            assert!(
                out.values().into_iter().enumerate().all(|(flat, value)| value.is_nan() == (flat / 16 + 2 >= queries))
            );
        }
    }
}

#[test]
fn a_rounded_log_sum_exp_gives_equal_values_no_slope() {
    let random = &mut Random(9);
    let mut case = Case::new(random, Dtype::F32, [1, 1, 1, 64, 2, 1, 1]);
    (case.mask, case.params) = (None, Params { causal: false, scale: 1.0 });
    for query in 0..64 {
        case.q.set(case.q.position(query), 1.0 + query as f64 / 64.0);
        case.d_out.set(case.d_out.position(query), 1.0);
    }
    for key in 0..2 {
        case.k.set(case.k.position(key), 60.0 - key as f64);
        case.v.set(case.v.position(key), 3.0);
    }
    case.check(random);
}
