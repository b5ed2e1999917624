//! ResNet-18 and ResNet-34 (He and others, 2015). The fields have the names of timm's and torchvision's files.

use std::path::Path;

use gannet::nn::{BatchNorm, Conv2d, Linear, Module};
use gannet::{ConvOptions, PoolOptions, Result, Tensor};
use serde_json::json;

use crate::config::Config;
use crate::parts::{self, blank};

/// A residual network of basic blocks, for normalised `[batch, 3, height, width]` images.
#[derive(Module)]
pub struct ResNet {
    conv1: Conv2d,
    bn1: BatchNorm,
    layer1: Vec<BasicBlock>,
    layer2: Vec<BasicBlock>,
    layer3: Vec<BasicBlock>,
    /// The last stage, which is the first to fine-tune.
    pub layer4: Vec<BasicBlock>,
    /// From 512 features to the classes.
    pub fc: Linear,
}

/// Two convolutions and a shortcut.
#[derive(Module)]
pub struct BasicBlock {
    conv1: Conv2d,
    bn1: BatchNorm,
    conv2: Conv2d,
    bn2: BatchNorm,
    downsample: Option<(Conv2d, BatchNorm)>,
}

fn conv(inputs: usize, outputs: usize, size: usize, stride: usize) -> Result<Conv2d> {
    let options = ConvOptions::default().stride([stride; 2]).padding([size / 2; 2]);
    Ok(Conv2d::from_parts(blank(&[outputs, inputs, size, size])?, None, options))
}

impl BasicBlock {
    fn blank(inputs: usize, width: usize) -> Result<Self> {
        let stride = width / inputs;
        let shortcut = || Result::<_>::Ok((conv(inputs, width, 1, stride)?, BatchNorm::new(width)?));
        Ok(Self {
            conv1: conv(inputs, width, 3, stride)?,
            bn1: BatchNorm::new(width)?,
            conv2: conv(width, width, 3, 1)?,
            bn2: BatchNorm::new(width)?,
            downsample: (stride > 1).then(shortcut).transpose()?,
        })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let shortcut =
            self.downsample.as_ref().map_or(Ok(x.clone()), |(conv, norm)| norm.forward(&conv.forward(x)?))?;
        let hidden = self.bn1.forward(&self.conv1.forward(x)?)?.relu()?;
        self.bn2.forward(&self.conv2.forward(&hidden)?)?.add(&shortcut)?.relu()
    }
}

impl ResNet {
    /// Loads timm's model in `folder`, frozen and in evaluation mode.
    pub fn load(folder: &Path) -> anyhow::Result<Self> {
        let config = Config::of_model(folder)?;
        let depths = match config.choice("architecture", None, &["resnet18", "resnet34"])? {
            "resnet18" => [2, 2, 2, 2],
            _ => [3, 4, 6, 3],
        };
        config.refuse_other_than(&json!({"global_pool": "avg"}))?;
        if let Some(arguments) = config.part("model_args")? {
            // Dropout acts only in training, and the weights' shapes tell if the classes differ.
            let changed = arguments.keys().find(|key| !key.starts_with("drop_") && *key != "num_classes");
            if let Some(key) = changed {
                return Err(config.error(&format!("model_args sets {key}, which gannet does not support")));
            }
        }
        let stage = |index: usize| {
            let block = |at| BasicBlock::blank(64 << index.saturating_sub(usize::from(at == 0)), 64 << index);
            (0..depths[index]).map(block).collect::<Result<Vec<_>>>()
        };
        let classes = config.size("num_classes", None)?;
        let model = Self {
            conv1: conv(3, 64, 7, 2)?,
            bn1: BatchNorm::new(64)?,
            layer1: stage(0)?,
            layer2: stage(1)?,
            layer3: stage(2)?,
            layer4: stage(3)?,
            fc: Linear::from_parts(blank(&[512, classes])?, Some(blank(&[classes])?)),
        };
        let model = parts::fill(model, gannet::io::load(folder)?.transpose(|name| name == "fc.weight")?, folder)?;
        model.to_dtype(gannet::Dtype::F32)?;
        Ok(model)
    }

    /// The logits of the classes.
    pub fn forward(&self, images: &Tensor) -> Result<Tensor> {
        let pool = PoolOptions::new([3, 3]).stride([2, 2]).padding([1, 1]);
        let x = self.bn1.forward(&self.conv1.forward(images)?)?.relu()?.max_pool2d(pool)?;
        let mut blocks = [&self.layer1, &self.layer2, &self.layer3, &self.layer4].into_iter().flatten();
        self.fc.forward(&blocks.try_fold(x, |x, block| block.forward(&x))?.mean(Some(&[2, 3]), false)?)
    }
}
