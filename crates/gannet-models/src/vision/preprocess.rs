//! Preparing a picture as timm and transformers do.

use gannet_core::ops::{Interpolation, PadMode};
use gannet_core::{Device, Dtype, Result, Tensor, ensure, with_default_device};
use serde_json::{Value, json};

use crate::config::Config;

pub(super) const FILE: &str = "preprocessor_config.json";

const IMAGENET_MEAN: [f64; 3] = [0.485, 0.456, 0.406];
const IMAGENET_DEVIATION: [f64; 3] = [0.229, 0.224, 0.225];
/// From this side on, transformers' processor for ResNets squeezes a picture instead of cropping it.
const SQUEEZED_FROM: usize = 384;
/// A picture that is longer than this many times its breadth would take much memory, for a crop of next to nothing.
const MOST_STRETCHED: usize = 100;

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

fn channels(config: &Config, key: &str, default: [f64; 3]) -> Result<[f64; 3]> {
    match config.list(key, "numbers", Value::as_f64)?.as_deref() {
        None => Ok(default),
        Some(&[all]) => Ok([all; 3]),
        Some(&[red, green, blue]) => Ok([red, green, blue]),
        Some(_) => Err(config.refusal(&format!("{key} is not for three channels"))),
    }
}

fn shrunk(side: usize, config: &Config) -> Result<usize> {
    Ok((side as f64 / config.within("crop_pct", 0.01..=100.0)?.unwrap_or(0.875)) as usize)
}

impl Preprocessing {
    pub fn of_timm(model: &Config) -> Result<Self> {
        let config = &model.part("pretrained_cfg")?.ok_or_else(|| model.error("pretrained_cfg is missing"))?;
        config.choice("crop_mode", Some("center"), &["center"])?;
        let side = match config.sizes("input_size")?.as_deref() {
            None => 224,
            Some(&[3, height, width]) if height == width => height,
            Some(_) => return Err(config.refusal("input_size is not a square of three channels")),
        };
        Ok(Self {
            resize: Some(Resize::ShorterSide(shrunk(side, config)?)),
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
        let key = if config.value("image_processor_type").is_some() {
            "image_processor_type"
        } else {
            "feature_extractor_type"
        };
        let name = config.text(key)?.unwrap_or(if is_resnet { "ConvNext" } else { "ViT" });
        let crops = match name
            .split_once("ImageProcessor")
            .or(name.split_once("FeatureExtractor"))
            .map_or(name, |parts| parts.0)
        {
            "ConvNext" => true,
            "ViT" => false,
            _ => return Err(config.refusal(&format!("{key} is {name:?}, and only ViT's and ConvNeXt's can be run"))),
        };
        config.refuse_other_than(&json!({"do_center_crop": false, "do_pad": false}))?;
        let size = config.value("size").filter(|size| size.is_object()).map(|size| config.nested(size));
        let (resize, crop) = if crops {
            let side =
                size.map_or_else(|| config.size("size", Some(SQUEEZED_FROM)), |size| size.size("shortest_edge", None))?;
            if side < SQUEEZED_FROM {
                (Resize::ShorterSide(shrunk(side, config)?), Some([side; 2]))
            } else {
                (Resize::Exactly([side; 2]), None)
            }
        } else {
            let side = |key| size.as_ref().map_or_else(|| config.size("size", Some(224)), |size| size.size(key, None));
            (Resize::Exactly([side("height")?, side("width")?]), None)
        };
        let (resizes, normalises) = (config.flag("do_resize", true)?, config.flag("do_normalize", true)?);
        Ok(Self {
            resize: resizes.then_some(resize),
            // These are Pillow's numbers.
            filter: match config.count("resample")?.unwrap_or(if crops { 3 } else { 2 }) {
                2 => Interpolation::BilinearAntialiased,
                3 => Interpolation::BicubicAntialiased,
                other => return Err(config.refusal(&format!("resample is {other}, and only 2 and 3 can be run"))),
            },
            crop: crop.filter(|_| resizes),
            rounds_margins: false,
            scale: if config.flag("do_rescale", true)? {
                config.number("rescale_factor", Some(1.0 / 255.0))?
            } else {
                1.0
            },
            mean: if normalises { channels(config, "image_mean", [0.5; 3])? } else { [0.0; 3] },
            deviation: if normalises { channels(config, "image_std", [0.5; 3])? } else { [1.0; 3] },
        })
    }

    /// `[3, height, width]` in `f32` on the CPU.
    pub fn apply(&self, op: &'static str, picture: &Tensor) -> Result<Tensor> {
        let (shape, dtype) = (picture.shape(), picture.dtype());
        let fits = matches!(shape, [_, _] | [_, _, 1 | 3]) && !shape.contains(&0) && dtype == Dtype::U8;
        ensure!(fits, Shape, op, "the picture is {shape:?} {dtype}, not [height, width, 3] u8");
        let size = [shape[0], shape[1]];
        let [shorter, longer] = [size[0].min(size[1]), size[0].max(size[1])];
        ensure!(
            longer / shorter <= MOST_STRETCHED,
            Domain,
            op,
            "{shape:?} is over {MOST_STRETCHED} times as long as broad"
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
            let (lack, mut widths) = (len - x.shape()[axis], [[0; 2]; 4]);
            widths[axis] = [lack / 2, lack.div_ceil(2)];
            return x.pad(&widths, PadMode::Constant(0.0));
        };
        let start = if self.rounds_margins { (margin as f64 / 2.0).round_ties_even() as usize } else { margin / 2 };
        x.narrow(axis as isize, start, len)
    }
}
