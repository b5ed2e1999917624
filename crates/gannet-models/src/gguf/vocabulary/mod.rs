//! The tokenizer in a file's notes: byte-level pairs with their merges, or SentencePiece's pieces with their scores.

mod read;
mod write;

pub(super) use write::describe;

const MODEL: &str = "tokenizer.ggml.model";
const SPLITTING: &str = "tokenizer.ggml.pre";
const TOKENS: &str = "tokenizer.ggml.tokens";
const TYPES: &str = "tokenizer.ggml.token_type";
const SCORES: &str = "tokenizer.ggml.scores";
const MERGES: &str = "tokenizer.ggml.merges";
const ADDS_START: &str = "tokenizer.ggml.add_bos_token";
const ADDS_END: &str = "tokenizer.ggml.add_eos_token";
const ADDS_SPACE: &str = "tokenizer.ggml.add_space_prefix";
const TEMPLATE: &str = "tokenizer.chat_template";

/// The types of tokens.
const NORMAL: i64 = 1;
const UNKNOWN: i64 = 2;
const CONTROL: i64 = 3;
const USER_DEFINED: i64 = 4;
const UNUSED: i64 = 5;
const BYTE: i64 = 6;

/// Each role of a special token in a file and in transformers.
const ROLES: [[&str; 2]; 4] =
    [["bos", "bos_token"], ["eos", "eos_token"], ["unknown", "unk_token"], ["padding", "pad_token"]];
/// The roles of the tokens that end a text.
const ENDS: [&str; 3] = ["eos", "eot", "eom"];

fn key_of(role: &str) -> String {
    format!("tokenizer.ggml.{role}_token_id")
}

/// How a byte-level tokenizer cuts a text into words.
struct Splitting {
    names: &'static [&'static str],
    /// Each cuts the pieces of those before it.
    patterns: &'static [&'static str],
    /// Whether a word that is a token is taken without merging, and a text starts with a token unless the file says not.
    is_like_llama3: bool,
}

const GPT2_WORDS: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const DIGIT: &str = r"\p{N}";
const LLAMA3_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2_WORDS: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN_WORDS: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|",
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

const SPLITTINGS: &[Splitting] = &[
    Splitting { names: &["gpt-2", "phi-2", "mpt", "olmo"], patterns: &[GPT2_WORDS], is_like_llama3: false },
    Splitting {
        names: &["smollm", "starcoder", "refact", "command-r"],
        patterns: &[DIGIT, GPT2_WORDS],
        is_like_llama3: false,
    },
    Splitting {
        names: &["llama-bpe", "llama3", "llama-v3", "falcon3"],
        patterns: &[LLAMA3_WORDS],
        is_like_llama3: true,
    },
    Splitting { names: &["smaug-bpe", "dbrx"], patterns: &[LLAMA3_WORDS], is_like_llama3: false },
    Splitting { names: &["qwen2", "deepseek-r1-qwen", "stablelm2"], patterns: &[QWEN2_WORDS], is_like_llama3: false },
    Splitting { names: &["tekken", "pixtral"], patterns: &[TEKKEN_WORDS], is_like_llama3: true },
];
