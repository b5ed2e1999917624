//! Reading text as editors save it.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

/// [`read_text`] of the file at `path`.
pub fn read_text_file(path: &Path, most_bytes: u64) -> io::Result<String> {
    let file = File::open(path)?;
    if file.metadata()?.len() > most_bytes {
        return Err(too_long(most_bytes));
    }
    read_text(file, most_bytes)
}

/// The text in `reader`, with `\n` at the ends of its lines. It is UTF-8, or UTF-16 after a byte-order mark. An error about
/// its content is of the kind `InvalidData`.
pub fn read_text(reader: impl Read, most_bytes: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    reader.take(most_bytes + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > most_bytes {
        return Err(too_long(most_bytes));
    }
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let Some(flaw) = text.find(|c| c == '\0' || (is_malformed && c == char::REPLACEMENT_CHARACTER)) else {
        return Ok(text);
    };
    let (line, encoding) = (text[..flaw].matches('\n').count() + 1, encoding.name());
    let cause = format!("line {line} is not {encoding} text; if it is text in another encoding, save it as UTF-8");
    Err(io::Error::new(ErrorKind::InvalidData, cause))
}

fn too_long(most_bytes: u64) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("it is longer than {most_bytes} bytes"))
}
