//! Reading text as editors save it.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use encoding_rs::{CoderResult, Encoding, UTF_8};

/// Read first, so that a large file that is no text is refused quickly.
const HEAD_BYTES: u64 = 4096;

/// [`read_text`] of the file at `path`.
pub fn read_text_file(path: &Path, most_bytes: u64) -> io::Result<String> {
    let file = File::open(path)?;
    let len = file.metadata()?.len();
    expect_within(len, most_bytes)?;
    read_about(file, len as usize, most_bytes)
}

/// The text in `reader`, with `\n` at the ends of its lines. It is UTF-8, or UTF-16 after a byte-order mark. An error about
/// its content is of the kind `InvalidData`, and a lack of memory is an error too. `most_bytes` is a whole number of MiB.
pub fn read_text(reader: impl Read, most_bytes: u64) -> io::Result<String> {
    read_about(reader, 0, most_bytes)
}

fn read_about(mut reader: impl Read, likely_len: usize, most_bytes: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    reader.by_ref().take(HEAD_BYTES).read_to_end(&mut bytes)?;
    expect_no_zeros(&UTF_8.decode(&bytes).0)?;
    bytes.try_reserve_exact(likely_len.saturating_sub(bytes.len())).map_err(|_| no_room(likely_len))?;
    reader.take((most_bytes + 1).saturating_sub(bytes.len() as u64)).read_to_end(&mut bytes)?;
    expect_within(bytes.len() as u64, most_bytes)?;

    let (text, encoding, is_malformed) = decode(&bytes)?;
    expect_no_zeros(&text)?;
    let text = with_line_feeds(text);
    if is_malformed {
        let before = text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default();
        let (line, encoding) = (before.matches('\n').count() + 1, encoding.name());
        let fix = "if it is text in another encoding, save it as UTF-8";
        return Err(io::Error::new(ErrorKind::InvalidData, format!("line {line} is not {encoding} text; {fix}")));
    }
    Ok(text)
}

/// [`Encoding::decode`] from UTF-8 or after a byte-order mark, but a lack of memory is an error.
fn decode(mut bytes: &[u8]) -> io::Result<(String, &'static Encoding, bool)> {
    let (mut decoder, mut text, mut is_malformed) = (UTF_8.new_decoder(), String::new(), false);
    loop {
        // The decoder stops unless there is room for any character.
        let room = bytes.len() + 16;
        text.try_reserve_exact(room).map_err(|_| no_room(text.len() + room))?;
        let (outcome, read, replaced) = decoder.decode_to_string(bytes, &mut text, true);
        (bytes, is_malformed) = (&bytes[read..], is_malformed || replaced);
        if outcome == CoderResult::InputEmpty {
            return Ok((text, decoder.encoding(), is_malformed));
        }
    }
}

/// `text` with `\n` for each `\r\n` or `\r`, in its own memory.
fn with_line_feeds(text: String) -> String {
    let (mut bytes, mut after_return) = (text.into_bytes(), false);
    bytes.retain_mut(|byte| {
        let ends_pair = after_return && *byte == b'\n';
        after_return = *byte == b'\r';
        if after_return {
            *byte = b'\n';
        }
        !ends_pair
    });
    String::from_utf8(bytes).expect("only ASCII has changed")
}

fn expect_no_zeros(text: &str) -> io::Result<()> {
    let cause = "this is not text: it holds zero bytes (UTF-16 needs its byte-order mark)";
    if text.contains('\0') { Err(io::Error::new(ErrorKind::InvalidData, cause)) } else { Ok(()) }
}

fn expect_within(len: u64, most_bytes: u64) -> io::Result<()> {
    if len <= most_bytes {
        return Ok(());
    }
    let (count, unit) =
        if most_bytes.is_multiple_of(1 << 30) { (most_bytes >> 30, "GiB") } else { (most_bytes >> 20, "MiB") };
    let cause = format!("it is longer than {most_bytes} bytes, the limit of {count} {unit}");
    Err(io::Error::new(ErrorKind::InvalidData, cause))
}

fn no_room(bytes: usize) -> io::Error {
    io::Error::new(ErrorKind::OutOfMemory, format!("{bytes} bytes could not be allocated"))
}
