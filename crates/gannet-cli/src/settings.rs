//! The settings of a training run: flags with defaults, which checkpoints record.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, ensure};
use gannet::Dtype;

/// A checkpoint's notes.
pub type Notes = BTreeMap<String, String>;

/// The note of this name, which must be there.
pub fn note<'a>(notes: &'a Notes, name: &str) -> Result<&'a str> {
    notes.get(name).map(|note| &**note).with_context(|| format!("it has no {name}, so `gannet train` did not write it"))
}

/// A parser of the numbers in `range`.
pub fn within<T: FromStr + PartialOrd + Display + Clone>(
    range: RangeInclusive<T>,
) -> impl Fn(&str) -> Result<T, String> + Clone {
    move |text| {
        let kind = if "0.5".parse::<T>().is_ok() { "number" } else { "whole number" };
        let value = text.parse().ok().filter(|value| range.contains(value));
        value.ok_or_else(|| format!("expected a {kind} from {} to {}", range.start(), range.end()))
    }
}

/// How products are taken.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Precision {
    F32,
    /// As `F32`, except on a CUDA card that has TF32.
    Tf32,
    Bf16,
}

impl Precision {
    /// Switches TF32 on or off, and returns [`Self::dtype`].
    pub fn select(self) -> Option<Dtype> {
        #[cfg(feature = "cuda")]
        gannet::set_tf32(self == Self::Tf32);
        self.dtype()
    }

    /// The dtype for mixed precision, if that is wanted.
    pub fn dtype(self) -> Option<Dtype> {
        match self {
            Self::Bf16 => Some(Dtype::BF16),
            Self::F32 | Self::Tf32 => None,
        }
    }
}

impl Display for Precision {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

pub fn precision(text: &str) -> Result<Precision, String> {
    let known = [Precision::F32, Precision::Tf32, Precision::Bf16];
    known.into_iter().find(|precision| precision.to_string() == text).ok_or_else(|| "expected f32, tf32 or bf16".into())
}

macro_rules! settings {
    ($($name:ident: $type:ty = $text:literal | $sums:literal, $parse:expr, $help:literal;)*) => {
        /// The settings that were given on the command line.
        #[derive(clap::Args)]
        #[command(next_help_heading = "Model and training [default for a text | for sums]")]
        pub struct Flags {$(
            #[arg(long, value_parser = $parse, allow_negative_numbers = true, help = concat!($help, " [", $text, " | ", $sums, "]"))]
            $name: Option<$type>,
        )*}

        #[derive(Debug, Clone, PartialEq)]
        pub struct Settings {
            $(pub $name: $type,)*
        }

        impl Flags {
            /// The settings of a new run.
            pub fn or_defaults(&self, for_text: bool) -> Result<Settings> {
                let default = |text: &'static str, sums| if for_text { text } else { sums };
                Ok(Settings {$(
                    $name: self.$name.map_or_else(|| $parse(default($text, $sums)), Ok).map_err(|cause| anyhow!(cause))?,
                )*})
            }

            /// The settings of a resumed run, of which only the number of steps can change.
            pub fn or_saved(&self, saved: Settings) -> Result<Settings> {
                let saved = Settings { steps: self.steps.unwrap_or(saved.steps), ..saved };
                $(ensure!(
                    self.$name.is_none_or(|given| given == saved.$name),
                    "it was trained with --{} {}, which cannot change; leave the flag out",
                    stringify!($name).replace('_', "-"),
                    saved.$name
                );)*
                Ok(saved)
            }
        }

        impl Settings {
            pub fn from_notes(notes: &Notes) -> Result<Self> {
                Ok(Self {$(
                    $name: $parse(note(notes, stringify!($name))?)
                        .map_err(|cause| anyhow!("its {} is corrupt: {cause}", stringify!($name)))?,
                )*})
            }

            pub fn notes(&self) -> Notes {
                [$((stringify!($name).into(), self.$name.to_string()),)*].into()
            }
        }
    };
}

settings! {
    layers: usize = "4" | "2", within(1..=1024usize), "Transformer blocks";
    heads: usize = "4" | "4", within(1..=1024usize), "Attention heads, which divide the width";
    width: usize = "128" | "64", within(1..=65_536usize), "Width of the model";
    context: usize = "64" | "9", within(1..=1usize << 20), "Characters that the model sees at once";
    batch: usize = "12" | "64", within(1..=1usize << 20), "Sequences in a step";
    steps: u64 = "2000" | "2000", within(1..=1u64 << 40), "Steps in the whole run";
    rate: f64 = "0.001" | "0.003", within(1e-9..=10f64), "Peak learning rate, which decays to a tenth";
    warm_up: u64 = "100" | "100", within(0..=1u64 << 40), "Steps over which the rate rises";
    beta1: f64 = "0.9" | "0.9", within(0.0..=0.999_999f64), "AdamW's first beta";
    beta2: f64 = "0.99" | "0.99", within(0.0..=0.999_999f64), "AdamW's second beta";
    decay: f64 = "0.1" | "0.1", within(0.0..=100f64), "Weight decay, on matrices only";
    clip: f64 = "1" | "1", within(0.0..=1e9f64), "Limit on the gradients' norm, or 0 for none";
    seed: u64 = "0" | "0", within(0..=u64::MAX), "Seed of the weights and of the batches";
    precision: Precision = "f32" | "f32", precision, "Of products: f32, bf16, or on a CUDA card tf32; the weights stay f32";
}
