//! Every ATen operator that gannet runs, with its lowering. PyTorch decomposes many others into these.

use std::collections::HashMap;
use std::sync::LazyLock;

use gannet_core::{Result, Tensor};

use self::Rule::{Binary, Comparison, Logic, Many, One, Unary};
use super::call::{Call, unsupported, working_dtype};
use super::{attention, elementwise, images, index, norms, products, reduce, shapes};

/// A lowering. Its results are then cast to the dtypes that PyTorch declares.
#[derive(Clone, Copy)]
enum Rule {
    /// A function of the first argument, in the result's dtype.
    Unary(fn(&Tensor) -> Result<Tensor>),
    /// A function of the first two, which may be numbers, in the result's dtype.
    Binary(fn(&Tensor, &Tensor) -> Result<Tensor>),
    /// The same, in the dtype that they are promoted to.
    Comparison(fn(&Tensor, &Tensor) -> Result<Tensor>),
    /// The same, as booleans.
    Logic(fn(&Tensor, &Tensor) -> Result<Tensor>),
    One(fn(&Call) -> Result<Tensor>),
    Many(fn(&Call) -> Result<Vec<Option<Tensor>>>),
}

/// Names are those of PyTorch without `aten.` and `.default`. Those with `gannet.` are in `_operators.py`.
#[rustfmt::skip]
const TABLE: &[(&str, Rule)] = &[
    // Views and copies. A plan chooses its own layouts, so a copy is the same value.
    ("alias detach clone lift_fresh_copy _to_copy", One(|c| c.tensor(0).cloned())),
    ("view _unsafe_view unsqueeze squeeze squeeze.dim squeeze.dims", One(|c| c.tensor(0)?.reshape_to(c.shape()))),
    ("expand", One(|c| c.tensor(0)?.broadcast_to(c.shape()))),
    ("copy", One(|c| shapes::broadcast_to(c.tensor(1)?, c.shape()))),
    ("permute", One(shapes::permute)),
    ("t", One(|c| shapes::transpose(c.tensor(0)?, 0, -1))),
    ("transpose.int", One(|c| shapes::transpose(c.tensor(0)?, c.integer(1)?, c.integer(2)?))),
    ("select.int", One(|c| c.tensor(0)?.select(c.integer(1)?, c.integer(2)?))),
    ("slice.Tensor", One(shapes::slice)),
    ("split.Tensor split_with_sizes", Many(shapes::split)),
    ("unbind.int", Many(shapes::unbind)),
    ("diagonal", One(shapes::diagonal)),
    ("unfold", One(|c| c.tensor(0)?.unfold(c.integer(1)?, c.integer(2)?, c.integer(3)?))),
    ("as_strided", One(shapes::as_strided)),
    ("as_strided_scatter", One(shapes::as_strided_scatter)),
    ("slice_backward", One(shapes::slice_backward)),
    ("select_backward", One(shapes::select_backward)),
    ("slice_scatter", One(shapes::slice_scatter)),
    ("select_scatter", One(shapes::select_scatter)),
    ("cat", One(shapes::cat)),
    ("constant_pad_nd", One(shapes::pad)),
    ("flip", One(shapes::flip)),
    ("roll", One(shapes::roll)),
    ("repeat", One(|c| c.tensor(0)?.tile(&c.integers(1)?))),
    ("tril", One(|c| c.tensor(0)?.tril(c.integer(1)?))),
    ("triu", One(|c| c.tensor(0)?.triu(c.integer(1)?))),

    // New tensors.
    ("empty.memory_format empty_strided empty_permuted", One(shapes::zeros)),
    ("scalar_tensor", One(|c| c.operand(0, c.dtype()))),
    ("full full_like", One(|c| c.operand(1, c.dtype())?.broadcast_to(c.shape()))),
    ("arange.start_step", One(shapes::arange)),

    // Arithmetic.
    ("add.Tensor add.Scalar", One(elementwise::add)),
    ("sub.Tensor sub.Scalar", One(elementwise::sub)),
    ("mul.Tensor mul.Scalar", Binary(Tensor::mul)),
    ("div.Tensor div.Scalar", Binary(Tensor::div)),
    ("div.Tensor_mode div.Scalar_mode", One(elementwise::div_rounded)),
    ("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", Binary(Tensor::rem)),
    ("fmod.Tensor fmod.Scalar", Binary(elementwise::fmod)),
    ("pow.Tensor_Tensor pow.Scalar", Binary(Tensor::pow)),
    ("pow.Tensor_Scalar", One(elementwise::pow_scalar)),
    ("maximum", Binary(Tensor::maximum)),
    ("minimum", Binary(Tensor::minimum)),
    ("atan2", Binary(Tensor::atan2)),
    ("hypot", Binary(Tensor::hypot)),
    ("clamp clamp.Tensor hardtanh", One(elementwise::clamp)),
    ("neg", Unary(Tensor::neg)),
    ("abs", Unary(Tensor::abs)),
    ("sign", Unary(elementwise::sign)),
    ("reciprocal", Unary(Tensor::reciprocal)),
    ("sqrt", Unary(Tensor::sqrt)),
    ("rsqrt", Unary(Tensor::rsqrt)),
    ("floor", Unary(Tensor::floor)),
    ("ceil", Unary(Tensor::ceil)),
    ("round", Unary(Tensor::round)),
    ("trunc", Unary(Tensor::trunc)),

    // Mathematical functions.
    ("exp", Unary(Tensor::exp)),
    ("exp2", Unary(Tensor::exp2)),
    ("expm1", Unary(Tensor::expm1)),
    ("log", Unary(Tensor::log)),
    ("log2", Unary(Tensor::log2)),
    ("log10", Unary(Tensor::log10)),
    ("log1p", Unary(Tensor::log1p)),
    ("sin", Unary(Tensor::sin)),
    ("cos", Unary(Tensor::cos)),
    ("tan", Unary(Tensor::tan)),
    ("asin", Unary(Tensor::asin)),
    ("acos", Unary(Tensor::acos)),
    ("atan", Unary(Tensor::atan)),
    ("sinh", Unary(Tensor::sinh)),
    ("cosh", Unary(Tensor::cosh)),
    ("tanh", Unary(Tensor::tanh)),
    ("asinh", Unary(Tensor::asinh)),
    ("acosh", Unary(Tensor::acosh)),
    ("atanh", Unary(Tensor::atanh)),
    ("erf", Unary(Tensor::erf)),
    ("erfc", Unary(Tensor::erfc)),
    ("erfinv", Unary(Tensor::erfinv)),
    ("lgamma", Unary(Tensor::log_gamma)),
    ("digamma", Unary(Tensor::digamma)),

    // Activations.
    ("relu", Unary(Tensor::relu)),
    ("sigmoid", Unary(Tensor::sigmoid)),
    ("silu", Unary(Tensor::silu)),
    ("leaky_relu", One(|c| c.widened(0)?.leaky_relu(c.float(1)?))),
    ("elu", One(elementwise::elu)),
    ("gelu", One(elementwise::gelu)),
    ("gelu_backward", One(elementwise::gelu_backward)),
    ("threshold_backward", One(elementwise::threshold_backward)),

    // Comparisons and logic.
    ("eq.Tensor eq.Scalar", Comparison(Tensor::eq)),
    ("ne.Tensor ne.Scalar", Comparison(Tensor::ne)),
    ("lt.Tensor lt.Scalar", Comparison(Tensor::lt)),
    ("le.Tensor le.Scalar", Comparison(Tensor::le)),
    ("gt.Tensor gt.Scalar", Comparison(Tensor::gt)),
    ("ge.Tensor ge.Scalar", Comparison(Tensor::ge)),
    ("isnan", One(|c| c.tensor(0)?.is_nan())),
    ("isinf", One(|c| c.tensor(0)?.is_inf())),
    ("logical_and", Logic(Tensor::and)),
    ("logical_or", Logic(Tensor::or)),
    ("logical_xor", Logic(Tensor::xor)),
    ("logical_not", One(|c| c.operand(0, c.dtype())?.not())),
    ("bitwise_and.Tensor bitwise_and.Scalar", Binary(Tensor::bit_and)),
    ("bitwise_or.Tensor bitwise_or.Scalar", Binary(Tensor::bit_or)),
    ("bitwise_xor.Tensor bitwise_xor.Scalar", Binary(Tensor::bit_xor)),
    ("bitwise_not", One(elementwise::bitwise_not)),
    ("where.self", One(|c| c.tensor(0)?.where_cond(&c.operand(1, c.dtype())?, &c.operand(2, c.dtype())?))),

    // Along axes.
    ("sum.dim_IntList", One(|c| reduce::over_axes(c, Tensor::sum))),
    ("mean mean.dim", One(|c| reduce::over_axes(c, Tensor::mean))),
    ("prod prod.dim_int", One(|c| reduce::over_axes(c, Tensor::prod))),
    ("any any.dim any.dims", One(reduce::any)),
    ("amax max", One(|c| reduce::extreme(c, Tensor::amax))),
    ("amin min", One(|c| reduce::extreme(c, Tensor::amin))),
    ("argmax", One(|c| reduce::position(c, Tensor::argmax))),
    ("argmin", One(|c| reduce::position(c, Tensor::argmin))),
    ("max.dim", Many(|c| reduce::extreme_and_position(c, Tensor::amax, Tensor::argmax))),
    ("min.dim", Many(|c| reduce::extreme_and_position(c, Tensor::amin, Tensor::argmin))),
    ("var.correction var_mean.correction", Many(reduce::variance_and_mean)),
    ("std.correction std_mean.correction", Many(reduce::stddev_and_mean)),
    ("linalg_vector_norm", One(reduce::norm)),
    ("cumsum", One(|c| reduce::along(c, Tensor::cumsum))),
    ("cumprod", One(|c| reduce::along(c, Tensor::cumprod))),
    ("_softmax", One(|c| reduce::along(c, Tensor::softmax))),
    ("_log_softmax", One(|c| reduce::along(c, Tensor::log_softmax))),
    ("_safe_softmax", One(reduce::safe_softmax)),
    ("_softmax_backward_data", One(|c| reduce::softmax_backward(c, false))),
    ("_log_softmax_backward_data", One(|c| reduce::softmax_backward(c, true))),
    ("sort", Many(|c| reduce::sort(c, 1))),
    ("sort.stable", Many(|c| reduce::sort(c, 2))),
    ("topk", Many(reduce::topk)),

    // Indexing.
    ("embedding", One(index::embedding)),
    ("embedding_dense_backward", One(index::embedding_backward)),
    ("index_select", One(index::index_select)),
    ("gather", One(index::gather)),
    ("scatter.src scatter.value", One(|c| index::scatter(c, Tensor::scatter))),
    ("scatter_add", One(|c| index::scatter(c, Tensor::scatter_add))),
    ("index.Tensor", One(index::index)),
    ("index_put", One(index::index_put)),

    // Products, attention, norms and images.
    ("mm bmm", One(|c| c.operand(0, c.dtype())?.matmul(&c.operand(1, c.dtype())?))),
    ("addmm baddbmm", One(products::addmm)),
    ("_scaled_dot_product_flash_attention_for_cpu", Many(attention::forward)),
    ("_scaled_dot_product_flash_attention_for_cpu_backward", Many(attention::backward)),
    ("native_layer_norm", Many(norms::layer_norm)),
    ("gannet.layer_norm_backward", Many(norms::layer_norm_backward)),
    ("gannet.rms_norm", One(norms::rms_norm)),
    ("gannet.rms_norm_backward", Many(norms::rms_norm_backward)),
    ("native_group_norm", Many(norms::group_norm)),
    ("native_group_norm_backward", Many(norms::group_norm_backward)),
    ("_native_batch_norm_legit_functional", Many(norms::batch_norm)),
    ("_native_batch_norm_legit.no_stats", Many(norms::batch_norm_without_statistics)),
    ("_native_batch_norm_legit_no_training", Many(|c| norms::batch_norm_in_eval(c, c.float(6)?))),
    ("native_batch_norm_backward", Many(norms::batch_norm_backward)),
    ("convolution", One(images::convolution)),
    ("convolution_backward", Many(images::convolution_backward)),
    ("max_pool2d_with_indices", Many(images::max_pool)),
    ("gannet.max_pool2d_backward", One(|c| images::backward(c, images::max_pooled))),
    ("avg_pool2d", One(|c| images::avg_pooled(c, c.tensor(0)?, 1))),
    ("avg_pool2d_backward", One(|c| images::backward(c, images::avg_pooled))),
    ("_adaptive_avg_pool2d", One(|c| c.tensor(0)?.adaptive_avg_pool2d(c.per_axis(1)?))),
    ("_adaptive_avg_pool2d_backward", One(|c| images::backward(c, images::pooled_like_gradient))),
];

static RULES: LazyLock<HashMap<&str, Rule>> =
    LazyLock::new(|| TABLE.iter().flat_map(|&(names, rule)| names.split(' ').map(move |name| (name, rule))).collect());

/// The names in the table.
pub fn operators() -> Vec<&'static str> {
    TABLE.iter().flat_map(|(names, _)| names.split(' ')).collect()
}

/// The results of `operator`. Those that are not used may be missing.
pub fn lower(operator: &str, call: &Call) -> Result<Vec<Option<Tensor>>> {
    let on_pair =
        |f: fn(&Tensor, &Tensor) -> Result<Tensor>, dtype| f(&call.operand(0, dtype)?, &call.operand(1, dtype)?);
    let result = match *RULES.get(operator).ok_or_else(|| unsupported("this operator"))? {
        Unary(f) => f(&call.operand(0, working_dtype(call.dtype()))?),
        Binary(f) => on_pair(f, elementwise::arithmetic_dtype(call)),
        Comparison(f) => on_pair(f, elementwise::promoted_dtype(call)?),
        Logic(f) => on_pair(f, call.dtype()),
        One(f) => f(call),
        Many(f) => return f(call),
    };
    Ok(vec![Some(result?)])
}
