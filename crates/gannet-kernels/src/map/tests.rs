use super::*;
use crate::gemm::tests::Random;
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
    let (builder, quotient) = (Builder::default(), if dtype == Dtype::I64 { Sub } else { Div });
    let mut values: Vec<_> = inputs.iter().enumerate().map(|(i, input)| (builder.input(i), input.clone())).collect();
    for _ in 0..2 + random.below(12) {
        let opcode = random.pick(&[Neg, Relu, Add, Sub, Mul, quotient, Chain, WherePositive, Abs, Maximum]);
        let mut at = [values.len() - 1 - random.below(2), random.below(values.len())];
        at[..opcode.arity()].rotate_left(random.below(2));
        let (at, alone) = (&at[..opcode.arity()], Builder::default());
        let single = alone.finish(&[alone.apply(opcode, &[alone.input(0), alone.input(1)][..at.len()])]);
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
