//! Equations, on operands that mostly fit them, against one loop over all their letters.

use conformance::array::Array;
use conformance::call::Attrs;
use conformance::compare::{Tolerance, arrays};
use conformance::evaluate::refs;
use conformance::sample::Random;
use conformance::{Call, ops};
use gannet::{Dtype, Result, Tensor, grad};

use crate::dice::{Dice, small_numbers};

/// The bytes before the equation, which choose the operands.
const CHOICES: usize = 48;
/// Stand-ins for the axes of an ellipsis, which no equation has.
const SPANNED: [char; 3] = ['0', '1', '2'];

pub fn run(input: &[u8]) -> Result<()> {
    let Some((choices, text)) = input.split_at_checked(CHOICES) else { return Ok(()) };
    let (mut dice, equation) = (Dice(choices), String::from_utf8_lossy(text));
    let dtype = if dice.one_in(4) { dice.dtype() } else { Dtype::F64 };
    let lengths: [usize; 8] = std::array::from_fn(|_| dice.pick(&[2, 2, 2, 3, 3, 1, 1, 0]));
    let (left, right) = equation.split_once("->").map_or((&*equation, None), |(left, right)| (left, Some(right)));
    let (mut operands, mut spelled, mut random) = (Vec::new(), Vec::new(), Random(0));
    for subscripts in left.split(',') {
        let letters = spell_out(subscripts, dice.below(SPANNED.len() + 1));
        let mut shape: Vec<_> = letters.chars().take(8).map(|letter| lengths[letter as usize % 8]).collect();
        if !shape.is_empty() && dice.one_in(8) {
            let axis = dice.below(shape.len());
            shape[axis] = dice.pick(&[1, 1, 1, 0, 4]);
        }
        operands.push(dice.lay_out(&small_numbers(dtype, &shape, &mut random))?);
        spelled.push(letters);
    }
    let all = spelled.concat();
    let mut letters: Vec<_> = all.chars().collect();
    letters.sort_unstable();
    letters.dedup();
    let work = letters.iter().map(|&letter| lengths[letter as usize % 8].max(1) as f64).product::<f64>();
    if work > 1e6 {
        return Ok(());
    }
    let result = Tensor::einsum(&equation, &refs(&operands))?;

    // An operand that was cut to eight axes gives its ellipsis fewer than were spelled out.
    let is_as_spelled = spelled.iter().all(|letters| letters.chars().count() <= 8);
    if is_as_spelled && dtype == Dtype::F64 && work * operands.len() as f64 <= 4000.0 {
        let output = match right {
            Some(right) => spell_out(right, SPANNED.iter().filter(|letter| letters.contains(letter)).count()),
            None => letters.iter().filter(|&&x| SPANNED.contains(&x) || all.matches(x).count() == 1).collect(),
        };
        let attrs = Attrs::from_iter([("plain".into(), format!("{}->{output}", spelled.join(",")).into())]);
        let reference = ops::find("einsum").and_then(|record| record.reference.as_ref()).unwrap();
        let expected = reference(&Call { args: &Vec::from_iter(operands.iter().cloned().map(Some)), attrs: &attrs })?;
        let shapes: Vec<_> = operands.iter().map(Tensor::shape).collect();
        if let Err(cause) = arrays(&Array::of(&result)?, &Array::of(&expected[0])?, Tolerance::Scaled(1e-12)) {
            panic!("einsum: {equation:?} on {shapes:?}: {cause}");
        }
    }
    if dtype.is_float() && dice.one_in(2) {
        let leaves: Vec<_> = operands.iter().map(Tensor::with_requires_grad).collect();
        let gradients = grad(&Tensor::einsum(&equation, &refs(&leaves))?.sum(None, false)?, &refs(&leaves));
        let gradients = gradients.unwrap_or_else(|error| panic!("gradient: {equation:?}: {error}"));
        assert!(gradients.iter().map(Tensor::shape).eq(leaves.iter().map(Tensor::shape)));
    }
    Ok(())
}

/// The letters of `subscripts`, with `spanned` stand-ins for an ellipsis.
fn spell_out(subscripts: &str, spanned: usize) -> String {
    let stand_ins = String::from_iter(&SPANNED[SPANNED.len() - spanned..]);
    subscripts.replace("...", &stand_ins).replace(char::is_whitespace, "")
}

pub fn seeds() -> Vec<Vec<u8>> {
    let record = ops::find("einsum").unwrap();
    let equations = record.small.iter().chain(&record.large).filter_map(|sample| sample.attrs["equation"].as_str());
    let chain = "ab,bc,cd,de,ea,".repeat(4) + "a...->...a";
    let seed = |equation: &str| [0, 1].map(|choice| [&[choice; CHOICES], equation.as_bytes()].concat());
    equations.chain([&*chain, "abcdefgh,abcdefgi->ih"]).flat_map(seed).collect()
}
