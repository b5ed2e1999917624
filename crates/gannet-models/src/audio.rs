//! Sound as Whisper takes it: one channel at 16 kHz.

use std::fs::File;
use std::path::Path;

use gannet_core::{ErrorKind, Result, ensure, error};
use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Async, FixedAsync, Resampler, SincInterpolationParameters, WindowFunction};
use symphonia::core::codecs::audio::well_known::{CODEC_ID_FLAC, CODEC_ID_MP3};
use symphonia::core::errors::Error as DecodeError;
use symphonia::core::formats::TrackType;
use symphonia::core::io::MediaSourceStream;

use crate::errors::{blame, fault, with_op};

/// The rates that can be converted. Below them a short file would take hours, and above them no sound is recorded.
const RATES: std::ops::RangeInclusive<u32> = 1000..=768_000;
/// The samples that are resampled at once.
const CHUNK: usize = 4096;
/// The taps of the resampling filter, for each time that the rate is divided.
const TAPS: usize = 128;

/// A recording, in one channel at [`Self::RATE`].
#[derive(Debug, Clone, PartialEq)]
pub struct Audio {
    samples: Vec<f32>,
}

impl Audio {
    /// The samples in a second.
    pub const RATE: u32 = 16_000;

    /// Reads a WAV, FLAC or MP3 file of any rate, and takes the mean of its channels.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        decode(path.as_ref()).map_err(|error| blame("Audio::read", error))
    }

    /// From the `samples` of one channel, from -1 to 1, of which there are `rate` in a second.
    pub fn from_samples(samples: &[f32], rate: u32) -> Result<Self> {
        let convert = || {
            let mut converter = Converter::new(rate)?;
            samples.chunks(CHUNK).try_for_each(|chunk| converter.push(chunk.iter().copied()))?;
            converter.finish()
        };
        convert().map_err(|error| with_op("Audio::from_samples", error))
    }

    /// Its samples.
    pub fn samples(&self) -> &[f32] {
        &self.samples
    }

    /// How long it is.
    pub fn seconds(&self) -> f64 {
        self.samples.len() as f64 / f64::from(Self::RATE)
    }
}

fn decode(path: &Path) -> Result<Audio> {
    let damaged = |cause: DecodeError| fault(ErrorKind::Format, path, format_args!("it is damaged: {cause}"));
    let unsupported = |cause: &dyn std::fmt::Display| {
        fault(ErrorKind::Format, path, format_args!("it is not sound in WAV (PCM or floats), FLAC or MP3: {cause}"))
    };
    let in_file = |error: gannet_core::Error| fault(error.kind(), path, error.message());
    let file = File::open(path).map_err(|cause| fault(ErrorKind::Io, path, cause))?;
    let stream = MediaSourceStream::new(Box::new(file), Default::default());
    let probed =
        symphonia::default::get_probe().probe(&Default::default(), stream, Default::default(), Default::default());
    let mut format = probed.map_err(|cause| unsupported(&cause))?;
    let track = format.default_track(TrackType::Audio).ok_or_else(|| unsupported(&"it has no track"))?;
    let parameters =
        track.codec_params.as_ref().and_then(|codec| codec.audio()).ok_or_else(|| unsupported(&"it has no codec"))?;
    let mut decoder = symphonia::default::get_codecs()
        .make_audio_decoder(parameters, &Default::default())
        .map_err(|cause| unsupported(&cause))?;
    // An MP3's count may be an estimate.
    let announced = track.num_frames.filter(|_| parameters.codec != CODEC_ID_MP3).unwrap_or(0);
    let is_flac = parameters.codec == CODEC_ID_FLAC;
    let mut stored_bytes = 0;
    let track = track.id;
    let rate = parameters.sample_rate.unwrap_or(0);
    let mut converter = Converter::new(rate).map_err(in_file)?;
    let mut interleaved = Vec::new();
    loop {
        let packet = match format.next_packet() {
            Ok(Some(packet)) if packet.track_id == track => packet,
            Ok(Some(_)) => continue,
            Ok(None) => break,
            // Whether more should have followed is decided below.
            Err(DecodeError::IoError(cause)) if cause.kind() == std::io::ErrorKind::UnexpectedEof => break,
            Err(cause) => return Err(damaged(cause)),
        };
        stored_bytes += packet.data.len() as u64;
        let sound = decoder.decode(&packet).map_err(damaged)?;
        if sound.spec().rate() != rate {
            return Err(fault(ErrorKind::Unsupported, path, "its rate changes on the way"));
        }
        let channels = sound.spec().channels().count().max(1);
        interleaved.resize(sound.samples_interleaved(), 0f32);
        sound.copy_to_slice_interleaved(&mut interleaved);
        converter
            .push(interleaved.chunks(channels).map(|frame| frame.iter().sum::<f32>() / channels as f32))
            .map_err(in_file)?;
    }
    if converter.received == 0 {
        return Err(fault(ErrorKind::Format, path, "it has no samples, or its recorder did not write their number"));
    }
    let is_open_ended = !is_flac && is_placeholder(announced.saturating_mul(stored_bytes / converter.received));
    if converter.received < announced && !is_open_ended {
        return Err(fault(ErrorKind::Format, path, "it is cut short or damaged, and has fewer samples than it says"));
    }
    converter.finish().map_err(in_file)
}

/// Whether these are the `bytes` that a WAV announces when it is written to a pipe: about the most that 31 or 32 bits hold.
fn is_placeholder(bytes: u64) -> bool {
    matches!(bytes, 0x7fff_0000..=0x8000_0000 | 0xffff_0000..)
}

/// Brings samples to [`Audio::RATE`] as they come, so that only the result is held.
struct Converter {
    rate: u32,
    resampler: Option<Async<f32>>,
    pending: Vec<f32>,
    received: u64,
    converted: Vec<f32>,
}

const OP: &str = "resample";

impl Converter {
    fn new(rate: u32) -> Result<Self> {
        ensure!(RATES.contains(&rate), Unsupported, OP, "its rate of {rate} Hz is not within {RATES:?}");
        let filter = SincInterpolationParameters::new(
            TAPS * rate.div_ceil(Audio::RATE) as usize,
            WindowFunction::BlackmanHarris2,
        );
        let resampler = if rate == Audio::RATE {
            None
        } else {
            let ratio = f64::from(Audio::RATE) / f64::from(rate);
            let resampler = Async::new_sinc(ratio, 1.0, &filter, CHUNK, 1, FixedAsync::Input);
            Some(resampler.map_err(|cause| error!(Domain, OP, "{cause}"))?)
        };
        Ok(Self { rate, resampler, pending: Vec::new(), received: 0, converted: Vec::new() })
    }

    fn push(&mut self, samples: impl ExactSizeIterator<Item = f32>) -> Result<()> {
        self.received += samples.len() as u64;
        self.pending.extend(samples);
        while self.pending.len() >= CHUNK {
            self.convert_chunk()?;
        }
        Ok(())
    }

    fn convert_chunk(&mut self) -> Result<()> {
        let chunk: Vec<_> = self.pending.drain(..CHUNK).collect();
        ensure!(
            chunk.iter().all(|sample| sample.is_finite()),
            Domain,
            OP,
            "it has a sample that is not a finite number"
        );
        let converted = match &mut self.resampler {
            Some(resampler) => {
                let input =
                    InterleavedSlice::new(&chunk[..], 1, CHUNK).map_err(|cause| error!(Domain, OP, "{cause}"))?;
                resampler.process(&input, None).map_err(|cause| error!(Domain, OP, "{cause}"))?.take_data()
            }
            None => chunk,
        };
        ensure!(
            self.converted.try_reserve(converted.len()).is_ok(),
            OutOfMemory,
            OP,
            "there is no memory for its samples"
        );
        self.converted.extend(converted);
        Ok(())
    }

    fn finish(mut self) -> Result<Audio> {
        let len = (self.received * u64::from(Audio::RATE)).div_ceil(self.rate.into()) as usize;
        let delay = self.resampler.as_ref().map_or(0, Resampler::output_delay);
        // Silence pushes the last samples through the filter.
        while self.converted.len() < delay + len {
            self.pending.resize(CHUNK, 0.0);
            self.convert_chunk()?;
        }
        self.converted.truncate(delay + len);
        self.converted.drain(..delay);
        Ok(Audio { samples: self.converted })
    }
}
