//! Finding a model's state by name.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt::{Display, Write};
use std::sync::Arc;

use gannet_core::ir::base::dtype::{Class, complex_type, is_differentiable, properties};
use gannet_core::ir::{Flag, dense_shape, is_tracing, var_id};
use gannet_core::{BlockFormat, Device, Dtype, Generator, Result, Tensor, Var, ensure};

use super::quantize::{self, Matrix};

/// Anything that holds named [`Var`]s: a layer, a model, an optimiser or a whole training run.
///
/// Derive it. Names are the fields' paths, such as `blocks.0.up.weight`. A `Var` that is reached by several paths is
/// a tied weight: it is listed once, under the first.
///
/// ```
/// use gannet::Generator;
/// use gannet::nn::{Linear, Module};
///
/// #[derive(Module)]
/// struct Mlp {
///     layers: Vec<Linear>,
///     slope: f64,
/// }
///
/// let generator = Generator::new(0);
/// let mlp = Mlp { layers: vec![Linear::new(2, 8, &generator)?, Linear::new(8, 1, &generator)?], slope: 0.1 };
/// assert_eq!(mlp.named_parameters()[2].0, "layers.1.weight");
/// # gannet::Result::<()>::Ok(())
/// ```
#[diagnostic::on_unimplemented(note = "derive `Module` for it, or mark the field that holds it `#[module(skip)]`")]
pub trait Module {
    /// Shows each part to `visitor`.
    fn visit(&self, visitor: &mut Visitor);

    /// The parameters, frozen ones included.
    fn parameters(&self) -> Vec<Var> {
        without_names(self.named_parameters())
    }

    /// The parameters with their names, frozen ones included.
    fn named_parameters(&self) -> Vec<(String, Var)> {
        Visitor::of(self).named(false)
    }

    /// All that a checkpoint holds: the parameters and the buffers, such as running statistics.
    fn named_state(&self) -> Vec<(String, Var)> {
        Visitor::of(self).named(true)
    }

    /// The number of elements in all parameters.
    fn parameter_count(&self) -> usize {
        element_count(self.parameters())
    }

    /// Switches dropout and batch norm to training, which is how they start.
    fn train(&self) {
        Visitor::of(self).set_modes(true);
    }

    /// Switches dropout off, and batch norm to its running statistics.
    fn eval(&self) {
        Visitor::of(self).set_modes(false);
    }

    /// Stops training the parameters. Backward passes skip all work that only they would need.
    fn freeze(&self) {
        set_trainable(self.parameters(), false);
    }

    /// Undoes [`Self::freeze`].
    fn unfreeze(&self) {
        set_trainable(self.parameters(), true);
    }

    /// Converts the float parameters and buffers to a float or complex `dtype`. Complex ones stay complex, in its
    /// precision. Make the optimiser afterwards.
    fn to_dtype(&self, dtype: Dtype) -> Result<()> {
        cast(Visitor::of(self), dtype)
    }

    /// The module after [`Self::to_dtype`], as in `Linear::new(4, 8, &generator)?.with_dtype(Dtype::F64)?`.
    fn with_dtype(self, dtype: Dtype) -> Result<Self>
    where
        Self: Sized,
    {
        self.to_dtype(dtype).map(|()| self)
    }

    /// Stores the weights of its [`Linear`](super::Linear) layers and [`Embedding`](super::Embedding)s in `format`,
    /// after which they are not trained. Make the optimiser afterwards.
    ///
    /// Where blocks of 256 do not fill a layer's inputs, it gets a format with blocks of 32 and no fewer bits. A weight
    /// that those do not fill either, or that is quantised already, stays as it is. It is an error if none is left.
    ///
    /// ```
    /// use gannet::nn::{Linear, Module};
    /// use gannet::{BlockFormat, Generator, randn_f32};
    ///
    /// let layer = Linear::new(256, 8, &Generator::new(0))?;
    /// layer.quantize(BlockFormat::Q4_K)?;
    /// assert_eq!(layer.forward(&randn_f32(&[256], 0)?)?.shape(), [8]);
    /// # gannet::Result::<()>::Ok(())
    /// ```
    fn quantize(&self, format: BlockFormat) -> Result<()> {
        quantize::quantize(Visitor::of(self).matrices(), format)
    }

    /// Gives its quantised weights their values in `f32`, so that they can be trained.
    fn dequantize(&self) -> Result<()> {
        quantize::dequantize(self.named_state())
    }

    /// Moves the parameters and buffers to `device`. Make the optimiser afterwards.
    fn to_device(&self, device: Device) -> Result<()> {
        transfer(Visitor::of(self), device)
    }

    /// A table of the names, shapes, dtypes and sizes of the state, with totals.
    fn summary(&self) -> String {
        summary(Visitor::of(self))
    }
}

// The methods of `Module` are compiled again for every type that has it, so their work is done out here.

fn without_names(named: Vec<(String, Var)>) -> Vec<Var> {
    named.into_iter().map(|(_, var)| var).collect()
}

fn element_count(vars: Vec<Var>) -> usize {
    vars.iter().fold(0, |count, var| count.saturating_add(dense_shape(var).iter().product()))
}

fn set_trainable(vars: Vec<Var>, trainable: bool) {
    vars.iter().for_each(|var| var.set_trainable(trainable));
}

fn cast(visitor: Visitor, dtype: Dtype) -> Result<()> {
    ensure!(is_differentiable(dtype), Dtype, "to_dtype", "parameters are floats or complex, and {dtype} is neither");
    convert("to_dtype", visitor, &|x| match properties(x.dtype()).class {
        Class::Float => x.cast(dtype),
        Class::Complex => x.cast(complex_type(dtype)),
        Class::Integer | Class::Boolean => Ok(x),
    })
}

fn transfer(visitor: Visitor, device: Device) -> Result<()> {
    convert("to_device", visitor, &|x| x.to(device))
}

/// Replaces all the values or none.
fn convert(op: &'static str, mut visitor: Visitor, convert: &dyn Fn(Tensor) -> Result<Tensor>) -> Result<()> {
    ensure!(!is_tracing(), Graph, op, "a module cannot be converted in a traced function; do it before");
    let mut state = std::mem::take(&mut visitor.unsaved);
    state.extend(visitor.distinct().map(|entry| entry.var));
    let values = state.iter().map(|var| convert(var.get().detach())).collect::<Result<Vec<_>>>()?;
    state.iter().zip(values).try_for_each(|(var, value)| var.replace(&value).map(drop))
}

/// A longer cell of a summary does not widen its column further.
const WIDEST_COLUMN: usize = 200;

fn summary(visitor: Visitor) -> String {
    let (mut rows, mut first_names) = (Vec::new(), HashMap::new());
    let (mut total, mut trainable, mut bytes) = (0u128, 0u128, 0u128);
    for Entry { name, var, role, .. } in &visitor.entries {
        let buffer = *role != Role::Parameter;
        let value = var.get();
        let shape = dense_shape(var);
        let count = shape.iter().product::<usize>() as u128;
        let first_name = *first_names.entry(var_id(var)).or_insert(name);
        let note = match (buffer, value.requires_grad()) {
            _ if first_name != name => format!("tied to {first_name}"),
            (true, _) => "buffer".into(),
            (false, false) => "frozen".into(),
            (false, true) => String::new(),
        };
        if first_name == name {
            bytes += value.numel() as u128 * value.dtype().size_of() as u128;
            total += if buffer { 0 } else { count };
            trainable += if note.is_empty() { count } else { 0 };
        }
        let kind = var.quantized().map_or(value.dtype().name(), |matrix| matrix.format().name());
        rows.push([name.clone(), format!("{shape:?}"), kind.into(), count.to_string(), note]);
    }
    let [a, b, c, d] = [0, 1, 2, 3]
        .map(|column| rows.iter().map(|row| row[column].chars().count()).fold(0, usize::max).min(WIDEST_COLUMN));
    let line = |[name, shape, dtype, count, note]: &[String; 5]| {
        format!("{name:a$}  {shape:b$}  {dtype:c$}  {count:>d$}  {note}").trim_end().to_owned() + "\n"
    };
    let mebibytes = bytes as f64 / f64::from(1 << 20);
    rows.iter().map(line).collect::<String>()
        + &format!("{total} parameters, {trainable} trainable, {mebibytes:.2} MiB")
}

/// The further names of tied weights, each with the name under which [`Module::named_state`] lists it.
pub fn aliases(module: &dyn Module) -> Vec<(String, String)> {
    let mut first_names = HashMap::new();
    let alias = |Entry { name, var, .. }| {
        let first: &String = first_names.entry(var_id(&var)).or_insert_with(|| String::clone(&name));
        (*first != name).then(|| (name, first.clone()))
    };
    Visitor::of(module).entries.into_iter().filter_map(alias).collect()
}

/// All the names of the matrices that PyTorch keeps transposed, each with its `Var`.
pub fn transposed(module: &dyn Module) -> Vec<(String, Var)> {
    let entries = Visitor::of(module).entries.into_iter();
    entries.filter(|entry| entry.is_transposed).map(|entry| (entry.name, entry.var)).collect()
}

/// The names of the weights that may be quantised, each with whether its blocks then run down its columns.
pub fn quantizable(module: &dyn Module) -> HashMap<String, bool> {
    Visitor::of(module).matrices().into_iter().map(|matrix| (matrix.name, matrix.is_transposed)).collect()
}

/// The names of the buffers that take the shape and the float type of what is loaded into them.
pub fn resizable(module: &dyn Module) -> HashSet<String> {
    Visitor::of(module).distinct().filter(|entry| entry.role == Role::Resizable).map(|entry| entry.name).collect()
}

/// The buffers that a file may lack, each with the value that it then takes.
pub fn defaults(module: &dyn Module) -> Result<Vec<(String, Tensor)>> {
    let mut defaults = Vec::new();
    for Entry { name, var, role, .. } in Visitor::of(module).distinct() {
        if let Role::Buffer { default: Some(value) } = role {
            defaults.push((name, var.get().full_like(value)?));
        }
    }
    Ok(defaults)
}

/// Collects a module's parts. Only a hand-written [`Module::visit`] deals with it.
#[derive(Debug)]
pub struct Visitor {
    path: String,
    role: Role,
    entries: Vec<Entry>,
    /// What only moves with the module.
    unsaved: Vec<Var>,
    modes: Vec<Mode>,
}

#[derive(Debug)]
struct Entry {
    name: String,
    var: Var,
    role: Role,
    is_transposed: bool,
    /// Whether its layer takes it quantised too.
    is_matrix: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Role {
    Parameter,
    Buffer {
        default: Option<f64>,
    },
    /// A buffer that takes the shape of what is loaded into it.
    Resizable,
}

impl Visitor {
    /// Visits `part` under `name`. An empty name adds nothing to the path.
    pub fn field(&mut self, name: impl Display, part: &impl Module) {
        self.enter(&name, part, self.role);
    }

    /// [`Self::field`] for a matrix of `[in, out]` that PyTorch keeps as `[out, in]`, so that its files are read
    /// rightly.
    pub fn transposed(&mut self, name: impl Display, matrix: &Var) {
        self.field(name, matrix);
        if let Some(entry) = self.entries.last_mut() {
            entry.is_transposed = true;
        }
    }

    /// [`Self::field`] for a weight that may be quantised: along its columns if it `is_transposed`, and else along its
    /// rows.
    pub(super) fn matrix(&mut self, name: &str, matrix: &Var, is_transposed: bool) {
        self.field(name, matrix);
        if let Some(entry) = self.entries.last_mut() {
            entry.is_transposed = is_transposed;
            entry.is_matrix = true;
        }
    }

    /// [`Self::field`] for a part whose `Var`s are saved but never trained.
    pub fn buffer(&mut self, name: impl Display, part: &impl Module) {
        self.enter(&name, part, Role::Buffer { default: None });
    }

    /// [`Self::buffer`] for state that files of checkpoint format 1 lack. From those it is filled with `default`.
    pub(crate) fn buffer_with_default(&mut self, name: impl Display, part: &impl Module, default: f64) {
        self.enter(&name, part, Role::Buffer { default: Some(default) });
    }

    /// [`Self::buffer`] for state whose shape changes as the module is used.
    pub(crate) fn resizable(&mut self, name: impl Display, var: &Var) {
        self.enter(&name, var, Role::Resizable);
    }

    /// Notes a `Var` that moves between devices with the module, but is not listed or saved.
    pub(crate) fn unsaved(&mut self, var: &Var) {
        self.unsaved.push(var.clone());
    }

    fn enter(&mut self, name: &dyn Display, part: &dyn Module, role: Role) {
        let len = self.path.len();
        let outer_role = self.role;
        let _ = write!(self.path, ".{name}");
        if self.path.len() == len + 1 {
            self.path.pop();
        }
        self.role = role;
        part.visit(self);
        self.path.truncate(len);
        self.role = outer_role;
    }

    fn of(module: &(impl Module + ?Sized)) -> Self {
        Self::after(&|visitor| module.visit(visitor))
    }

    #[inline(never)]
    fn after(visit: &dyn Fn(&mut Self)) -> Self {
        let mut visitor = Self {
            path: String::new(),
            role: Role::Parameter,
            entries: Vec::new(),
            unsaved: Vec::new(),
            modes: Vec::new(),
        };
        visit(&mut visitor);
        visitor
    }

    fn named(self, with_buffers: bool) -> Vec<(String, Var)> {
        let listed = self.distinct().filter(|entry| with_buffers || entry.role == Role::Parameter);
        listed.map(|entry| (entry.name, entry.var)).collect()
    }

    /// The weights that all their users take quantised in one way.
    fn matrices(self) -> Vec<Matrix> {
        // For each `Var` that can be quantised so far, whether it is transposed.
        let mut ways = HashMap::new();
        for entry in &self.entries {
            let way = entry.is_matrix.then_some(entry.is_transposed);
            let agreed = ways.entry(var_id(&entry.var)).or_insert(way);
            if *agreed != way {
                *agreed = None;
            }
        }
        let matrix = |Entry { name, var, .. }| Some(Matrix { is_transposed: ways[&var_id(&var)]?, name, var });
        self.distinct().filter_map(matrix).collect()
    }

    fn set_modes(self, training: bool) {
        self.modes.iter().for_each(|mode| mode.0.set(training));
    }

    fn distinct(self) -> impl Iterator<Item = Entry> {
        let mut seen = HashSet::new();
        self.entries.into_iter().filter(move |entry| seen.insert(var_id(&entry.var)))
    }
}

/// The switch that [`Module::train`] and [`Module::eval`] set. Hold one in a layer that acts differently in the two.
#[derive(Debug, Clone)]
pub struct Mode(Flag);

impl Default for Mode {
    fn default() -> Self {
        Self(Flag::new(true))
    }
}

impl Mode {
    /// Whether the layer is training. A compiled function that asks is traced once for each answer.
    pub fn is_training(&self) -> bool {
        self.0.get()
    }
}

impl Module for Mode {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.modes.push(self.clone());
    }
}

/// On its own, outside any field, it is named `value`.
impl Module for Var {
    fn visit(&self, visitor: &mut Visitor) {
        let name = visitor.path.strip_prefix('.').unwrap_or("value").to_owned();
        visitor.entries.push(Entry {
            name,
            var: self.clone(),
            role: visitor.role,
            is_transposed: false,
            is_matrix: false,
        });
    }
}

/// Its key and counter are one buffer.
impl Module for Generator {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.buffer("", &self.state());
    }
}

macro_rules! containers {
    ($([$($generics:tt)*] $type:ty: |$this:ident, $visitor:ident| $body:expr;)*) => {$(
        impl<$($generics)*> Module for $type {
            fn visit(&self, $visitor: &mut Visitor) {
                let $this = self;
                $body
            }
        }
    )*};
}

containers! {
    [M: Module + ?Sized] &M: |this, visitor| M::visit(this, visitor);
    [M: Module + ?Sized] Box<M>: |this, visitor| M::visit(this, visitor);
    [M: Module + ?Sized] Arc<M>: |this, visitor| M::visit(this, visitor);
    [M: Module] Option<M>: |this, visitor| this.iter().for_each(|part| part.visit(visitor));
    [M: Module] [M]: |this, visitor| this.iter().enumerate().for_each(|(index, part)| visitor.field(index, part));
    [M: Module] Vec<M>: |this, visitor| this[..].visit(visitor);
    [M: Module, const N: usize] [M; N]: |this, visitor| this[..].visit(visitor);
    [K: Display, M: Module] BTreeMap<K, M>: |this, visitor| this.iter().for_each(|(key, part)| visitor.field(key, part));
    [A: Module, B: Module] (A, B): |this, visitor| [&this.0 as &dyn Module, &this.1].visit(visitor);
    [A: Module, B: Module, C: Module] (A, B, C): |this, visitor| [&this.0 as &dyn Module, &this.1, &this.2].visit(visitor);
}
