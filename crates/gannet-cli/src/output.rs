//! Printing that returns an error, where `println!` panics, when the reader has gone.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};

/// Prints a line on standard output.
macro_rules! say {
    ($($line:tt)*) => { $crate::output::print(&(format!($($line)*) + "\n")) };
}

static SILENT: AtomicBool = AtomicBool::new(false);

/// Drops all that is printed on standard output from now on.
pub fn silence() {
    SILENT.store(true, Ordering::Relaxed);
}

/// Writes `text` to standard output at once.
pub fn print(text: &str) -> Result<()> {
    if SILENT.load(Ordering::Relaxed) {
        return Ok(());
    }
    let mut out = io::stdout().lock();
    out.write_all(text.as_bytes()).and_then(|()| out.flush()).context("cannot write to standard output")
}

/// Prints `message` as one line on standard error.
pub fn complain(message: &str) {
    let _ = writeln!(io::stderr(), "gannet: {}", one_line(message));
}

/// [`printable`], with line breaks spelled out too.
pub fn one_line(text: &str) -> String {
    printable(text).replace('\n', "\\n")
}

/// `text` with the control characters that could steer a terminal spelled out.
pub fn printable(text: &str) -> String {
    let spell = |c: char| if c.is_control() && !"\n\t".contains(c) { c.escape_default().to_string() } else { c.into() };
    text.chars().map(spell).collect()
}

/// Whether the reader of standard output has gone, as `head` does.
pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
