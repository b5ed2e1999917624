//! The chunked scan of Mamba-2 (Dao and Gu, 2024) as a custom op whose backward pass recomputes.
//!
//! Each head keeps a matrix `h[t] = exp(a[t]) · h[t-1] + b[t] ⊗ x[t]` and gives `y[t] = c[t] · h[t]`. Cut into
//! chunks, that is mostly matrix products, and no state has to be stored. The example compares values and gradients
//! with those of `gated_scan`, which does store every state.

use gannet::prelude::*;
use gannet::ranked::{Ranked, upper_triangle};
use gannet::{CustomBackward, CustomOp, apply_custom, jvp, vjp};

const HEADS: usize = 4;
const STEPS: usize = 256;
const CHUNK: usize = 32;
const STATE: usize = 16;
const WIDTH: usize = 8;

/// `[heads, steps, features]`.
type Sequence = Ranked<3>;

/// `y[t] = Σ exp(a[s+1] + … + a[t]) · (c[t] · b[s]) · x[s]` over `s ≤ t`.
fn scan(a: &Sequence, [c, b, x]: [&Sequence; 3]) -> Result<Sequence> {
    let ([heads, steps, width], [.., state]) = (x.dims(), b.dims());
    let (chunks, device) = (steps / CHUNK, x.device());
    let chunked = |sequence: &Sequence| sequence.clone().reshape([heads, chunks, CHUNK, sequence.dims()[2]]);
    let (elapsed, c, b, x) = (chunked(a)?.cumsum(2)?, chunked(c)?, chunked(b)?, chunked(x)?);

    // Within a chunk it is attention under a decaying causal mask.
    let between = (elapsed.clone() - elapsed.clone().swap_dims(2, 3))?;
    let decay = between.mask_fill(&upper_triangle(CHUNK, CHUNK, 1, &device)?, f32::NEG_INFINITY)?.exp()?;
    let within = (c.clone().matmul(b.clone().swap_dims(2, 3)?) * decay)?.matmul(x.clone())?;

    // Between chunks it is a short recurrence on what each adds to the state.
    let whole = elapsed.clone().slice(s![.., .., -1])?;
    let added = (b * (whole.clone() - elapsed.clone())?.exp())?.swap_dims(2, 3)?.matmul(x.clone())?;
    let (kept, mut entering) = (whole.exp()?, vec![Ranked::zeros([heads, 1, state, width], &device, x.dtype())?]);
    for chunk in 0..chunks - 1 {
        let of_chunk = |all: &Ranked<4>| all.clone().narrow(1, chunk, 1);
        entering.push((entering[chunk].clone() * of_chunk(&kept) + of_chunk(&added)?)?);
    }
    (within + (c * elapsed.exp())?.matmul(Ranked::cat(entering, 1)?))?.reshape([heads, steps, width])
}

/// [`scan`] against time: the sum is over `s ≥ t`, with the same decay between any two steps.
fn scan_back(a: &Sequence, operands: [&Sequence; 3]) -> Result<Sequence> {
    let a = Ranked::cat(vec![a.clone().slice(s![.., 0])?, a.clone().slice(s![.., 1..;-1])?], 1)?;
    let [c, b, x] = operands.map(|sequence| sequence.clone().flip(&[1]));
    scan(&a, [&c?, &b?, &x?])?.flip(&[1])
}

/// Takes `a`, `c`, `b` and `x`.
struct ChunkedScan;

impl CustomOp for ChunkedScan {
    fn name(&self) -> &'static str {
        "chunked_scan"
    }

    fn forward(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        let input = |number: usize| Sequence::new(inputs[number].clone());
        Ok(vec![scan(&input(0)?, [&input(1)?, &input(2)?, &input(3)?])?.inner()])
    }

    /// Each gradient is the same scan with its operands in other roles, so only the inputs are needed.
    fn backward(&self, cx: &CustomBackward) -> Result<Vec<Option<Tensor>>> {
        let input = |number: usize| Sequence::new(cx.inputs[number].clone());
        let (a, c, b, x, dy) = (input(0)?, input(1)?, input(2)?, input(3)?, Sequence::new(cx.grads[0].clone())?);
        let (dc, db, dx) = (scan(&a, [&dy, &x, &b])?, scan_back(&a, [&x, &dy, &c])?, scan_back(&a, [&b, &c, &dy])?);
        let da = (c * dc.clone() - (b * db.clone())?)?.sum_dim(2)?.flip(&[1])?.cumsum(1)?.flip(&[1])?;
        Ok([da, dc, db, dx].map(|gradient| Some(gradient.inner())).to_vec())
    }
}

/// The recurrence as it is written, with every element of the state a channel of `gated_scan`.
fn step_by_step(inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
    let (a, c, b, x) = (inputs[0], inputs[1], inputs[2], inputs[3]);
    let added = (b.unsqueeze(-1)? * x.unsqueeze(-2)?)?;
    let flat = added.reshape_to(&[HEADS, STEPS, STATE * WIDTH])?;
    let states = gated_scan(&a.exp()?.broadcast_to(flat.shape())?, &flat)?;
    let states = states.unflatten(-1, &[STATE, WIDTH])?;
    Ok(vec![c.unsqueeze(-2)?.matmul(&states)?.squeeze(-2)?])
}

fn compare(name: &str, found: &Tensor, expected: &Tensor) -> Result<()> {
    let largest = |x: &Tensor| x.abs()?.flatten()?.amax(0, false)?.item::<f64>();
    let error = largest(&(found - expected)?)? / largest(expected)?;
    println!("{name:>8}: relative difference {error:.1e}");
    assert!(error < 1e-10, "{name} differs from that of gated_scan");
    Ok(())
}

fn main() -> Result<()> {
    let generator = Generator::new(0);
    let random = |features: usize| generator.normal(&[HEADS, STEPS, features], 0.0, 1.0, Dtype::F64);
    let a = generator.uniform(&[HEADS, STEPS, 1], -0.1, 0.0, Dtype::F64)?;
    let (inputs, weights) = ([&a, &random(STATE)?, &random(STATE)?, &random(WIDTH)?], random(WIDTH)?);
    let chunked = |inputs: &[&Tensor]| apply_custom(ChunkedScan, inputs);

    let (y, gradients) = vjp(chunked, &inputs, &[&weights])?;
    let (expected_y, expected_gradients) = vjp(step_by_step, &inputs, &[&weights])?;
    compare("y", &y[0], &expected_y[0])?;
    for (number, name) in ["da", "dc", "db", "dx"].into_iter().enumerate() {
        compare(name, &gradients[number], &expected_gradients[number])?;
    }
    // The backward pass is written in tensor ops, so forward mode follows from it.
    compare("tangent", &jvp(chunked, &inputs, &inputs)?.1[0], &jvp(step_by_step, &inputs, &inputs)?.1[0])
}

#[test]
fn the_two_scans_agree() -> Result<()> {
    main()
}
