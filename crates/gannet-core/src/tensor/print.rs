//! Printing values as NumPy does.

use std::fmt::{self, Write};

use gannet_kernels::{ArrayRef, Layout};
use half::{bf16, f16};

use crate::storage::array;
use crate::{Dtype, ErrorKind, Tensor};

/// Tensors of more elements show only the ends of their long axes.
const MOST_SHOWN: usize = 1000;
/// How many positions each such end has.
const END: usize = 3;
const LINE_WIDTH: usize = 75;
/// The most digits after the point, unless the format asks for another number.
const PRECISION: usize = 8;
/// No float needs more digits after the point to be told from its neighbours.
const FULL_PRECISION: usize = 24;

/// The positions shown of an axis, with `None` for those left out.
fn shown(len: usize, elide: bool) -> Vec<Option<usize>> {
    if elide && len > 2 * END {
        (0..END).map(Some).chain([None]).chain((len - END..len).map(Some)).collect()
    } else {
        (0..len).map(Some).collect()
    }
}

/// The elements that are shown, in order.
fn elements<E: bytemuck::Pod>(array: ArrayRef, axes: &[Vec<Option<usize>>]) -> Vec<E> {
    let mut offsets = vec![array.layout().offset()];
    for (positions, &stride) in axes.iter().zip(array.layout().strides()) {
        let along =
            |base: usize| positions.iter().flatten().map(move |&i| base.wrapping_add_signed(i as isize * stride));
        offsets = offsets.into_iter().flat_map(along).collect();
    }
    let places = offsets.into_iter().filter_map(|offset| Layout::strided(&[], &[], offset));
    places.map(|place| array.with_layout(&place).as_slice()[0]).collect()
}

/// `value` with the fewest digits after the point, up to `precision`, that tell it from its neighbours in `dtype`.
fn shortest(value: f64, dtype: Dtype, scientific: bool, precision: usize) -> String {
    let write = |digits: usize| if scientific { format!("{value:.digits$e}") } else { format!("{value:.digits$}") };
    let stored = |text: &String| {
        let read = text.parse().unwrap_or(f64::NAN);
        match dtype {
            Dtype::F16 => f16::from_f64(read).to_f64(),
            Dtype::BF16 => bf16::from_f64(read).to_f64(),
            Dtype::F32 => f64::from(read as f32),
            _ => read,
        }
    };
    (0..precision).map(write).find(|text| stored(text) == value).unwrap_or_else(|| write(precision))
}

/// A finite number's whole part, its fraction without trailing zeros, and its exponent.
fn parts(text: &str) -> (&str, &str, i32) {
    let (mantissa, exponent) = text.split_once('e').unwrap_or((text, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    (whole, fraction.trim_end_matches('0'), exponent.parse().unwrap_or(0))
}

fn non_finite(value: f64) -> String {
    value.to_string().to_lowercase()
}

/// A tensor of rank 0 reads like a Python number.
fn lone_float(value: f64, dtype: Dtype, precision: Option<usize>) -> String {
    if !value.is_finite() {
        return non_finite(value);
    }
    if let Some(precision) = precision {
        return format!("{value:.precision$}");
    }
    let scientific = value != 0.0 && !(1e-4..1e16).contains(&value.abs());
    let text = shortest(value, dtype, scientific, FULL_PRECISION);
    match (parts(&text), scientific) {
        ((whole, "", exponent), true) => format!("{whole}e{exponent:+03}"),
        ((whole, fraction, exponent), true) => format!("{whole}.{fraction}e{exponent:+03}"),
        ((whole, fraction, _), false) => format!("{whole}.{fraction:0<1}"),
    }
}

/// Floats in one notation, with their points in line once they are aligned to the right.
fn floats(values: &[f64], dtype: Dtype, precision: Option<usize>) -> Vec<String> {
    let sizes = values.iter().map(|value| value.abs()).filter(|size| size.is_finite() && *size > 0.0);
    let (least, most) = sizes.fold((f64::INFINITY, 0f64), |(least, most), size| (least.min(size), most.max(size)));
    let smallest_plain = if dtype == Dtype::F64 { 1e-4 } else { f64::from(1e-4f32) };
    let scientific = most >= 1e8 || least < smallest_plain || most / least > 1000.0;
    let precision = precision.unwrap_or(PRECISION).min(FULL_PRECISION);
    let text =
        |value: &f64| if value.is_finite() { shortest(*value, dtype, scientific, precision) } else { String::new() };
    let texts: Vec<_> = values.iter().map(text).collect();
    let digits = texts.iter().map(|text| parts(text).1.len()).max().unwrap_or(0);
    let exponent_width = if texts.iter().any(|text| parts(text).2.abs() >= 100) { 4 } else { 3 };
    let word = |(&value, text): (&f64, &String)| match parts(text) {
        _ if !value.is_finite() => non_finite(value),
        (whole, fraction, exponent) if scientific => {
            format!("{whole}.{fraction:0<digits$}e{exponent:+0exponent_width$}")
        }
        (whole, fraction, _) => format!("{whole}.{fraction:<digits$}"),
    };
    values.iter().zip(&texts).map(word).collect()
}

/// Complex numbers whose parts have `dtype`. The real parts are in line, and so are the imaginary ones.
fn complex_words(values: &[[f64; 2]], dtype: Dtype, is_alone: bool, precision: Option<usize>) -> Vec<String> {
    let signed = |text: &str| if text.starts_with('-') { text.to_owned() } else { format!("+{text}") };
    if is_alone {
        let [re, im] = values[0].map(|part| lone_float(part, dtype, precision));
        let [re, im] = [&re, &im].map(|text| text.strip_suffix(".0").filter(|_| precision.is_none()).unwrap_or(text));
        return vec![if re == "0" { format!("{im}j") } else { format!("({re}{}j)", signed(im)) }];
    }
    let [re, im] =
        [0, 1].map(|part| floats(&values.iter().map(|value| value[part]).collect::<Vec<_>>(), dtype, precision));
    let width = im.iter().map(|text| signed(text).len()).max().unwrap_or(0);
    let word = |(re, im): (&String, &String)| {
        let im = format!("{:>width$}", signed(im));
        let (digits, padding) = im.split_at(im.trim_end().len());
        format!("{re}{digits}j{padding}")
    };
    re.iter().zip(&im).map(word).collect()
}

/// The text of each element that is shown.
fn words(array: ArrayRef, axes: &[Vec<Option<usize>>], precision: Option<usize>) -> Vec<String> {
    fn each<E: bytemuck::Pod, R>(array: ArrayRef, axes: &[Vec<Option<usize>>], f: impl Fn(E) -> R) -> Vec<R> {
        elements(array, axes).into_iter().map(f).collect()
    }
    let values = match array.dtype() {
        Dtype::I64 => return each(array, axes, |x: i64| x.to_string()),
        Dtype::I32 => return each(array, axes, |x: i32| x.to_string()),
        Dtype::I8 => return each(array, axes, |x: i8| x.to_string()),
        Dtype::U8 => return each(array, axes, |x: u8| x.to_string()),
        Dtype::Bool if axes.is_empty() => {
            return each(array, axes, |x: u8| if x == 0 { "False" } else { "True" }.into());
        }
        Dtype::Bool => return each(array, axes, |x: u8| if x == 0 { "False" } else { " True" }.into()),
        Dtype::C64 => {
            let values = each(array, axes, |parts: [f32; 2]| parts.map(f64::from));
            return complex_words(&values, Dtype::F32, axes.is_empty(), precision);
        }
        Dtype::C128 => return complex_words(&elements(array, axes), Dtype::F64, axes.is_empty(), precision),
        Dtype::F16 => each(array, axes, |bits| f16::from_bits(bits).to_f64()),
        Dtype::BF16 => each(array, axes, |bits| bf16::from_bits(bits).to_f64()),
        Dtype::F32 => each::<f32, f64>(array, axes, f64::from),
        _ => elements(array, axes),
    };
    match axes {
        [] => vec![lone_float(values[0], array.dtype(), precision)],
        _ => floats(&values, array.dtype(), precision),
    }
}

/// Brackets, spaces and line breaks around words of one width.
struct Page {
    text: String,
    words: std::vec::IntoIter<String>,
    word_width: usize,
    line_width: usize,
}

impl Page {
    /// Writes the block of these axes, whose opening bracket stands `indent` characters into its line.
    fn block(&mut self, axes: &[Vec<Option<usize>>], indent: usize) -> fmt::Result {
        let (inner, indent) = (&axes[1..], indent + 1);
        let mut column = indent;
        self.text.push('[');
        for (number, position) in axes[0].iter().enumerate() {
            let width = if position.is_some() { self.word_width } else { 3 };
            if number > 0 && (!inner.is_empty() || column + 1 + width > self.line_width) {
                self.text.truncate(self.text.trim_end().len());
                write!(self.text, "{}{:indent$}", "\n".repeat(inner.len().max(1)), "")?;
                column = indent;
            } else if number > 0 {
                self.text.push(' ');
                column += 1;
            }
            match position {
                None => self.text.push_str("..."),
                Some(_) if inner.is_empty() => write!(self.text, "{:>width$}", self.words.next().unwrap_or_default())?,
                Some(_) => self.block(inner, indent)?,
            }
            column += width;
        }
        self.text.push(']');
        Ok(())
    }
}

fn write_values(tensor: &Tensor, f: &mut fmt::Formatter<'_>, indent: usize) -> fmt::Result {
    let on_host = match tensor.on_host("print") {
        Err(error) if error.kind() != ErrorKind::Graph => return write!(f, "<{error}>"),
        moved => moved.unwrap_or_else(|_| tensor.detach()),
    };
    let Ok(array) = array("print", &on_host) else { return f.write_str("<traced>") };
    if tensor.size() == 0 {
        return f.write_str("[]");
    }
    let axes: Vec<_> = tensor.sizes().iter().map(|&len| shown(len, tensor.size() > MOST_SHOWN)).collect();
    let words = words(array, &axes, f.precision());
    if axes.is_empty() {
        return f.write_str(&words[0]);
    }
    let word_width = words.iter().map(String::len).max().unwrap_or(0);
    let mut page =
        Page { text: String::new(), words: words.into_iter(), word_width, line_width: LINE_WIDTH - axes.len() };
    page.block(&axes, indent)?;
    f.write_str(&page.text)
}

/// The values as NumPy prints them, with the middle of long axes left out beyond 1000 elements. A precision, as in
/// `{:.3}`, limits the digits after the point.
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_values(self, f, 0)
    }
}

/// The values, then the shape, dtype and device.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const OPENING: &str = "Tensor(";
        f.write_str(OPENING)?;
        write_values(self, f, OPENING.len())?;
        let tracked = if self.requires_grad() { ", requires_grad" } else { "" };
        write!(f, ", shape={:?}, dtype={}, device={}{tracked})", self.sizes(), self.dtype(), self.device())
    }
}
