//! Einstein summation, as views, sums and matrix products.

mod equation;

use gannet_base::dtype::is_half;
use gannet_base::{Length, Lengths};
use gannet_kernels::reduce::Fold;
use gannet_kernels::{Dims, MAX_RANK};

use crate::context::product_dtype;
use crate::op::Spec;
use crate::{ErrorKind, Result, Tensor};
use equation::{Equation, Set, members, set_of};

/// With up to this many terms left every order is tried; before that, the cheapest product goes next.
const MOST_SEARCHED: usize = 5;
/// That product is chosen among this many terms, so that planning stays linear in their number.
const MOST_COMPARED: usize = 16;
/// How much of an equation an error repeats.
const LONGEST_QUOTE: usize = 80;

/// A tensor with a different label on each axis.
struct Term {
    tensor: Tensor,
    labels: Dims,
}

impl Term {
    /// Takes the diagonals of repeated labels, and drops the axes of length 1, which is how they broadcast.
    #[track_caller]
    fn new(operand: &Tensor, labels: &[usize]) -> Result<Self> {
        let axes = labels.iter().copied().zip(operand.lengths()).filter(|&(_, len)| len != Length::ONE);
        let (mut labels, shape): (Dims, Lengths) = axes.unzip();
        let mut tensor = operand.reshaped(&shape)?;
        while let Some(pair) = pairs(labels.len()).find(|&[a, b]| labels[a] == labels[b]) {
            let order: Dims = (0..labels.len()).filter(|axis| !pair.contains(axis)).chain(pair).collect();
            tensor = tensor.permuted(&order)?.diagonal(0)?;
            labels = order[..order.len() - 1].iter().map(|&axis| labels[axis]).collect();
        }
        Ok(Self { tensor, labels })
    }

    fn set(&self) -> Set {
        set_of(&self.labels)
    }

    fn length(&self, label: usize) -> Option<Length> {
        self.labels.iter().position(|&own| own == label).map(|axis| self.tensor.lengths()[axis])
    }

    /// Its labels that are in `set`, in its own order.
    fn among(&self, set: Set) -> Dims {
        self.labels.iter().copied().filter(|label| set >> label & 1 == 1).collect()
    }

    /// Sums over all the labels outside `kept`.
    #[track_caller]
    fn summed(self, kept: Set) -> Result<Self> {
        let axes = self.labels.iter().rev().fold(0, |axes, label| axes << 1 | u8::from(kept >> label & 1 == 0));
        let labels = self.among(kept);
        Ok(Self { tensor: if axes == 0 { self.tensor } else { self.tensor.folded(Fold::Sum, axes, false)? }, labels })
    }

    /// The tensor with one axis for each group of labels. A label that it lacks counts as an axis of length 1.
    #[track_caller]
    fn grouped<'a>(&self, groups: impl Iterator<Item = &'a [usize]>) -> Result<Tensor> {
        let mut order = Dims::new();
        let mut shape = Lengths::new();
        let lengths = self.tensor.lengths();
        for group in groups {
            let before = order.len();
            order.extend(group.iter().filter_map(|label| self.labels.iter().position(|own| own == label)));
            shape.push(order[before..].iter().fold(Length::ONE, |product, &axis| product * lengths[axis]));
        }
        self.tensor.permuted(&order)?.reshaped(&shape)
    }

    /// The product, summed over the labels outside `kept`, which both terms have.
    #[track_caller]
    fn times(&self, other: &Self, kept: Set, equation: &Equation) -> Result<Self> {
        let shared = self.set() & other.set();
        let (batch, inner) = (self.among(shared & kept), self.among(shared & !kept));
        let (rows, columns) = (self.among(!shared), other.among(!shared));
        // Many short dot products are quicker as one pass over elements, unless that would round each to a half.
        let is_exact = !is_half(self.tensor.dtype()) && product_dtype(self.tensor.dtype()).is_none();
        let dots = rows.is_empty() && columns.is_empty() && !batch.is_empty() && is_exact;
        if inner.is_empty() || dots {
            let labels: Dims = self.labels.iter().chain(&columns).copied().collect();
            let tensor = self.grouped(labels.chunks(1))?.mul(&other.grouped(labels.chunks(1))?)?;
            return Self { tensor, labels }.summed(kept);
        }
        // Batch axes that stay apart need no copy.
        let batches = || batch.chunks(if batch.len() + 2 <= MAX_RANK { 1 } else { MAX_RANK });
        let left = self.grouped(batches().chain([&rows[..], &inner]))?;
        let right = other.grouped(batches().chain([&inner[..], &columns]))?;
        let labels: Dims = batch.iter().chain(&rows).chain(&columns).copied().collect();
        Spec::packed("einsum", &equation.shape(&labels), left.dtype())?;
        let shape: Lengths = labels.iter().filter_map(|&label| self.length(label).or(other.length(label))).collect();
        Ok(Self { tensor: left.matmul(&right)?.reshaped(&shape)?, labels })
    }
}

fn pairs(count: usize) -> impl Iterator<Item = [usize; 2]> {
    (0..count).flat_map(|second| (0..second).map(move |first| [first, second]))
}

/// The labels of `outside` and of all the terms but `pair`.
fn needed(terms: &[Set], pair: [usize; 2], outside: Set) -> Set {
    terms.iter().enumerate().filter(|(term, _)| !pair.contains(term)).fold(outside, |set, (_, term)| set | term)
}

impl Equation {
    fn shape(&self, labels: &[usize]) -> Dims {
        labels.iter().map(|&label| self.lengths[label]).collect()
    }

    /// The multiplications in the product of `pair`, and the labels of its result.
    fn price(&self, terms: &[Set], pair: [usize; 2], outside: Set) -> (f64, Set) {
        let all = terms[pair[0]] | terms[pair[1]];
        let count = members(all).map(|label| self.lengths[label] as f64).product::<f64>();
        let result = all & needed(terms, pair, outside);
        (if result.count_ones() as usize > MAX_RANK { f64::INFINITY } else { count }, result)
    }

    /// The pair of `terms` to multiply next, and what that costs; with few terms, what all the products cost.
    fn next_pair(&self, terms: &[Set], outside: Set) -> ([usize; 2], f64) {
        let total = |pair: [usize; 2]| {
            let (cost, result) = self.price(terms, pair, outside);
            if terms.len() > MOST_SEARCHED {
                // An outer product is cheap now and dear later.
                return if terms[pair[0]] & terms[pair[1]] == 0 { cost * 1e18 } else { cost };
            }
            let mut rest = terms.to_vec();
            rest[pair[0]] = result;
            rest.remove(pair[1]);
            cost + self.next_pair(&rest, outside).1
        };
        pairs(terms.len()).map(|pair| (pair, total(pair))).min_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or(([0, 0], 0.0))
    }

    #[track_caller]
    fn evaluate(&self, operands: &[&Tensor]) -> Result<Tensor> {
        let dtype = operands[0].dtype();
        let output = set_of(&self.output);
        Spec::packed("einsum", &self.shape(&self.output), dtype)?;
        let mut waiting = Vec::with_capacity(operands.len());
        let mut seen = 0;
        let mut kept = output;
        for (operand, labels) in operands.iter().zip(&self.inputs).rev() {
            let term = Term::new(operand, labels)?;
            // With each term goes the set of labels that the output and the terms after it have.
            let set = term.set();
            let later = seen | output;
            (kept, seen) = (kept | seen & set, seen | set);
            waiting.push((term, later));
        }
        // Half floats are rounded once.
        let steps = operands.len() - 1 + usize::from(seen & !kept != 0);
        let mut terms = Vec::<Term>::new();
        let mut outside = output;
        loop {
            while let Some((mut term, later)) = waiting.pop_if(|_| terms.len() < MOST_COMPARED) {
                if steps > 1 {
                    term.tensor = term.tensor.widened()?;
                }
                terms.push(term.summed(kept)?);
                outside = later;
            }
            if let [result] = &terms[..] {
                return result.grouped(self.output.chunks(1))?.cast(dtype);
            }
            let sets: Vec<Set> = terms.iter().map(Term::set).collect();
            let pair = self.next_pair(&sets, outside).0;
            let second = terms.remove(pair[1]);
            let first = &terms[pair[0]];
            // Rows come before columns, so the term whose own label the output has first goes on the left.
            let own = self.output.iter().find(|&&label| (first.set() ^ second.set()) >> label & 1 == 1);
            let swap = own.is_some_and(|label| second.labels.contains(label));
            let (left, right) = if swap { (&second, first) } else { (first, &second) };
            terms[pair[0]] = left.times(right, needed(&sets, pair, outside), self)?;
        }
    }
}

impl Tensor {
    /// Einstein summation. The equation gives a letter to each axis of each operand, and after `->` to those of the
    /// result, which is the operands' product summed over the other letters.
    ///
    /// - Without `->`, the result has the letters that stand once, in ASCII order.
    /// - A letter repeated in one operand takes its diagonal. An axis of length 1 broadcasts.
    /// - `...` stands for any further axes, which broadcast from the right and lead a result without `->`.
    ///
    /// Operands are multiplied in pairs, as matrix products. Up to five go in the order with the fewest
    /// multiplications; with more, the cheapest pair goes first. No result on the way may have more than 8 axes.
    ///
    /// ```
    /// use gannet::Tensor;
    /// let a = Tensor::from_vec([2, 2], vec![1f32, 2., 3., 4.])?;
    /// assert_eq!(Tensor::einsum("ij,kj->ik", &[&a, &a])?.to_vec::<f32>()?, [5., 11., 11., 25.]);
    /// assert_eq!(Tensor::einsum("ii", &[&a])?.item::<f32>()?, 5.);
    /// # Ok::<(), gannet::Error>(())
    /// ```
    #[track_caller]
    pub fn einsum(equation: &str, operands: &[&Self]) -> Result<Self> {
        let fault = |kind: ErrorKind, cause: &str| {
            let quote: String = equation.chars().take(LONGEST_QUOTE).collect();
            let more = if quote.len() < equation.len() { " (cut short)" } else { "" };
            crate::Error::new(kind, "einsum", format!("{quote:?}{more}: {cause}"))
        };
        let shapes: Vec<_> = operands.iter().map(|operand| operand.sizes()).collect();
        let parsed = Equation::parse(equation, &shapes).map_err(|cause| fault(ErrorKind::Shape, &cause))?;
        operands.iter().try_for_each(|operand| operands[0].expect_same_dtype("einsum", operand))?;
        operands[0].expect_number("einsum")?;
        parsed.evaluate(operands).map_err(|error| fault(error.kind(), error.message()))
    }
}
