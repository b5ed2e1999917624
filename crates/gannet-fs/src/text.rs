//! Reading text as editors save it.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use encoding_rs::{DecoderResult, UTF_8};

/// [`read_text`] of the file at `path`.
pub fn read_text_file(path: &Path, max_bytes: u64) -> io::Result<String> {
    let file = File::open(path)?;
    expect_within(file.metadata()?.len(), max_bytes)?;
    read_text(file, max_bytes)
}

/// The text in `reader`, with `\n` at the ends of its lines. It is UTF-8, or UTF-16 after a byte-order mark. An error about
/// its content is of the kind `InvalidData`, and a lack of memory is an error too. `max_bytes` is a whole number of MiB.
pub fn read_text(reader: impl Read, max_bytes: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    reader.take(max_bytes + 1).read_to_end(&mut bytes)?;
    expect_within(bytes.len() as u64, max_bytes)?;

    let mut decoder = UTF_8.new_decoder();
    let mut text = String::new();
    text.try_reserve_exact(decoder.max_utf8_buffer_length_without_replacement(bytes.len()).unwrap_or(usize::MAX))?;
    let (outcome, _) = decoder.decode_to_string_without_replacement(&bytes, &mut text, true);
    drop(bytes);

    let text = with_line_feeds(&text)?;
    if outcome != DecoderResult::InputEmpty {
        let line = text.matches('\n').count() + 1;
        return Err(invalid(format!("line {line} is not {} text; save it as UTF-8", decoder.encoding().name())));
    }
    if text.contains('\0') {
        return Err(invalid("this is not text: it holds zero bytes (UTF-16 needs its byte-order mark)".into()));
    }
    Ok(text)
}

/// `text` with `\n` for each `\r\n` or `\r`.
fn with_line_feeds(text: &str) -> io::Result<String> {
    let mut result = String::new();
    result.try_reserve_exact(text.len())?;
    for (index, part) in text.split('\r').enumerate() {
        if index > 0 && !part.starts_with('\n') {
            result.push('\n');
        }
        result.push_str(part);
    }
    Ok(result)
}

fn expect_within(len: u64, max_bytes: u64) -> io::Result<()> {
    if len <= max_bytes {
        return Ok(());
    }
    let mebibytes = max_bytes >> 20;
    let limit =
        if mebibytes.is_multiple_of(1024) { format!("{} GiB", mebibytes / 1024) } else { format!("{mebibytes} MiB") };
    Err(invalid(format!("it is longer than {max_bytes} bytes, the limit of {limit}")))
}

fn invalid(cause: String) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_and_line_ends_make_no_difference() -> io::Result<()> {
        let text = "\u{feff}é\r\n日\r\r\n\n𝄞\r";
        let little: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<_> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [text.as_bytes(), &text.as_bytes()[3..], &little, &big] {
            assert_eq!(read_text(bytes, 1 << 20)?, "é\n日\n\n\n𝄞\n");
        }
        // A replacement character that the text itself has is not where it goes wrong.
        let refusal = read_text(&b"\xef\xbf\xbd\rtwo\r\ncaf\xe9"[..], 1 << 20).unwrap_err();
        assert!(refusal.to_string().contains("line 3 is not UTF-8"), "{refusal}");
        Ok(())
    }
}
