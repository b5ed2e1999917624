//! Pretrained models, their tokenizers and their downloads. This crate is an internal part of `gannet`.
//!
//! The networks are built of `gannet::nn`'s layers. Around them stand what takes text, sound or pictures.

#![forbid(unsafe_code)]

// The derive names its trait by the facade's path.
extern crate self as gannet;

#[macro_use]
mod setters;

mod audio;
mod block;
mod config;
mod decoder;
mod encoder;
mod errors;
mod finetune;
mod generate;
mod gguf;
mod hex;
mod hub;
mod pages;
mod precision;
mod tokenizer;
mod vision;
mod weights;
mod whisper;

use gannet_nn::nn;

pub use audio::Audio;
pub use decoder::Decoder;
pub use encoder::{Embedder, Encoder, Head};
pub use finetune::{DataSummary, FineTuning, FineTuningOptions};
pub use generate::{Batch, Chat, Completion, GenerationOptions, LanguageModel, Piece, Prompt, Stop};
pub use gguf::Quantization;
pub use hub::{Download, Source};
pub use tokenizer::{Encoded, Message, Tokenizer};
pub use vision::ImageModel;
pub use whisper::{Segment, Transcriber, Transcript, TranscriptionOptions, Whisper, WhisperCache};
