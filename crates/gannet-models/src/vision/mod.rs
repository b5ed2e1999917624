//! Models of pictures.

mod preprocess;
mod resnet;
mod vit;

use gannet_core::{Device, Dtype, Generator, Result, Tensor};

use self::preprocess::Preprocessing;
use self::resnet::ResNet;
use self::vit::Vit;
use crate::Source;
use crate::config::Config;
use crate::hub::{CONFIG, Files};
use crate::nn::{Linear, Module};
use crate::weights::Weights;

/// A ResNet from timm or transformers, or a Vision Transformer from transformers, with its preprocessing. It is loaded in
/// evaluation mode.
#[derive(Debug, Clone, Module)]
#[non_exhaustive]
pub struct ImageModel {
    #[module(rename = "")]
    backbone: Backbone,
    /// From the features to the classes, if the model has any. Replace it to learn others.
    pub head: Option<Linear>,
    /// The names of the classes, if the model's files have them.
    pub labels: Vec<String>,
    #[module(skip)]
    preprocessing: Result<Preprocessing>,
    generator: Generator,
}

#[derive(Debug, Clone, Module)]
enum Backbone {
    ResNet(ResNet),
    Vit(Vit),
}

impl ImageModel {
    /// Loads a model.
    pub fn load(source: impl Into<Source>) -> Result<Self> {
        source.into().read("ImageModel::load", Self::read)
    }

    fn read(files: &Files) -> Result<Self> {
        let config = &files.config(CONFIG)?;
        let kind = match config.value("architecture") {
            Some(_) => config.choice("architecture", None, &resnet::TIMM_NAMES)?,
            None => config.choice("model_type", None, &["resnet", "vit"])?,
        };
        config.refuse_variants(false)?;
        let is_timm = resnet::TIMM_NAMES.contains(&kind);
        // A model that lacks these settings still runs on pixels that the user prepares.
        let preprocessing = match files.optional_config(preprocess::FILE)? {
            _ if is_timm => Preprocessing::of_timm(config),
            Some(own) => Preprocessing::of_transformers(&own, kind == "resnet"),
            None => Err(files.lack(preprocess::FILE)),
        };
        let weights = &Weights::read(files)?;
        let (backbone, prefix, head) = match kind {
            "vit" => (Backbone::Vit(Vit::load(config, weights)?), "vit.", "classifier"),
            "resnet" => (Backbone::ResNet(ResNet::of_transformers(config, weights)?), "resnet.", "classifier.1"),
            _ => (Backbone::ResNet(ResNet::of_timm(kind, config, weights)?), "", "fc"),
        };
        let width = match &backbone {
            Backbone::ResNet(resnet) => resnet.width,
            Backbone::Vit(vit) => vit.width(),
        };
        let (labels, classes) = if weights.has(head) { read_classes(config, is_timm)? } else { (Vec::new(), 0) };
        let head = if classes > 0 { Some(weights.linear(head, [width, classes], true)?) } else { None };
        weights.finish(prefix)?;
        let model = Self { backbone, head, labels, preprocessing, generator: weights.generator.clone() };
        model.eval();
        Ok(model)
    }

    /// Resizes, crops and normalises one picture as the model's files say: from `u8` pixels, `[height, width, 3]` in the
    /// order red, green and blue, to `[3, height, width]` on the model's device. A grey picture may lack the last axis.
    pub fn preprocess(&self, picture: &Tensor) -> Result<Tensor> {
        let op = "ImageModel::preprocess";
        let preprocessing = self.preprocessing.as_ref().map_err(|error| crate::errors::blame(op, error.clone()))?;
        let (dtype, device) = self.dtype_and_device();
        preprocessing.apply(op, picture)?.cast(dtype)?.to(device)
    }

    /// The logits of the classes for prepared `[batch, 3, height, width]`, or without a head the features.
    pub fn forward(&self, pictures: &Tensor) -> Result<Tensor> {
        let features = self.features(pictures)?;
        match &self.head {
            Some(head) => head.forward(&features),
            None => Ok(features),
        }
    }

    /// What the head takes, `[batch, width]`.
    pub fn features(&self, pictures: &Tensor) -> Result<Tensor> {
        match &self.backbone {
            Backbone::ResNet(resnet) => resnet.forward(pictures),
            Backbone::Vit(vit) => vit.forward(pictures),
        }
    }

    /// A ResNet's stages or a transformer's blocks, to freeze or to train each by itself.
    pub fn stages(&self) -> Vec<&(dyn Module + Sync)> {
        match &self.backbone {
            Backbone::ResNet(resnet) => resnet.stages.iter().map(|stage| stage as _).collect(),
            Backbone::Vit(vit) => vit.blocks.iter().map(|block| block as _).collect(),
        }
    }

    /// Those of its first convolution.
    fn dtype_and_device(&self) -> (Dtype, Device) {
        self.backbone
            .parameters()
            .first()
            .map_or((Dtype::F32, Device::Cpu), |var| (var.get().dtype(), var.get().device()))
    }
}

/// The names of a model's classes, which timm's may lack, and their number.
fn read_classes(config: &Config, is_timm: bool) -> Result<(Vec<String>, usize)> {
    if is_timm {
        let labels = config.list("label_names", "texts", |name| name.as_str().map(String::from))?;
        return Ok((labels.unwrap_or_default(), config.size("num_classes", None)?));
    }
    let labels = config.labels()?;
    let classes = labels.len();
    Ok((labels, classes))
}
