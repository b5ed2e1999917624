//! `+`, `-`, `*` and `/` on tensors, results and `f64` scalars. Each gives a `Result<Tensor>`.

use std::ops::{Add, Div, Mul, Neg, Sub};

use super::elementwise::Typing::{Analytic, Numbers};
use crate::{Result, Tensor};

/// Implements one operator for one pair of operand types.
macro_rules! operator {
    ($operator:ident $method:ident, |$a:ident: $left:ty, $b:ident: $right:ty| $body:expr) => {
        impl $operator<$right> for $left {
            type Output = Result<Tensor>;

            #[track_caller]
            fn $method(self, $b: $right) -> Result<Tensor> {
                let $a = self;
                $body
            }
        }
    };
}

macro_rules! operators {
    ($($operator:ident $method:ident $symbol:tt $typing:ident;)*) => {$(
        operator!($operator $method, |a: &Tensor, b: &Tensor| Tensor::$method(a, b));
        operator!($operator $method, |a: &Tensor, b: Tensor| a $symbol &b);
        operator!($operator $method, |a: Tensor, b: &Tensor| &a $symbol b);
        operator!($operator $method, |a: Tensor, b: Tensor| &a $symbol &b);
        operator!($operator $method, |a: &Tensor, b: Result<Tensor>| a $symbol b?);
        operator!($operator $method, |a: Tensor, b: Result<Tensor>| a $symbol b?);
        operator!($operator $method, |a: Result<Tensor>, b: &Tensor| a? $symbol b);
        operator!($operator $method, |a: Result<Tensor>, b: Tensor| a? $symbol b);
        operator!($operator $method, |a: &Tensor, b: f64| {
            formula!(stringify!($method), |x; scalar| x $symbol scalar).checked($typing, &[a], &[b])
        });
        operator!($operator $method, |a: f64, b: &Tensor| {
            formula!(stringify!($method), |x; scalar| scalar $symbol x).checked($typing, &[b], &[a])
        });
        operator!($operator $method, |a: Tensor, b: f64| &a $symbol b);
        operator!($operator $method, |a: f64, b: Tensor| a $symbol &b);
    )*};
}

operators! {
    Add add + Numbers;
    Sub sub - Numbers;
    Mul mul * Numbers;
    Div div / Analytic;
}

impl Neg for &Tensor {
    type Output = Result<Tensor>;

    #[track_caller]
    fn neg(self) -> Result<Tensor> {
        Tensor::neg(self)
    }
}

impl Neg for Tensor {
    type Output = Result<Tensor>;

    #[track_caller]
    fn neg(self) -> Result<Tensor> {
        -&self
    }
}
