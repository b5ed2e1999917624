//! Preparing a picture as timm and transformers do.

use gannet_core::ops::{Interpolation, PadMode};
use gannet_core::{Device, Dtype, Result, Tensor, ensure, with_default_device};
use serde_json::{Value, json};

use crate::config::Config;

pub(super) const FILE: &str = "preprocessor_config.json";

const IMAGENET_MEAN: [f64; 3] = [0.485, 0.456, 0.406];
const IMAGENET_DEVIATION: [f64; 3] = [0.229, 0.224, 0.225];
const DEFAULT_SIDE: usize = 224;
const DEFAULT_CROP_SHARE: f64 = 0.875;
const PILLOW_BILINEAR: usize = 2;
const PILLOW_BICUBIC: usize = 3;
/// From this side on, transformers' processor for ResNets squeezes a picture instead of cropping it.
const SQUEEZED_FROM: usize = 384;
/// A picture that is longer than this many times its breadth would take much memory, for a crop of next to nothing.
const MAX_ASPECT_RATIO: usize = 100;

#[derive(Debug, Clone)]
pub(super) struct Preprocessing {
    resize: Option<Resize>,
    filter: Interpolation,
    crop: Option<[usize; 2]>,
    /// Whether a margin that cannot be halved is rounded as torchvision's crop does, or else down.
    rounds_margins: bool,
    /// The factor on the bytes.
    scale: f64,
    mean: [f64; 3],
    deviation: [f64; 3],
}

#[derive(Debug, Clone, Copy)]
enum Resize {
    Exactly([usize; 2]),
    ShorterSide(usize),
}

/// The image processors of transformers that can be run. Its ResNets use ConvNeXt's.
#[derive(Clone, Copy)]
enum Processor {
    ConvNext,
    Vit,
}

impl Processor {
    fn named_in(config: &Config, is_resnet: bool) -> Result<Self> {
        let key = if config.value("image_processor_type").is_some() {
            "image_processor_type"
        } else {
            "feature_extractor_type"
        };
        let name = config.text(key)?.unwrap_or(if is_resnet { "ConvNext" } else { "ViT" });
        let parts = name.split_once("ImageProcessor").or(name.split_once("FeatureExtractor"));
        match parts.map_or(name, |(family, _)| family) {
            "ConvNext" => Ok(Self::ConvNext),
            "ViT" => Ok(Self::Vit),
            _ => Err(config.refusal(&format!("{key} is {name:?}, and only ViT's and ConvNeXt's can be run"))),
        }
    }

    /// How a picture is resized, and to what it is then cropped.
    fn sizes(self, config: &Config) -> Result<(Resize, Option<[usize; 2]>)> {
        // `size` is an object of named sides, or in older files one number.
        let side = |key: &str, default: usize| match config.value("size") {
            Some(sides) if sides.is_object() => config.nested(sides).size(key, None),
            _ => config.size("size", Some(default)),
        };
        match self {
            Self::Vit => Ok((Resize::Exactly([side("height", DEFAULT_SIDE)?, side("width", DEFAULT_SIDE)?]), None)),
            Self::ConvNext => match side("shortest_edge", SQUEEZED_FROM)? {
                side @ ..SQUEEZED_FROM => Ok((Resize::ShorterSide(side_before_crop(side, config)?), Some([side; 2]))),
                side => Ok((Resize::Exactly([side; 2]), None)),
            },
        }
    }
}

fn channels(config: &Config, key: &str, default: [f64; 3]) -> Result<[f64; 3]> {
    match config.list(key, "numbers", Value::as_f64)?.as_deref() {
        None => Ok(default),
        Some(&[all]) => Ok([all; 3]),
        Some(&[red, green, blue]) => Ok([red, green, blue]),
        Some(_) => Err(config.refusal(&format!("{key} is not for three channels"))),
    }
}

fn side_before_crop(side: usize, config: &Config) -> Result<usize> {
    Ok((side as f64 / config.within("crop_pct", 0.01..=100.0)?.unwrap_or(DEFAULT_CROP_SHARE)) as usize)
}

impl Preprocessing {
    pub fn of_timm(model: &Config) -> Result<Self> {
        let config = &model.part("pretrained_cfg")?.ok_or_else(|| model.error("pretrained_cfg is missing"))?;
        config.choice("crop_mode", Some("center"), &["center"])?;
        let side = match config.sizes("input_size")?.as_deref() {
            None => DEFAULT_SIDE,
            Some(&[3, height, width]) if height == width => height,
            Some(_) => return Err(config.refusal("input_size is not a square of three channels")),
        };
        Ok(Self {
            resize: Some(Resize::ShorterSide(side_before_crop(side, config)?)),
            filter: match config.choice("interpolation", Some("bicubic"), &["bicubic", "bilinear"])? {
                "bicubic" => Interpolation::BicubicAntialiased,
                _ => Interpolation::BilinearAntialiased,
            },
            crop: Some([side; 2]),
            rounds_margins: true,
            scale: 1.0 / 255.0,
            mean: channels(config, "mean", IMAGENET_MEAN)?,
            deviation: channels(config, "std", IMAGENET_DEVIATION)?,
        })
    }

    pub fn of_transformers(config: &Config, is_resnet: bool) -> Result<Self> {
        let processor = Processor::named_in(config, is_resnet)?;
        config.refuse_other_than(&json!({"do_center_crop": false, "do_pad": false}))?;
        let (resize, crop) = processor.sizes(config)?;
        let default_filter = match processor {
            Processor::ConvNext => PILLOW_BICUBIC,
            Processor::Vit => PILLOW_BILINEAR,
        };
        let filter = match config.count("resample")?.unwrap_or(default_filter) {
            PILLOW_BILINEAR => Interpolation::BilinearAntialiased,
            PILLOW_BICUBIC => Interpolation::BicubicAntialiased,
            other => return Err(config.refusal(&format!("resample is {other}, and only 2 and 3 can be run"))),
        };
        let mut steps = Self {
            resize: None,
            filter,
            crop: None,
            rounds_margins: false,
            scale: 1.0,
            mean: [0.0; 3],
            deviation: [1.0; 3],
        };
        if config.flag("do_resize", true)? {
            steps.resize = Some(resize);
            steps.crop = crop;
        }
        if config.flag("do_rescale", true)? {
            steps.scale = config.number("rescale_factor", Some(1.0 / 255.0))?;
        }
        if config.flag("do_normalize", true)? {
            steps.mean = channels(config, "image_mean", [0.5; 3])?;
            steps.deviation = channels(config, "image_std", [0.5; 3])?;
        }
        Ok(steps)
    }

    /// `[3, height, width]` in `f32` on the CPU.
    pub fn apply(&self, op: &'static str, picture: &Tensor) -> Result<Tensor> {
        let shape = picture.shape();
        let dtype = picture.dtype();
        let fits = matches!(shape, [_, _] | [_, _, 1 | 3]) && !shape.contains(&0) && dtype == Dtype::U8;
        ensure!(fits, Shape, op, "the picture is {shape:?} {dtype}, not [height, width, 3] u8");
        let size = [shape[0], shape[1]];
        let [shorter, longer] = [size[0].min(size[1]), size[0].max(size[1])];
        ensure!(
            longer / shorter <= MAX_ASPECT_RATIO,
            Domain,
            op,
            "{shape:?} is over {MAX_ASPECT_RATIO} times as long as broad"
        );
        let pixels = picture.to(Device::Cpu)?.reshape(&[1, size[0] as isize, size[1] as isize, -1])?;
        let mut x = pixels.permute(&[0, 3, 1, 2])?.cast(Dtype::F32)?;
        let target = match self.resize {
            Some(Resize::Exactly(target)) => target,
            Some(Resize::ShorterSide(side)) => size.map(|len| side * len / shorter),
            None => size,
        };
        // Pillow resizes the rows and then the columns, and makes bytes of each result.
        for step in [[size[0], target[1]], target] {
            x = x.interpolate(step, self.filter, false)?.add_scalar(0.5)?.floor()?.clamp(0.0, 255.0)?;
        }
        if let Some(crop) = self.crop {
            x = self.cropped(&self.cropped(&x, 2, crop[0])?, 3, crop[1])?;
        }
        let per_channel = |values: [f64; 3]| {
            with_default_device(Device::Cpu, || Tensor::from_slice(&[3, 1, 1], &values.map(|value| value as f32)))
        };
        x.squeeze(0)?.mul_scalar(self.scale)?.sub(&per_channel(self.mean)?)?.div(&per_channel(self.deviation)?)
    }

    /// The middle `len` of `axis`, with black around a picture that is smaller.
    fn cropped(&self, x: &Tensor, axis: usize, len: usize) -> Result<Tensor> {
        let Some(margin) = x.shape()[axis].checked_sub(len) else {
            let lack = len - x.shape()[axis];
            let mut widths = [[0; 2]; 4];
            widths[axis] = [lack / 2, lack.div_ceil(2)];
            return x.pad(&widths, PadMode::Constant(0.0));
        };
        let start = if self.rounds_margins { (margin as f64 / 2.0).round_ties_even() as usize } else { margin / 2 };
        x.narrow(axis as isize, start, len)
    }
}
