//! Matrix products, convolutions and attention.

use gannet::Dtype::{BF16, Bool, F16, F32, F64, I8, I32, I64, U8};
use gannet::nn::KvCache;
use gannet::{AttentionOptions, ConvOptions, Device, Tensor, with_default_device};

use crate::support::{agree, agree_exactly, assert_same, random, tracked, values};

#[test]
fn products_of_each_size_class() {
    // Tile edges, parts of the depth, few rows, few columns, and no depth.
    for [m, k, n] in [[65, 33, 67], [20, 1100, 24], [1, 2100, 70], [7, 40, 90], [90, 40, 3], [9, 0, 9]] {
        let inputs = tracked(F32, [&[m, k], &[k, n], &[n]]);
        agree(&format!("{m} by {k} by {n}"), &inputs, |x| x[0].linear(&x[1], Some(&x[2])));
    }
}

#[test]
fn products_of_views_and_batches() {
    agree("transposed", &values(F32, [&[21, 30], &[25, 21]]), |x| x[0].t()?.matmul(&x[1].t()?));
    agree("a row and a transpose", &values(F32, [&[1, 4200], &[25, 4200]]), |x| x[0].matmul(&x[1].t()?));
    agree("broadcast", &values(F32, [&[2, 1, 12, 17], &[3, 17, 11]]), |x| x[0].matmul(&x[1]));
    agree("stacked", &values(F32, [&[5, 3, 17], &[17, 11]]), |x| x[0].swap_axes(0, 1)?.matmul(&x[1]));
}

#[test]
fn products_of_each_dtype() {
    for rows in [1, 19] {
        let shapes: [&[usize]; 2] = [&[rows, 530], &[530, 11]];
        for dtype in [F64, F16, BF16] {
            agree(dtype.name(), &values(dtype, shapes), |x| x[0].matmul(&x[1]));
        }
        for dtype in [I64, I32, I8, U8] {
            agree_exactly(dtype.name(), &values(dtype, shapes), |x| x[0].matmul(&x[1]));
        }
        agree("mixed", &[random(shapes[0], F32, 0), random(shapes[1], BF16, 1)], |x| x[0].linear_mixed(&x[1], None));
    }
}

#[test]
fn convolutions_in_every_role() {
    let plain = ConvOptions::default();
    let cases = [
        ([12, 10, 3, 3], plain.padding([1, 1])),
        ([12, 10, 1, 1], plain.stride([2, 3])),
        ([20, 9, 5, 4], plain.stride([2, 4]).dilation([1, 2]).padding([3, 2]).groups(2)),
        ([6, 1, 3, 3], plain.stride([2, 1]).padding([1, 1]).groups(6)),
        ([6, 2, 2, 3], plain.dilation([3, 1]).groups(2)),
    ];
    for (filter, options) in cases {
        let inputs = tracked(F32, [&[2, filter[1] * options.groups, 17, 18], &filter, &filter[..1]]);
        agree(&format!("{filter:?}, {options:?}"), &inputs, |x| x[0].conv2d(&x[1], Some(&x[2]), options));
    }
    // Some pixels are reached by no tap.
    let (inputs, options) = (tracked(F32, [&[2, 4, 5, 6], &[4, 3, 2, 3], &[3]]), plain.stride([3, 2]).padding([0, 1]));
    agree("transposed", &inputs, |x| x[0].conv_transpose2d(&x[1], Some(&x[2]), options.output_padding([2, 1])));
}

#[test]
fn attention_over_several_blocks() {
    // Both sides of square, parts of the keys, queries that see no key, and values wider than a group's sums.
    let cases = [(F32, 2, [70, 150], [20, 20]), (F32, 1, [45, 30], [9, 140]), (F64, 2, [1, 200], [8, 8])];
    for (dtype, sharing, [queries, keys], [width, value_width]) in cases {
        let inputs =
            tracked(dtype, [&[1, 2 * sharing, queries, width], &[1, 2, keys, width], &[1, 2, keys, value_width]]);
        for causal in [false, true] {
            agree(&format!("{queries} queries, {keys} keys, causal {causal}"), &inputs, |x| {
                x[0].attention(&x[1], &x[2], None, AttentionOptions::default().causal(causal))
            });
        }
    }
}

#[test]
fn attention_with_masks() {
    let [q, k, v] = tracked(F32, [&[2, 2, 5, 6], &[2, 2, 140, 6], &[2, 2, 140, 6]]);
    let hidden = random(&[2, 1, 5, 1], Bool, 3);
    let added = random(&[2, 1, 5, 140], F32, 4).mask_fill(&hidden, f64::NEG_INFINITY).unwrap();
    for mask in [random(&[5, 140], Bool, 5), hidden, added] {
        let what = format!("{} mask of {:?}", mask.dtype(), mask.shape());
        agree(&what, &[q.clone(), k.clone(), v.clone(), mask], |x| {
            x[0].attention(&x[1], &x[2], Some(&x[3]), AttentionOptions::default())
        });
    }
}

#[test]
fn rows_of_a_half_cache_slide_each_at_its_own_length() {
    let device = device!();
    let generate = |device: Device| {
        let cache = with_default_device(device, || KvCache::new([3, 2, 200, 8], F16)).unwrap();
        [(&[2i64][..], 150, true), (&[0, 2], 1, true), (&[2, 1, 0], 40, false)].map(|(rows, count, causal)| {
            let (wide, narrow) = ([rows.len(), 4, count, 8], [rows.len(), 2, count, 8]);
            let [q, k, v] = values(F32, [&wide, &narrow, &narrow]).map(|x| x.to(device).unwrap());
            let chosen =
                cache.select_rows(&Tensor::from_slice(&[rows.len()], rows).unwrap().to(device).unwrap()).unwrap();
            chosen.attend(&q, &k, &v, AttentionOptions::default().causal(causal).window(21)).unwrap()
        })
    };
    for (found, expected) in generate(device).iter().zip(generate(Device::Cpu)) {
        assert_same("cached attention", device, found, &expected, false);
    }
}

#[test]
fn a_cache_attends_to_the_length_in_use() {
    let device = device!();
    let generate = |device: Device| {
        let cache = with_default_device(device, || KvCache::new([1, 2, 300, 8], F32)).unwrap();
        [3, 1, 130, 1].map(|count| {
            let [q, k, v] =
                values(F32, [&[1, 4, count, 8], &[1, 2, count, 8], &[1, 2, count, 8]]).map(|x| x.to(device).unwrap());
            cache.attend(&q, &k, &v, AttentionOptions::default().causal(true)).unwrap()
        })
    };
    for (found, expected) in generate(device).iter().zip(generate(Device::Cpu)) {
        assert_same("cached attention", device, found, &expected, false);
    }
}
