//! The names of a file's tensors, and how their values differ from those in transformers.

use gannet_core::{Dtype, QuantizedMatrix, Result, Tensor};
use gannet_io::Archive;

use crate::config::Config;

pub(super) const TOKENS: &str = "token_embd.weight";
pub(super) const HEAD: &str = "output.weight";
/// How many times as slowly each pair of a head turns.
pub(super) const ROPE_FACTORS: &str = "rope_freqs.weight";

const GEMMA: &str = "gemma3_text";

/// Layers by their names in a file and in transformers. The first that fits counts.
type Table = &'static [[&'static str; 2]];

struct Family {
    backbone: &'static str,
    blocks: &'static str,
    outer: Table,
    inner: &'static [Table],
}

const LLAMA_BLOCK: Table = &[
    ["attn_norm", "input_layernorm"],
    ["attn_q", "self_attn.q_proj"],
    ["attn_k", "self_attn.k_proj"],
    ["attn_v", "self_attn.v_proj"],
    ["attn_q_norm", "self_attn.q_norm"],
    ["attn_k_norm", "self_attn.k_norm"],
    ["attn_output", "self_attn.o_proj"],
    ["ffn_norm", "post_attention_layernorm"],
    ["ffn_gate", "mlp.gate_proj"],
    ["ffn_up", "mlp.up_proj"],
    ["ffn_down", "mlp.down_proj"],
];

const GEMMA_NORMS: Table = &[
    ["post_attention_norm", "post_attention_layernorm"],
    ["ffn_norm", "pre_feedforward_layernorm"],
    ["post_ffw_norm", "post_feedforward_layernorm"],
];

const LLAMA: Family = Family {
    backbone: "model.",
    blocks: "model.layers.",
    outer: &[["token_embd", "model.embed_tokens"], ["output_norm", "model.norm"], ["output", "lm_head"]],
    inner: &[LLAMA_BLOCK],
};

const GPT2: Family = Family {
    backbone: "transformer.",
    blocks: "transformer.h.",
    outer: &[
        ["token_embd", "transformer.wte"],
        ["position_embd", "transformer.wpe"],
        ["output_norm", "transformer.ln_f"],
        ["output", "lm_head"],
    ],
    inner: &[&[
        ["attn_norm", "ln_1"],
        ["attn_qkv", "attn.c_attn"],
        ["attn_output", "attn.c_proj"],
        ["ffn_norm", "ln_2"],
        ["ffn_up", "mlp.c_fc"],
        ["ffn_down", "mlp.c_proj"],
    ]],
};

/// Which way names and values go.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    FromFile,
    IntoFile,
}

fn family(kind: &str) -> Family {
    match kind {
        "gpt2" => GPT2,
        GEMMA => Family { inner: &[GEMMA_NORMS, LLAMA_BLOCK], ..LLAMA },
        _ => LLAMA,
    }
}

/// The other name of a tensor in a model of this `kind`.
pub(super) fn translated(kind: &str, name: &str, direction: Direction) -> Option<String> {
    let family = family(kind);
    // The columns of a `Table`.
    let [from, to] = match direction {
        Direction::FromFile => [0, 1],
        Direction::IntoFile => [1, 0],
    };
    let (layer, part) = name.rsplit_once('.')?;
    let blocks = ["blk.", family.blocks];
    let Some((index, layer)) = layer.strip_prefix(blocks[from]).and_then(|rest| rest.split_once('.')) else {
        return family.outer.iter().find(|pair| pair[from] == layer).map(|pair| format!("{}.{part}", pair[to]));
    };
    let pair = family.inner.iter().copied().flatten().find(|pair| pair[from] == layer)?;
    Some(format!("{}{index}.{}.{part}", blocks[to], pair[to]))
}

/// Changes the tensors of `archive`, which has a file's names, in all but their layout.
pub(super) fn convert(archive: &mut Archive, kind: &str, head_width: usize, direction: Direction) -> Result<()> {
    let is_rotated =
        |name: &str| ["llama", "mistral"].contains(&kind) && (name.contains(".attn_q.") || name.contains(".attn_k."));
    for (name, x) in &mut archive.tensors {
        if is_rotated(name) {
            *x = with_pairs_moved(x, head_width, direction)?;
        }
        if kind == GEMMA && name.ends_with("norm.weight") {
            *x = x.cast(Dtype::F32)?.add_scalar(if direction == Direction::IntoFile { 1.0 } else { -1.0 })?;
        }
    }
    for (_, matrix) in archive.quantized.iter_mut().filter(|(name, _)| is_rotated(name)) {
        *matrix = QuantizedMatrix::from_blocks(
            &with_pairs_moved(&matrix.to_blocks()?, head_width, direction)?,
            matrix.format(),
        )?;
    }
    Ok(())
}

/// A file's Llama rotates neighbouring rows of a head, where transformers' rotates its two halves. A tensor that has no
/// whole heads is left for the loader to refuse.
fn with_pairs_moved(x: &Tensor, head_width: usize, direction: Direction) -> Result<Tensor> {
    let rows = x.shape().first().copied().unwrap_or(1);
    if x.numel() == 0 || !head_width.is_multiple_of(2) || !rows.is_multiple_of(head_width) {
        return Ok(x.clone());
    }
    let [outer, inner] = if direction == Direction::FromFile { [head_width / 2, 2] } else { [2, head_width / 2] };
    x.reshape_to(&[rows / head_width, outer, inner, x.numel() / rows])?.swap_axes(1, 2)?.reshape_to(x.shape())
}

/// A file's weights as transformers has them for a model of this `config`.
pub(super) fn for_transformers(mut archive: Archive, config: &Config) -> Result<Archive> {
    let kind = config.text("model_type")?.unwrap_or_default();
    archive.tensors.remove(ROPE_FACTORS);
    convert(&mut archive, kind, config.size("head_dim", Some(1))?, Direction::FromFile)?;
    if kind == "gpt2" {
        // Its loader takes floats as `[in, out]`.
        for (_, x) in archive.tensors.iter_mut().filter(|(name, x)| name.starts_with("blk.") && x.rank() == 2) {
            *x = x.t()?;
        }
    }
    // The loader refuses what it finds in the backbone and has no place for.
    let backbone = family(kind).backbone;
    archive
        .rename(|name| Some(translated(kind, name, Direction::FromFile).unwrap_or_else(|| format!("{backbone}{name}"))))
}
