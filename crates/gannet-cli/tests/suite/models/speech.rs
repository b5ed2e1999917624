//! Reading sound, and transcribing it.

use std::f32::consts::TAU;

use gannet::Result;
use gannet::models::{Audio, Transcriber, TranscriptionOptions};
use serde_json::json;

use crate::Folder;

/// Half a second of 440 Hz.
fn tone(rate: u32) -> Vec<f32> {
    (0..rate / 2).map(|at| 0.5 * (TAU * 440.0 * at as f32 / rate as f32).sin()).collect()
}

/// 16-bit sound in two channels, of which the second is silent.
fn wav(samples: &[f32], rate: u32) -> Vec<u8> {
    let data: Vec<u8> =
        samples.iter().flat_map(|sample| [(sample * 32768.0) as i16, 0]).flat_map(i16::to_le_bytes).collect();
    let [len, bytes_per_second] = [data.len() as u32, 4 * rate];
    let format = [&[1, 0, 2, 0][..], &rate.to_le_bytes(), &bytes_per_second.to_le_bytes(), &[4, 0, 16, 0]].concat();
    [&b"RIFF"[..], &(36 + len).to_le_bytes(), b"WAVEfmt \x10\0\0\0", &format, b"data", &len.to_le_bytes(), &data]
        .concat()
}

/// The largest difference from `gain` times the tone, away from the ends.
fn error(audio: &Audio, gain: f32) -> f32 {
    let pairs = audio.samples().iter().zip(tone(Audio::RATE)).take(7000).skip(1000);
    pairs.map(|(found, expected)| (found - gain * expected).abs()).fold(0.0, f32::max)
}

#[test]
fn any_rate_and_format_gives_the_same_sound() -> Result<()> {
    let folder = Folder::new();
    for rate in [8000, 16_000, 22_050, 44_102, 96_000] {
        folder.write("tone", wav(&tone(rate), rate));
        let audio = Audio::read(folder.at("tone"))?;
        // A resampler may be up to a sample late, which is 0.04 of this tone.
        assert!(audio.samples().len() == 8000 && error(&audio, 0.5) < 0.05, "{rate}: {}", error(&audio, 0.5));
    }
    // These are the tone at 16 kHz, as `flac` and `lame` encode it.
    for (bytes, tolerance) in [(&include_bytes!("tone.flac")[..], 1e-4), (include_bytes!("tone.mp3"), 0.06)] {
        folder.write("tone", bytes);
        let audio = Audio::read(folder.at("tone"))?;
        assert!(audio.samples().len() == 8000 && error(&audio, 1.0) < tolerance, "{}", error(&audio, 1.0));
    }
    // What the lower rate cannot hold is filtered out, and does not fold back.
    let whistle: Vec<_> = (0..48_000).map(|at| (TAU * (at % 4) as f32 / 4.0).sin()).collect();
    assert!(error(&Audio::from_samples(&whistle, 48_000)?, 0.0) < 1e-3);
    assert!(Audio::from_samples(&[0.0], 999).is_err() && Audio::from_samples(&[f32::NAN], 16_000).is_err());
    Ok(())
}

#[test]
fn a_wav_that_lacks_samples_is_refused_unless_it_went_through_a_pipe() -> Result<()> {
    let (folder, whole) = (Folder::new(), wav(&tone(16_000), 16_000));
    let read = |bytes: &[u8]| {
        folder.write("tone", bytes);
        Audio::read(folder.at("tone"))
    };
    let announcing = |len: u32| {
        let mut bytes = whole.clone();
        bytes[4..8].copy_from_slice(&len.saturating_add(36).to_le_bytes());
        bytes[40..44].copy_from_slice(&len.to_le_bytes());
        bytes
    };
    assert!(read(&whole[..20_000]).unwrap_err().message().contains("cut short"));
    assert!(read(&announcing(0)).unwrap_err().message().contains("no samples"));
    for placeholder in [0x7fff_f000, 0x8000_0000, u32::MAX] {
        assert_eq!(read(&announcing(placeholder))?, read(&whole)?, "{placeholder:#x}");
    }
    Ok(())
}

/// A Whisper that hears half a second at once, and knows two languages.
fn with_whisper() -> Folder {
    let folder = Folder::with_model("whisper");
    let settings = json!({
        "decoder_start_token_id": 1, "eos_token_id": 259, "no_timestamps_token_id": 264, "max_initial_timestamp_index": 1,
        "lang_to_id": {"<|en|>": 260, "<|de|>": 261}, "task_to_id": {"transcribe": 262, "translate": 263},
        "suppress_tokens": [0, 1, 2, 260, 261, 262, 263],
    });
    folder.write_json("model/generation_config.json", settings);
    folder
}

#[test]
fn a_long_recording_is_heard_to_its_end() -> Result<()> {
    let transcriber = Transcriber::load(with_whisper().model())?;
    let (audio, options) = (Audio::from_samples(&tone(16_000).repeat(5), 16_000)?, TranscriptionOptions::default());
    let segments = transcriber.transcribe(&audio, &options)?.segments;
    assert!(segments.windows(2).all(|pair| pair[0].start < pair[1].start), "{segments:?}");
    assert!(segments.last().is_some_and(|last| last.end > 2.0 && last.end <= 2.5), "{segments:?}");
    assert_eq!(transcriber.transcribe(&Audio::from_samples(&[], 8000)?, &options)?.text, "");
    assert_eq!(transcriber.transcribe(&audio, &options.clone().language("DE"))?.language, "de");
    assert!(transcriber.transcribe(&audio, &options.language("xx")).unwrap_err().message().contains("\"xx\""));
    Ok(())
}

#[test]
fn the_command_prints_segments_and_names_a_file_that_is_no_sound() {
    let folder = with_whisper();
    folder.write("tone.wav", wav(&tone(8000), 8000));
    let [text, notes] = folder.pipe("transcribe model tone.wav --timestamps", "");
    assert!(text.starts_with("[00:00:00.0") && notes.contains("times real time"), "{text}{notes}");
    folder.write("page.mp3", "<html>Not found</html>");
    folder.refuses("transcribe model page.mp3", "page.mp3: it is not sound");
    folder.write("cut.flac", &include_bytes!("tone.flac")[..3000]);
    folder.refuses("transcribe model cut.flac", "cut.flac: it is cut short");
}
