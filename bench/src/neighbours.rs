//! The main kernels at round sizes and at those beside them, to show any cliff.

use gannet::{AttentionOptions, ConvOptions, Result, Tensor, randn_f32};

use crate::seconds_per_call;

const SIZES: [usize; 8] = [63, 64, 65, 100, 128, 1000, 1024, 1025];

/// A name; the operands' shapes and the operations or elements at a size; and the kernel.
type Row = (&'static str, fn(usize) -> (Vec<Vec<usize>>, usize), fn(&[Tensor]) -> Result<Tensor>);

const ROWS: [Row; 7] = [
    ("`[n,n] @ [n,n]`, GFLOP/s", |n| (vec![vec![n, n]; 2], 2 * n * n * n), |x| x[0].matmul(&x[1])),
    ("`[768,n]ᵀ @ [768,n]`, GFLOP/s", |n| (vec![vec![768, n]; 2], 2 * 768 * n * n), |x| x[0].t()?.matmul(&x[1])),
    (
        "attention over `[2,4,n,64]`, GFLOP/s",
        |n| (vec![vec![2, 4, n, 64]; 3], 8 * 4 * n * n * 64),
        |x| x[0].attention(&x[1], &x[2], None, AttentionOptions::default()),
    ),
    (
        "3x3 convolution of `[4,64,28,28]` to n channels, GFLOP/s",
        |n| (vec![vec![4, 28, 28, 64], vec![n, 64, 3, 3]], 2 * 4 * 28 * 28 * 64 * 9 * n),
        |x| x[0].permute(&[0, 3, 1, 2])?.conv2d(&x[1], None, ConvOptions::default().padding([1, 1])),
    ),
    ("softmax of rows of n, G elements/s", rows, |x| x[0].softmax(-1)),
    ("layer norm of rows of n, G elements/s", rows, |x| x[0].layer_norm(1e-5)),
    ("sum of rows of n, G elements/s", rows, |x| x[0].sum(Some(&[0]), false)),
];

fn rows(n: usize) -> (Vec<Vec<usize>>, usize) {
    (vec![vec![(1 << 17) / n, n]], (1 << 17) / n * n)
}

pub fn report() -> Result<()> {
    println!("| n | {} |\n{}|", SIZES.map(|n| n.to_string()).join(" | "), "|---".repeat(SIZES.len() + 1));
    for (name, sized, kernel) in ROWS {
        let rate = |n| {
            let (shapes, work) = sized(n);
            let operands =
                shapes.iter().zip(0..).map(|(shape, seed)| randn_f32(shape, seed)).collect::<Result<Vec<_>>>()?;
            let rate = work as f64 * 1e-9 / seconds_per_call(|| kernel(&operands).map(drop), 0.1)?;
            Ok(format!("{rate:.*}", usize::from(rate < 50.0)))
        };
        println!("| {name} | {} |", SIZES.into_iter().map(rate).collect::<Result<Vec<_>>>()?.join(" | "));
    }
    Ok(())
}
