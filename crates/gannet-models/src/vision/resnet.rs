//! ResNet (He and others, 2015).

use gannet_core::ops::PoolOptions;
use gannet_core::{Result, Tensor};
use serde_json::json;

use crate::config::Config;
use crate::nn::{BatchNorm, Conv2d, Module};
use crate::weights::Weights;

pub(super) const TIMM_NAMES: [&str; 5] = ["resnet18", "resnet34", "resnet50", "resnet101", "resnet152"];
/// How many times as wide a bottleneck's ends are as its middle.
const EXPANSION: usize = 4;

#[derive(Debug, Clone, Module)]
pub(super) struct ResNet {
    stem: Unit,
    pub stages: Vec<Vec<Block>>,
    /// The number of its features.
    pub width: usize,
}

#[derive(Debug, Clone, Module)]
struct Unit {
    conv: Conv2d,
    norm: BatchNorm,
}

/// Two units, or the three of a bottleneck, and a shortcut around them.
#[derive(Debug, Clone, Module)]
pub(super) struct Block {
    units: Vec<Unit>,
    shortcut: Option<Unit>,
}

/// Which unit of a file is meant. Stages, blocks and units count from 0.
#[derive(Clone, Copy)]
enum UnitId {
    Stem,
    Unit { stage: usize, block: usize, unit: usize },
    Shortcut { stage: usize, block: usize },
}

struct Architecture {
    channels: usize,
    stem_width: usize,
    /// The blocks and the width of each stage.
    stages: Vec<(usize, usize)>,
    has_bottlenecks: bool,
    /// Whether the first stage halves the picture too, and whether a bottleneck does so in its first unit.
    downsample_in_first_stage: bool,
    downsample_in_bottleneck: bool,
    /// The names of a unit's convolution and norm.
    names: fn(UnitId) -> [String; 2],
}

fn timm_names(id: UnitId) -> [String; 2] {
    match id {
        UnitId::Stem => ["conv1".into(), "bn1".into()],
        UnitId::Unit { stage, block, unit } => {
            ["conv", "bn"].map(|kind| format!("layer{}.{block}.{kind}{}", stage + 1, unit + 1))
        }
        UnitId::Shortcut { stage, block } => {
            [0, 1].map(|index| format!("layer{}.{block}.downsample.{index}", stage + 1))
        }
    }
}

fn transformers_names(id: UnitId) -> [String; 2] {
    let path = match id {
        UnitId::Stem => "embedder.embedder".into(),
        UnitId::Unit { stage, block, unit } => format!("encoder.stages.{stage}.layers.{block}.layer.{unit}"),
        UnitId::Shortcut { stage, block } => format!("encoder.stages.{stage}.layers.{block}.shortcut"),
    };
    ["convolution", "normalization"].map(|kind| format!("resnet.{path}.{kind}"))
}

impl ResNet {
    pub fn of_timm(name: &str, config: &Config, weights: &Weights) -> Result<Self> {
        config.refuse_other_than(&json!({"global_pool": "avg"}))?;
        if let Some(arguments) = config.part("model_args")? {
            // Dropout acts only in training, and the weights' shapes tell if the classes differ.
            if let Some(key) = arguments.keys().find(|key| !key.starts_with("drop_") && *key != "num_classes") {
                return Err(config.refusal(&format!("model_args sets {key}, which gannet does not support")));
            }
        }
        let (depths, has_bottlenecks) = match name {
            "resnet18" => ([2, 2, 2, 2], false),
            "resnet34" => ([3, 4, 6, 3], false),
            "resnet50" => ([3, 4, 6, 3], true),
            "resnet101" => ([3, 4, 23, 3], true),
            _ => ([3, 8, 36, 3], true),
        };
        let widths = [64, 128, 256, 512].map(|width| if has_bottlenecks { EXPANSION * width } else { width });
        let stages = depths.into_iter().zip(widths).collect();

        Architecture {
            channels: 3,
            stem_width: 64,
            stages,
            has_bottlenecks,
            downsample_in_first_stage: false,
            downsample_in_bottleneck: false,
            names: timm_names,
        }
        .load(weights)
    }

    pub fn of_transformers(config: &Config, weights: &Weights) -> Result<Self> {
        config.choice("hidden_act", Some("relu"), &["relu"])?;
        weights.ensure_prefix("resnet.", &["classifier."])?;
        let depths = config.sizes("depths")?.unwrap_or(vec![3, 4, 6, 3]);
        let widths = config.sizes("hidden_sizes")?.unwrap_or(vec![256, 512, 1024, 2048]);
        config.require(depths.len() == widths.len(), "depths and hidden_sizes differ in length")?;
        let architecture = Architecture {
            channels: config.size("num_channels", Some(3))?,
            stem_width: config.size("embedding_size", Some(64))?,
            stages: depths.into_iter().zip(widths).collect(),
            has_bottlenecks: config.choice("layer_type", Some("bottleneck"), &["basic", "bottleneck"])? == "bottleneck",
            downsample_in_first_stage: config.flag("downsample_in_first_stage", false)?,
            downsample_in_bottleneck: config.flag("downsample_in_bottleneck", false)?,
            names: transformers_names,
        };
        architecture.load(weights)
    }

    pub fn forward(&self, pictures: &Tensor) -> Result<Tensor> {
        let x =
            self.stem.forward(pictures)?.relu()?.max_pool2d(PoolOptions::new([3, 3]).stride([2, 2]).padding([1, 1]))?;
        self.stages.iter().flatten().try_fold(x, |x, block| block.forward(&x))?.mean(Some(&[2, 3]), false)
    }
}

impl Unit {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.norm.forward(&self.conv.forward(x)?)
    }
}

impl Block {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let shortcut = match &self.shortcut {
            Some(unit) => unit.forward(x)?,
            None => x.clone(),
        };
        let first = self.units[0].forward(x)?;
        self.units[1..].iter().try_fold(first, |x, unit| unit.forward(&x.relu()?))?.add(&shortcut)?.relu()
    }
}

impl Architecture {
    fn load(&self, weights: &Weights) -> Result<ResNet> {
        let stem = self.unit(weights, UnitId::Stem, [self.channels, self.stem_width], 7, 2)?;
        let mut stages = Vec::new();
        let mut inputs = self.stem_width;
        for (stage, &(depth, width)) in self.stages.iter().enumerate() {
            let stride = if stage > 0 || self.downsample_in_first_stage { 2 } else { 1 };
            let block = |block: usize| match block {
                0 => self.block(weights, [stage, block], [inputs, width], stride),
                _ => self.block(weights, [stage, block], [width, width], 1),
            };
            stages.push((0..depth).map(block).collect::<Result<_>>()?);
            inputs = width;
        }
        Ok(ResNet { stem, stages, width: inputs })
    }

    fn block(
        &self,
        weights: &Weights,
        [stage, block]: [usize; 2],
        [inputs, outputs]: [usize; 2],
        stride: usize,
    ) -> Result<Block> {
        let unit = |unit, channels, size, stride| {
            self.unit(weights, UnitId::Unit { stage, block, unit }, channels, size, stride)
        };
        let units = if self.has_bottlenecks {
            let middle = outputs / EXPANSION;
            let [early, late] = if self.downsample_in_bottleneck { [stride, 1] } else { [1, stride] };
            vec![
                unit(0, [inputs, middle], 1, early)?,
                unit(1, [middle, middle], 3, late)?,
                unit(2, [middle, outputs], 1, 1)?,
            ]
        } else {
            vec![unit(0, [inputs, outputs], 3, stride)?, unit(1, [outputs, outputs], 3, 1)?]
        };
        let shortcut = if inputs != outputs || stride > 1 {
            Some(self.unit(weights, UnitId::Shortcut { stage, block }, [inputs, outputs], 1, stride)?)
        } else {
            None
        };
        Ok(Block { units, shortcut })
    }

    fn unit(&self, weights: &Weights, id: UnitId, channels: [usize; 2], size: usize, stride: usize) -> Result<Unit> {
        let [conv, norm] = (self.names)(id);
        Ok(Unit { conv: weights.conv2d(&conv, channels, size, stride)?, norm: weights.batch_norm(&norm, channels[1])? })
    }
}
