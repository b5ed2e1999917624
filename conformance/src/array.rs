//! Plain arrays, and the ways to lay one out as a tensor.

use gannet::{Dtype, Result, Tensor, bf16, f16};

/// The float dtypes, widest first.
pub const FLOATS: [Dtype; 4] = [Dtype::F64, Dtype::F32, Dtype::F16, Dtype::BF16];

/// The integer dtypes, and booleans.
pub const WHOLES: [Dtype; 5] = [Dtype::I64, Dtype::I32, Dtype::I8, Dtype::U8, Dtype::Bool];

/// The dtype with this name.
pub fn dtype_named(name: &str) -> Option<Dtype> {
    FLOATS.into_iter().chain(WHOLES).find(|dtype| dtype.name() == name)
}

/// An element of any dtype.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Number {
    /// A float.
    Float(f64),
    /// An integer, or a boolean as 0 or 1.
    Whole(i64),
}

impl Number {
    /// As a float.
    #[inline]
    pub fn float(self) -> f64 {
        match self {
            Self::Float(value) => value,
            Self::Whole(value) => value as f64,
        }
    }

    /// As an integer, truncated.
    #[inline]
    pub fn whole(self) -> i64 {
        match self {
            Self::Float(value) => value as i64,
            Self::Whole(value) => value,
        }
    }

    /// What an element of `dtype` holds of it: floats round and integers wrap.
    #[inline]
    pub fn stored(self, dtype: Dtype) -> Self {
        match dtype {
            Dtype::F64 => Self::Float(self.float()),
            Dtype::F32 => Self::Float(f64::from(self.float() as f32)),
            Dtype::F16 => Self::Float(f16::from_f64(self.float()).to_f64()),
            Dtype::BF16 => Self::Float(bf16::from_f64(self.float()).to_f64()),
            Dtype::I32 => Self::Whole((self.whole() as i32).into()),
            Dtype::I8 => Self::Whole((self.whole() as i8).into()),
            Dtype::U8 => Self::Whole((self.whole() as u8).into()),
            Dtype::Bool => Self::Whole((self.float() != 0.0).into()),
            _ => Self::Whole(self.whole()),
        }
    }
}

impl std::fmt::Display for Number {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Float(value) => write!(f, "{value:?}"),
            Self::Whole(value) => write!(f, "{value}"),
        }
    }
}

/// How a tensor's elements lie in memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    /// Row-major.
    Packed,
    /// Column-major.
    Permuted,
    /// Every other element of the last axis, inside a margin on every axis.
    Strided,
    /// Row-major, inside a margin on every axis.
    Inset,
    /// With the second axis innermost, as images with their channels last.
    ChannelsLast,
    /// Every axis backwards.
    Reversed,
}

/// A tensor's values in row-major order.
#[derive(Debug, Clone, PartialEq)]
pub struct Array {
    /// The element type.
    pub dtype: Dtype,
    /// The length of each axis.
    pub shape: Vec<usize>,
    /// The elements.
    pub values: Vec<Number>,
}

impl Array {
    /// Reads a tensor.
    pub fn of(tensor: &Tensor) -> Result<Self> {
        fn read<E: gannet::Element>(tensor: &Tensor, convert: impl Fn(E) -> Number) -> Result<Vec<Number>> {
            Ok(tensor.to_vec()?.into_iter().map(convert).collect())
        }
        let values = match tensor.dtype() {
            Dtype::F64 => read(tensor, Number::Float),
            Dtype::F32 => read(tensor, |x: f32| Number::Float(x.into())),
            Dtype::F16 => read(tensor, |x: f16| Number::Float(x.into())),
            Dtype::BF16 => read(tensor, |x: bf16| Number::Float(x.into())),
            Dtype::I32 => read(tensor, |x: i32| Number::Whole(x.into())),
            Dtype::I8 => read(tensor, |x: i8| Number::Whole(x.into())),
            Dtype::U8 => read(tensor, |x: u8| Number::Whole(x.into())),
            Dtype::Bool => read(tensor, |x: bool| Number::Whole(x.into())),
            _ => read(tensor, Number::Whole),
        }?;
        Ok(Self { dtype: tensor.dtype(), shape: tensor.shape().to_vec(), values })
    }

    /// The elements as floats.
    pub fn floats(&self) -> Vec<f64> {
        self.values.iter().map(|value| value.float()).collect()
    }

    /// The values as `dtype` holds them.
    pub fn stored(&self, dtype: Dtype) -> Self {
        Self { dtype, shape: self.shape.clone(), values: self.values.iter().map(|value| value.stored(dtype)).collect() }
    }

    /// A tensor of these values. They are put in place by index arithmetic, so that no kernel has a part in it, and
    /// what lies around them is NaN or a large integer.
    pub fn tensor(&self, layout: Layout) -> Result<Tensor> {
        let rank = self.shape.len();
        if layout == Layout::Packed {
            return buffer(self.dtype, &self.shape, &self.values);
        }
        if rank == 0 {
            return Self { shape: vec![1], ..self.clone() }.tensor(layout)?.squeeze(0);
        }
        let mut order: Vec<usize> = (0..rank).collect();
        match layout {
            Layout::Permuted => order.reverse(),
            Layout::ChannelsLast if rank > 2 => order[1..].rotate_left(1),
            _ => {}
        }
        // The room that each axis has in the buffer, its first position there, and its step.
        let place = |(axis, &len): (usize, &usize)| match layout {
            _ if len == 0 => (0, 0, 1),
            Layout::Strided if axis == rank - 1 => (2 * len + 1, 1, 2),
            Layout::Strided | Layout::Inset => (len + 1, 1, 1),
            Layout::Reversed => (len, len - 1, -1),
            _ => (len, 0, 1),
        };
        let places: Vec<(usize, usize, isize)> = self.shape.iter().enumerate().map(place).collect();
        let rooms: Vec<usize> = order.iter().map(|&axis| places[axis].0).collect();
        let depth = |axis| order.iter().take_while(|&&outer| outer != axis).count();

        let mut values = Vec::new();
        if !self.values.is_empty() {
            let poison = if self.dtype.is_float() { Number::Float(f64::NAN) } else { Number::Whole(0x7777_7777) };
            values = vec![poison; rooms.iter().product()];
            let pitch = |axis| rooms[depth(axis) + 1..].iter().product::<usize>() as isize;
            let first = (0..rank).map(|axis| places[axis].1 as isize * pitch(axis)).sum();
            let strides: Vec<isize> = (0..rank).map(|axis| places[axis].2 * pitch(axis)).collect();
            offsets(&self.shape, &strides, first).into_iter().zip(&self.values).for_each(|(at, &x)| values[at] = x);
        }
        let axes: Vec<isize> = (0..rank).map(|axis| depth(axis) as isize).collect();
        let ranges: Vec<_> = places.iter().map(|&(_, first, step)| (Some(first as isize), None, Some(step))).collect();
        buffer(self.dtype, &rooms, &values)?.permute(&axes)?.slice(&ranges)
    }
}

/// The position of each element of a strided array, in row-major order.
pub fn offsets(shape: &[usize], strides: &[isize], first: isize) -> Vec<usize> {
    let mut offsets = if shape.contains(&0) { return Vec::new() } else { vec![first as usize] };
    for (&len, &stride) in shape.iter().zip(strides) {
        let mut finer = Vec::with_capacity(offsets.len() * len);
        for offset in offsets {
            finer.extend((0..len as isize).map(|index| offset.wrapping_add_signed(index * stride)));
        }
        offsets = finer;
    }
    offsets
}

fn buffer(dtype: Dtype, shape: &[usize], values: &[Number]) -> Result<Tensor> {
    macro_rules! with {
        ($convert:expr) => {
            Tensor::from_vec(shape, values.iter().map($convert).collect())
        };
    }
    match dtype {
        Dtype::F64 => with!(|x| x.float()),
        Dtype::F32 => with!(|x| x.float() as f32),
        Dtype::F16 => with!(|x| f16::from_f64(x.float())),
        Dtype::BF16 => with!(|x| bf16::from_f64(x.float())),
        Dtype::I32 => with!(|x| x.whole() as i32),
        Dtype::I8 => with!(|x| x.whole() as i8),
        Dtype::U8 => with!(|x| x.whole() as u8),
        Dtype::Bool => with!(|x| x.float() != 0.0),
        _ => with!(|x| x.whole()),
    }
}
