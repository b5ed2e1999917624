//! All that the tests know of one op. [`crate::ops`] shows how to write a record.

use gannet::{Result, Tensor};

use crate::call::{Call, Outputs};
use crate::reference;
use crate::sample::Sample;

/// A way from an op's arguments to its outputs.
pub type Function = Box<dyn Fn(&Call) -> Result<Vec<Tensor>> + Send + Sync>;

/// One op: how to call it, on what, and what must come out.
pub struct Record {
    /// Its name in cases, which is that of its method.
    pub name: &'static str,
    /// Calls it.
    pub call: Function,
    /// The same values by other means, given `f64` tensors.
    pub reference: Option<Function>,
    /// Arguments of a few dozen elements.
    pub small: Vec<Sample>,
    /// Arguments that reach the tiled and threaded paths.
    pub large: Vec<Sample>,
    /// Where floats are drawn from, unless a sample says otherwise.
    pub domain: (f64, f64),
    /// Further public methods that the call runs.
    pub covers: Vec<&'static str>,
    /// Whether this call only moves, selects or casts values.
    pub is_exact: fn(&Call) -> bool,
    /// Float arguments that get no gradient, by design.
    pub constant_args: Vec<usize>,
    /// Float arguments that have a first derivative only.
    pub first_order_args: Vec<usize>,
    /// Whether a NaN in an input may leave no trace, by design.
    pub absorbs_nan: bool,
    /// Whether an output's shape depends on the inputs' values.
    pub data_dependent: bool,
    /// Whether it must know the lengths that it works along, so that an export cannot leave those open.
    pub needs_lengths: bool,
    /// Whether it runs a `while_loop`, whose gradient cannot be exported.
    pub loops: bool,
    /// Whether the call draws random numbers, from a generator of its own.
    pub is_random: bool,
    /// Whether each output element comes from one element of each input.
    pub is_elementwise: bool,
}

fn boxed<O: Outputs>(f: impl Fn(&Call) -> Result<O> + Send + Sync + 'static) -> Function {
    Box::new(move |call| f(call).map(Outputs::into_list))
}

impl Record {
    /// A record with no samples yet.
    pub fn new<O: Outputs>(name: &'static str, call: impl Fn(&Call) -> Result<O> + Send + Sync + 'static) -> Self {
        Self {
            name,
            call: boxed(call),
            reference: None,
            small: Vec::new(),
            large: Vec::new(),
            domain: (-2.0, 2.0),
            covers: Vec::new(),
            is_exact: |_| false,
            constant_args: Vec::new(),
            first_order_args: Vec::new(),
            absorbs_nan: false,
            data_dependent: false,
            needs_lengths: false,
            loops: false,
            is_random: false,
            is_elementwise: false,
        }
    }

    /// Adds small [`Sample`]s, separated by `|`.
    pub fn small(mut self, samples: &str) -> Self {
        for text in samples.split('|') {
            self.small.push(Sample::parse(text, self.small.first()));
        }
        self
    }

    /// Adds large [`Sample`]s, separated by `|`.
    pub fn large(mut self, samples: &str) -> Self {
        self.large.extend(samples.split('|').map(|text| Sample::parse(text, self.small.first())));
        self
    }

    /// The samples of an elementwise op of `arity` tensors, each with `attrs`.
    pub fn elementwise(self, arity: usize, attrs: &str) -> Self {
        let sample = |shapes: [&str; 3]| format!("{} {attrs}", shapes[..arity].join(" "));
        let record = Self { is_elementwise: true, ..self }.small(&sample(["[3,7]"; 3])).small(&sample(["[]"; 3]));
        let record = if arity > 1 { record.small(&sample(["[2,1,3]", "[4,1]", "[3]"])) } else { record };
        record.large(&sample(["[3,67,131]", "[67,1]", "[131]"]))
    }

    /// Draws floats from `low..high`, in place of `-2..2`.
    pub fn domain(self, low: f64, high: f64) -> Self {
        Self { domain: (low, high), ..self }
    }

    /// Names further public methods that this record's call runs.
    pub fn covers(self, methods: &[&'static str]) -> Self {
        Self { covers: methods.to_vec(), ..self }
    }

    /// The op only moves, selects or casts values, so its outputs match exactly.
    pub fn exact(self) -> Self {
        self.exact_when(|_| true)
    }

    /// [`Self::exact`] for some attributes only.
    pub fn exact_when(self, is_exact: fn(&Call) -> bool) -> Self {
        Self { is_exact, ..self }
    }

    /// The float argument at `index` gets no gradient.
    pub fn constant(mut self, index: usize) -> Self {
        self.constant_args.push(index);
        self
    }

    /// These float arguments have a first derivative only.
    pub fn first_order(self, indices: &[usize]) -> Self {
        Self { first_order_args: indices.to_vec(), ..self }
    }

    /// A NaN in an input may leave no trace.
    pub fn absorbs_nan(self) -> Self {
        Self { absorbs_nan: true, ..self }
    }

    /// An output's shape depends on the inputs' values.
    pub fn data_dependent(self) -> Self {
        Self { data_dependent: true, ..self }
    }

    /// It must know the lengths that it works along.
    pub fn needs_lengths(self) -> Self {
        Self { needs_lengths: true, ..self }
    }

    /// It runs a `while_loop`.
    pub fn loops(self) -> Self {
        Self { loops: true, ..self }
    }

    /// The call draws random numbers, from a generator that it seeds itself.
    pub fn random(self) -> Self {
        Self { is_random: true, ..self }
    }

    /// The reference is `f`: a decomposition into other ops, or plain loops over `to_vec::<f64>()`.
    pub fn same_as<O: Outputs>(self, f: impl Fn(&Call) -> Result<O> + Send + Sync + 'static) -> Self {
        Self { reference: Some(boxed(f)), ..self }
    }

    /// The reference is `f` of each element of the tensors, broadcast together. True is 1 and false is 0.
    pub fn each(self, f: impl Fn(&[f64]) -> f64 + Send + Sync + 'static) -> Self {
        self.same_as(move |call| reference::each(call, &f))
    }

    /// The reference is `f` of each group of elements that `axes` or `axis` reduces, heeding `keepdims`.
    pub fn folds(self, f: impl Fn(&[f64]) -> f64 + Send + Sync + 'static) -> Self {
        self.same_as(move |call| reference::folds(call, &f))
    }

    /// The reference is `f` of each lane along `axis`, or along the last one if there is no such attribute.
    pub fn lanes(self, f: impl Fn(&[f64]) -> Vec<f64> + Send + Sync + 'static) -> Self {
        self.same_as(move |call| reference::lanes(call, &f))
    }
}
