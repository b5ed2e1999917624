//! Text from a pipe.

use std::io::{self, IsTerminal};

use anyhow::{Context, Result};

/// No model's context holds a prompt of this size.
const MAX_BYTES: u64 = 16 << 20;

/// All of standard input without its last line end, unless that is a terminal.
pub fn piped_text() -> Result<Option<String>> {
    if io::stdin().is_terminal() {
        return Ok(None);
    }
    let text = gannet_fs::read_text(io::stdin(), MAX_BYTES).context("standard input")?;
    Ok(Some(text.strip_suffix('\n').unwrap_or(&text).into()))
}
