//! Half floats: their conversions, and the kernels that take them to tensor cores or cooperative matrices.

use gannet::Dtype::{self, BF16, Bool, F16, F32};
use gannet::nn::{KvCache, mixed_precision};
use gannet::{AttentionOptions, ConvOptions, Device, Result, Tensor, compile, vmap, with_default_device};

use crate::support::{agree, agree_within, assert_same, random, tracked};

/// A few units in the last place.
fn rounding(dtype: Dtype) -> f64 {
    if dtype == F16 { 2e-3 } else { 1.6e-2 }
}

fn causal(x: &[Tensor]) -> Result<Tensor> {
    x[0].attention(&x[1], &x[2], x.get(3), AttentionOptions::default().causal(true))
}

#[test]
fn conversions_round_as_on_the_cpu() -> Result<()> {
    let device = device!(Ok(()));
    let ties =
        (0..1u32 << 16).flat_map(|high| [0x8000, 0x1000, 0x3000, 0x0fff].map(|low| f32::from_bits(high << 16 | low)));
    let x = Tensor::from_vec([4 << 16], ties.filter(|x| !x.is_subnormal()).cycle().take(4 << 16).collect::<Vec<_>>())?;
    for dtype in [F16, BF16] {
        let round = |x: &Tensor| x.cast(dtype)?.cast(F32);
        assert_same(dtype.name(), device, &round(&x.to(device)?)?, &round(&x)?, true);
    }
    Ok(())
}

#[test]
fn products_of_odd_sizes_and_in_each_layout() {
    for (dtype, [m, k, n]) in [(F16, [67, 70, 65]), (BF16, [64, 72, 67]), (F16, [72, 600, 24])] {
        let inputs = tracked(dtype, [&[m, k], &[k, n], &[n]]);
        agree_within(rounding(dtype), &format!("{m} by {k} by {n}"), &inputs, |x| x[0].linear(&x[1], Some(&x[2])));
    }
    let inputs = tracked(F16, [&[2, 66, 65], &[1, 69, 67]]);
    agree_within(rounding(F16), "views", &inputs, |x| x[0].t()?.matmul(&x[1].narrow(2, 1, 66)?.t()?));
    let inputs = [random(&[70, 65], F32, 0).with_requires_grad(), random(&[65, 66], BF16, 1), random(&[66], F32, 2)];
    agree("f32 and bf16", &inputs, |x| x[0].linear_mixed(&x[1], Some(&x[2])));
}

#[test]
fn convolutions_in_every_role() {
    let plain = ConvOptions::default();
    // Whole runs of channels, three channels, a pointwise filter, and groups with a stride.
    let cases = [
        (F16, [24, 16, 3, 3], plain.padding([1, 1])),
        (BF16, [16, 3, 5, 4], plain.stride([2, 2]).padding([2, 1])),
        (F16, [16, 24, 1, 1], plain),
        (F16, [32, 16, 3, 2], plain.stride([2, 1]).dilation([1, 2]).padding([1, 2]).groups(2)),
    ];
    for (dtype, filter, options) in cases {
        let inputs = tracked(dtype, [&[2, filter[1] * options.groups, 13, 11], &filter, &filter[..1]]);
        agree_within(rounding(dtype), &format!("{filter:?}"), &inputs, |x| x[0].conv2d(&x[1], Some(&x[2]), options));
    }
    agree_within(rounding(BF16), "mixed precision", &tracked(F32, [&[2, 16, 9, 9], &[16, 16, 3, 3]]), |x| {
        let layer = |input: &Tensor| input.conv2d(&x[1], None, plain.padding([1, 1]))?.tanh();
        mixed_precision(BF16, || layer(&layer(&x[0])?))
    });
}

#[test]
fn attention_over_several_blocks() {
    // Shared keys, parts of the keys, queries that see no key, widths that fill no fragment or no run, and wide heads.
    let cases = [(F16, 2, [70, 290], [16, 16]), (BF16, 1, [150, 70], [24, 12]), (F16, 4, [70, 70], [128, 72])];
    for (dtype, sharing, [queries, keys], [width, value_width]) in cases {
        let inputs =
            tracked(dtype, [&[1, 2 * sharing, queries, width], &[1, 2, keys, width], &[1, 2, keys, value_width]]);
        agree_within(rounding(dtype), &format!("{queries} queries, {keys} keys"), &inputs, causal);
    }
}

#[test]
fn attention_with_masks_and_few_queries() {
    for queries in [2, 20] {
        let [q, k, v] = tracked(F16, [&[2, 2, queries, 16], &[2, 1, 140, 16], &[2, 1, 140, 16]]);
        let hidden = random(&[2, 1, queries, 1], Bool, 3);
        let added = random(&[2, 2, queries, 140], F16, 4).mask_fill(&hidden, f64::NEG_INFINITY).unwrap();
        for mask in [random(&[queries, 140], Bool, 5), added] {
            let what = format!("{} mask of {:?}", mask.dtype(), mask.shape());
            agree_within(rounding(F16), &what, &[q.clone(), k.clone(), v.clone(), mask], |x| {
                x[0].attention(&x[1], &x[2], Some(&x[3]), AttentionOptions::default())
            });
        }
    }
}

#[test]
fn attention_keeps_a_nan_to_the_queries_that_meet_it() {
    let [q, k, v] = [0, 1, 2].map(|seed| random(&[1, 2, 40, 16], F16, seed));
    let spoiled = |x: &Tensor, place: [isize; 4]| {
        let mut x = x.copy().unwrap();
        x.set(&place, f64::NAN).unwrap();
        x
    };
    agree("NaN", &[spoiled(&q, [0, 0, 3, 5]), spoiled(&k, [0, 1, 30, 0]), v], causal);
}

#[test]
fn attention_meets_mixed_precision_checkpoints_and_vmap() {
    let of_projection = |x: &[Tensor]| {
        let heads = x[0].linear(&x[1], None)?.reshape(&[2, 24, 3, 2, 16])?.permute(&[2, 0, 3, 1, 4])?;
        causal(&[heads.select(0, 0)?.sin()?, heads.select(0, 1)?, heads.select(0, 2)?])
    };
    let inputs = tracked(F32, [&[2, 24, 8], &[8, 96]]);
    agree_within(2.0 * rounding(BF16), "mixed precision", &inputs, |x| mixed_precision(BF16, || of_projection(x)));
    agree_within(2.0 * rounding(F16), "a checkpoint", &tracked(F16, [&[2, 24, 8], &[8, 96]]), |x| {
        let again = move |x: &[&Tensor]| Ok(vec![of_projection(&[x[0].clone(), x[1].clone()])?]);
        Ok(gannet::checkpoint(again, &[&x[0], &x[1]])?.remove(0))
    });
    agree_within(rounding(F16), "vmap", &tracked(F16, [&[3, 1, 2, 20, 16]]), |x| {
        let each = |x: &[&Tensor]| Ok(vec![causal(&[x[0].clone(), x[0].clone(), x[0].clone()])?]);
        Ok(vmap(each, &[&x[0]], &[Some(0)])?.remove(0))
    });
}

#[test]
fn a_half_cache_decodes_in_a_plan() -> Result<()> {
    let device = device!(Ok(()));
    let generate = |device: Device| -> Result<Vec<Tensor>> {
        let cache = with_default_device(device, || KvCache::new([2, 2, 400, 16], BF16))?;
        let options = AttentionOptions::default().causal(true);
        let attend = compile(|x| Ok(vec![mixed_precision(BF16, || cache.attend(x[0], x[1], x[2], options))?]));
        let step = |(seed, count): (u64, usize)| {
            let [q, k, v] =
                [8, 2, 2].map(|heads| random(&[2, heads, count, 16], F32, 9 * seed + heads as u64).to(device));
            attend.call(&[&q?, &k?, &v?.sin()?])?[0].cast(BF16)
        };
        (0..).zip([1, 200, 1, 1, 3]).map(step).collect()
    };
    for (found, expected) in generate(device)?.iter().zip(generate(Device::Cpu)?) {
        crate::support::assert_within(rounding(BF16), "decoding", found, &expected);
    }
    Ok(())
}
