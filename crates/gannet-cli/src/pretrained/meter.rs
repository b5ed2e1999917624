//! Progress on standard error: a bar on a terminal, and elsewhere a line now and then.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::output::one_line;

const BETWEEN_LINES: Duration = Duration::from_secs(10);

/// Prints a line on standard error.
pub fn note(line: &str) {
    let _ = writeln!(io::stderr(), "{}", one_line(line));
}

/// Its bar goes when it is dropped.
pub struct Meter {
    bar: ProgressBar,
    /// What was done before it started.
    first: u64,
    started: Instant,
    last_line: Instant,
}

impl Meter {
    pub fn new(total: Option<u64>, first: u64) -> Self {
        let style =
            ProgressStyle::with_template("{bar:24} {eta:>4} {wide_msg}").unwrap_or(ProgressStyle::default_bar());
        let bar = total.map_or_else(ProgressBar::no_length, ProgressBar::new).with_style(style).with_position(first);
        Self {
            bar: bar.with_finish(ProgressFinish::AndClear),
            first,
            started: Instant::now(),
            last_line: Instant::now(),
        }
    }

    pub fn seconds(&self) -> f64 {
        self.started.elapsed().as_secs_f64()
    }

    /// How much is done in a second, if so much is `done` now.
    pub fn rate(&self, done: u64) -> f64 {
        done.saturating_sub(self.first) as f64 / self.seconds()
    }

    pub fn show(&mut self, done: u64, status: impl FnOnce() -> String) {
        if !self.bar.is_hidden() {
            self.bar.set_message(one_line(&status()));
            self.bar.set_position(done);
        } else if self.last_line.elapsed() > BETWEEN_LINES {
            self.last_line = Instant::now();
            note(&status());
        }
    }

    /// Prints a line that stays.
    pub fn note(&mut self, line: &str) {
        self.last_line = Instant::now();
        self.aside(|| note(line));
    }

    /// Runs `print` with the bar out of its way.
    pub fn aside<R>(&self, print: impl FnOnce() -> R) -> R {
        self.bar.suspend(print)
    }
}
