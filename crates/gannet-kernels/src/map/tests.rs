use super::*;
use crate::gemm::tests::{Owned, Random};
use crate::settings::{Isa, with_isa, with_threads};
use crate::{Dtype, Layout};

fn at(data: &[f32], layout: &Layout, flat: usize) -> f32 {
    data[layout.offset().wrapping_add_signed(layout.distance(flat))]
}

#[test]
fn a_program_with_two_outputs_is_right_on_any_layout() {
    let builder = Builder::default();
    let (x, y) = (builder.input(0), builder.input(1));
    let scaled = x * builder.parameter(0) + y;
    let program = builder.finish(&[scaled.relu() - x, scaled.lt(3.0)]);
    let data: Vec<f32> = (0..200_000).map(|i| (i * 7919 % 23) as f32 - 11.0).collect();
    for (rows, columns) in [(1, 1), (3, 5), (67, 3), (131, 259), (2001, 7), (0, 4)] {
        let packed = Layout::contiguous(&[rows, columns]).unwrap();
        let transposed = Layout::ordered(&[rows, columns], &[1, 0]).unwrap();
        let gapped = Layout::contiguous(&[rows, columns * 2]).unwrap().slice(1, columns * 2 - 1, columns, -2);
        let [row, column] = [[1, columns], [rows, 1]].map(|shape| Layout::contiguous(&shape).unwrap());
        let layouts = [packed, transposed, gapped, row, column, Layout::SCALAR];
        for (isa, threads) in Isa::available().into_iter().zip([5, 2, 1]) {
            for (a, b) in layouts.iter().flat_map(|a| layouts.iter().map(move |b| (a, b))) {
                for frame in [&packed, &transposed] {
                    let (mut values, mut truths) = (vec![0f32; packed.numel()], vec![9u8; packed.numel()]);
                    let inputs = [a, b].map(|layout| ArrayRef::new(&data, Dtype::F32, layout));
                    let mut outputs = [
                        ArrayMut::new(&mut values, Dtype::F32, frame),
                        ArrayMut::new(&mut truths, Dtype::Bool, &packed),
                    ];
                    with_isa(isa, || with_threads(threads, || run(&program, &[0.5], &inputs, &mut outputs))).unwrap();
                    let [a, b] = [a, b].map(|layout| layout.broadcast_to(packed.shape()).unwrap());
                    for (i, &truth) in truths.iter().enumerate() {
                        let scaled = at(&data, &a, i) * 0.5 + at(&data, &b, i);
                        assert_eq!(at(&values, frame, i), scaled.max(0.0) - at(&data, &a, i));
                        assert_eq!(truth, u8::from(scaled < 3.0));
                    }
                }
            }
        }
    }
}

#[test]
fn outputs_may_overwrite_inputs() {
    let builder = Builder::default();
    let (x, y) = (builder.input(0), builder.input(1));
    let program = builder.finish(&[x + y, x - y]);
    let layout = Layout::contiguous(&[3000]).unwrap();
    let (mut a, mut b) = (vec![5f32; 3000], vec![2f32; 3000]);
    let bases = [a.as_mut_ptr().cast::<u8>(), b.as_mut_ptr().cast()];
    // SAFETY: both vectors outlive the run, which allows an output to be an input.
    let (inputs, mut outputs) = unsafe {
        (
            bases.map(|p| ArrayRef::from_raw(p, Dtype::F32, &layout)),
            bases.map(|p| ArrayMut::from_raw(p, Dtype::F32, &layout)),
        )
    };
    run(&program, &[], &inputs, &mut outputs).unwrap();
    assert!(a.iter().all(|&x| x == 7.0) && b.iter().all(|&x| x == 3.0));
}

/// A program of random arithmetic on three inputs, and its outputs computed one opcode at a time.
fn random_program<T: bytemuck::Pod>(random: &mut Random, dtype: Dtype, inputs: &[Vec<T>]) -> (Program, Vec<Vec<T>>) {
    use Opcode::*;
    let builder = Builder::default();
    let (quotient, rounding) = if dtype == Dtype::I64 { (Sub, Trunc) } else { (Div, RoundToBF16) };
    let mut values: Vec<_> = inputs.iter().enumerate().map(|(i, input)| (builder.input(i), input.clone())).collect();
    for _ in 0..2 + random.below(12) {
        let arithmetic = random.pick(&[Neg, Relu, Add, Sub, Mul, quotient, Chain, WherePositive, Abs, Maximum]);
        let other = random.pick(&[Sign, Floor, Round, Minimum, Eq, Ne, Lt, Le, Select, Select, rounding]);
        let opcode = random.pick(&[arithmetic, arithmetic, other]);
        let mut at = [values.len() - 1 - random.below(2), random.below(values.len()), random.below(values.len())];
        at[..opcode.arity()].rotate_left(random.below(opcode.arity()));
        let (at, alone) = (&at[..opcode.arity()], Builder::default());
        let single = alone.finish(&[alone.apply(opcode, &[0, 1, 2].map(|input| alone.input(input))[..at.len()])]);
        let result = evaluate(&single, dtype, &at.iter().map(|&at| values[at].1.clone()).collect::<Vec<_>>()).remove(0);
        values.push((builder.apply(opcode, &at.iter().map(|&at| values[at].0).collect::<Vec<_>>()), result));
    }
    let outputs = [values.len() - 1, random.below(values.len()), values.len() - 1];
    let (outputs, expected): (Vec<_>, _) = outputs[..1 + random.below(3)].iter().map(|&at| values[at].clone()).unzip();
    (builder.finish(&outputs), expected)
}

fn evaluate<T: bytemuck::Pod>(program: &Program, dtype: Dtype, inputs: &[Vec<T>]) -> Vec<Vec<T>> {
    let layout = Layout::contiguous(&[inputs[0].len()]).unwrap();
    let mut results = vec![vec![T::zeroed(); layout.numel()]; program.outputs().len()];
    let inputs: Vec<_> = inputs.iter().map(|input| ArrayRef::new(input, dtype, &layout)).collect();
    let mut outputs: Vec<_> = results.iter_mut().map(|result| ArrayMut::new(result, dtype, &layout)).collect();
    run(program, &[], &inputs, &mut outputs).unwrap();
    results
}

fn check_chains<T: bytemuck::Pod + PartialOrd>(dtype: Dtype, elements: &[T]) {
    let (random, mut chains) = (&mut Random(1), 0);
    for isa in Isa::available().into_iter().cycle().take(300) {
        let len = random.pick(&[1, 19, 128, 300, 2500]);
        let inputs = [(); 3].map(|()| (0..len).map(|_| random.pick(elements)).collect());
        let (program, expected) = with_isa(isa, || random_program(random, dtype, &inputs));
        let found = with_isa(isa, || evaluate(&program, dtype, &inputs)).concat();
        let is_nan = |x: &T| x.partial_cmp(x).is_none();
        let same = |(a, b): (&T, T)| bytemuck::bytes_of(a) == bytemuck::bytes_of(&b) || (is_nan(a) && is_nan(&b));
        assert!(found.iter().zip(expected.concat()).all(same), "{program:?} in {dtype} on {isa:?}");
        chains +=
            program.passes.list.iter().filter(|pass| matches!(pass.0, gannet_base::program::Work::Chain(..))).count();
    }
    assert!(chains > 100, "only {chains} chains were tried");
}

#[test]
fn chains_give_the_bits_of_their_opcodes_run_apart() {
    let floats = [0.0, -0.0, 0.1, -1.7, 3.0, 1e-3, 2.3, -5.9, f64::INFINITY, f64::NAN];
    check_chains(Dtype::F32, &floats.map(|x| x as f32));
    check_chains(Dtype::F64, &floats);
    check_chains(Dtype::I64, &[0, 1, -2, 7, -31, i64::MAX]);
}

#[test]
fn narrow_integers_give_the_low_bits_of_wide_ones() {
    let random = &mut Random(2);
    for isa in Isa::available().into_iter().cycle().take(300) {
        let len = random.pick(&[1, 19, 300]);
        let mut draw = |elements: &[i64]| [(); 3].map(|()| (0..len).map(|_| random.pick(elements)).collect::<Vec<_>>());
        let (words, bytes) = (draw(&[0, 1, -2, 7, 46_341, i32::MAX.into(), i32::MIN.into()]), draw(&[0, 1, 16, 255]));

        let (program, expected) = random_program(random, Dtype::I64, &words);
        let inputs = words.map(|input| input.into_iter().map(|x| x as i32).collect());
        let found = with_isa(isa, || evaluate(&program, Dtype::I32, &inputs)).concat();
        assert!(found.into_iter().eq(expected.concat().into_iter().map(|x| x as i32)), "{program:?} on {isa:?}");

        let (program, expected) = random_program(random, Dtype::I64, &bytes);
        let inputs = bytes.map(|input| input.into_iter().map(|x| x as u8).collect());
        let found = with_isa(isa, || evaluate(&program, Dtype::U8, &inputs)).concat();
        assert!(found.into_iter().eq(expected.concat().into_iter().map(|x| x as u8)), "{program:?} on {isa:?}");
    }
}

#[test]
fn integer_quotients_round_down() {
    let builder = Builder::default();
    let program = builder.finish(&[builder.input(0) / builder.input(1)]);
    for largest in [i64::from(i32::MAX), 1 << 31, i64::MAX] {
        let values = [1, -1, 2, -3, 7, largest - 1, largest, -largest];
        let (a, b): (Vec<_>, Vec<_>) = values.iter().flat_map(|&a| values.map(|b| (a, b))).unzip();
        let down = |(&a, &b): (&i64, &i64)| (a * b.signum()).div_euclid(b.abs());
        let expected: Vec<_> = a.iter().zip(&b).map(down).collect();
        for isa in Isa::available() {
            assert_eq!(with_isa(isa, || evaluate(&program, Dtype::I64, &[a.clone(), b.clone()]))[0], expected);
        }
    }
}

#[test]
fn casts_of_floats_to_integers_saturate() {
    fn to<T: bytemuck::Pod>(values: &[f32], dtype: Dtype) -> Vec<T> {
        let (builder, layout) = (Builder::default(), Layout::contiguous(&[values.len()]).unwrap());
        let (program, mut out) = (builder.finish(&[builder.input(0)]), vec![T::zeroed(); values.len()]);
        let input = ArrayRef::new(values, Dtype::F32, &layout);
        run(&program, &[], &[input], &mut [ArrayMut::new(&mut out, dtype, &layout)]).unwrap();
        out
    }
    let edges = [0.0, 0.9, 1.0, 254.5, 255.0, 256.0, 2147483520.0, 2147483648.0, 9.3e18, f32::INFINITY, f32::NAN];
    let values = [edges, edges.map(|x| -x)].concat().repeat(7);
    for isa in Isa::available() {
        with_isa(isa, || {
            assert!(to::<u8>(&values, Dtype::U8).into_iter().eq(values.iter().map(|&x| x as u8)));
            assert!(to::<i32>(&values, Dtype::I32).into_iter().eq(values.iter().map(|&x| x as i32)));
            assert!(to::<i64>(&values, Dtype::I64).into_iter().eq(values.iter().map(|&x| x as i64)));
            assert!(to::<u8>(&values, Dtype::Bool).into_iter().eq(values.iter().map(|&x| u8::from(x != 0.0))));
        });
    }
}

#[test]
fn streamed_programs_are_right_on_any_runs_and_dtypes() {
    let builder = Builder::default();
    let (x, y) = (builder.input(0), builder.input(1));
    let raised = (x * y).le(-0.25).select(-0.25, x * y);
    let program = builder.finish(&[raised.ge(y).select(y, 0.5 - raised), x]);
    let random = &mut Random(3);
    for isa in Isa::available().into_iter().cycle().take(120) {
        let shape = random.pick(&[[3, 5, 300], [2, 1, 1031], [3, 301, 17], [2, 70, 128], [1, 2, 70]]);
        let [a, b] = [(); 2].map(|()| {
            let dtype = random.pick(&[Dtype::F32, Dtype::F32, Dtype::BF16, Dtype::F16, Dtype::Bool]);
            let own = shape.map(|len| random.pick(&[len, len, 1]));
            let wider = Layout::contiguous(&[own[0], own[1], own[2] + random.pick(&[0, 0, 3])]).unwrap();
            Owned::new(random, dtype, wider.slice(2, 0, own[2], 1).broadcast_to(&shape).unwrap())
        });
        let frame = Layout::contiguous(&shape).unwrap();
        let dtype = random.pick(&[Dtype::F32, Dtype::BF16, Dtype::F16]);
        let [mut out, mut copy] = [dtype, Dtype::F32].map(|dtype| Owned::new(random, dtype, frame));
        let mut expected = out.clone();
        for (at, (x, y)) in a.values().into_iter().zip(b.values()).enumerate() {
            let (product, y) = (x as f32 * y as f32, y as f32);
            let raised = if product <= -0.25 { -0.25 } else { product };
            expected.set(at, if raised >= y { y } else { 0.5 - raised }.into());
        }
        let (inputs, outputs) = ([a.view(), b.view()], &mut [out.view_mut(), copy.view_mut()]);
        with_isa(isa, || with_threads(random.pick(&[1, 3]), || run_as(Dtype::F32, &program, &[], &inputs, outputs)))
            .unwrap();
        assert!(out.values() == expected.values() && copy.values() == a.values(), "{:?} {:?}", a.layout, b.layout);
        with_isa(isa, || cast(b.view(), copy.view_mut())).unwrap();
        assert!(copy.values() == b.values(), "{:?}", b.layout);
    }
}
