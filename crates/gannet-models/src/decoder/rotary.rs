//! Reading the settings of rotary positions.

use gannet_core::Result;
use gannet_core::ops::fused::{RopeOptions, RopeScaling};
use serde_json::json;

use crate::config::Config;

/// For a model of so many `positions` whose layers are all alike.
pub(super) fn of(config: &Config, positions: usize) -> Result<RopeOptions> {
    // `rope_scaling` is the older name. It overrules the newer one, unless it is empty.
    let scaling = config.part("rope_scaling")?.filter(|scaling| scaling.keys().next().is_some());
    let rope = scaling.or(config.part("rope_parameters")?).unwrap_or_else(|| config.nested(&json!({})));
    rope.refuse_other_than(&json!({"full_attention": null, "sliding_attention": null}))?;
    read(config, &rope, config.number("rope_theta", Some(10_000.0))?, positions)
}

/// For Gemma 3's layers that see all tokens, and for those with a sliding window.
pub(super) fn of_gemma(config: &Config, positions: usize) -> Result<[RopeOptions; 2]> {
    let by_kind = config.part("rope_parameters")?.unwrap_or_else(|| config.nested(&json!({})));
    let part = |kind: &str| Result::<_>::Ok(by_kind.part(kind)?.map_or(json!({}), |part| part.object().clone()));
    let mut full = part("full_attention")?;
    let sliding = part("sliding_attention")?;
    if let Some(scaling) = config.part("rope_scaling")? {
        for key in scaling.keys() {
            full[key] = scaling.object()[key].clone();
        }
    }
    Ok([
        read(config, &config.nested(&full), config.number("rope_theta", Some(1e6))?, positions)?,
        read(config, &config.nested(&sliding), config.number("rope_local_base_freq", Some(1e4))?, positions)?,
    ])
}

fn read(config: &Config, rope: &Config, default_base: f64, positions: usize) -> Result<RopeOptions> {
    [config, rope].iter().try_for_each(|part| part.refuse_other_than(&json!({"partial_rotary_factor": 1})))?;
    let key = "original_max_position_embeddings";
    let context = config.size(key, Some(rope.size(key, Some(positions))?))?;
    let number = |key| rope.number(key, None);
    let key = if rope.value("rope_type").is_some() { "rope_type" } else { "type" };
    let scaling = match rope.choice(key, Some("default"), &["default", "linear", "dynamic", "llama3", "yarn"])? {
        "default" => RopeScaling::None,
        "linear" => RopeScaling::Linear { factor: number("factor")? },
        "dynamic" => RopeScaling::Dynamic { factor: number("factor")?, context: positions },
        "llama3" => {
            let turns = [number("low_freq_factor")?, number("high_freq_factor")?];
            RopeScaling::Llama3 { factor: number("factor")?, context, turns }
        }
        _ => yarn(rope, context, positions)?,
    };
    Ok(RopeOptions::default().base(rope.number("rope_theta", Some(default_base))?).scaling(scaling))
}

fn yarn(rope: &Config, context: usize, positions: usize) -> Result<RopeScaling> {
    let factor = rope.number("factor", Some(positions as f64 / context as f64))?;
    // The attention factor of the YaRN paper (Peng and others, 2023).
    let gain_at = |slope: f64| 1.0 + 0.1 * slope * factor.max(1.0).ln();
    let default_gain = match (rope.unless_zero("mscale")?, rope.unless_zero("mscale_all_dim")?) {
        (Some(own), Some(all)) => gain_at(own) / gain_at(all),
        _ => gain_at(1.0),
    };
    Ok(RopeScaling::Yarn {
        factor,
        context,
        turns: [rope.unless_zero("beta_slow")?.unwrap_or(1.0), rope.unless_zero("beta_fast")?.unwrap_or(32.0)],
        whole_pairs: rope.flag("truncate", true)?,
        gain: rope.number("attention_factor", Some(default_gain))?,
    })
}
