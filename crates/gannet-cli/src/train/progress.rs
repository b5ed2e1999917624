//! Showing how the training goes: a bar on a terminal and plain lines elsewhere, then a plot of the loss.

use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

/// Plain lines in a whole run, unless that would leave longer gaps than this.
const LINES: u64 = 20;
const LONGEST_SILENCE: Duration = Duration::from_secs(30);
const PLOT_COLUMNS: u64 = 60;
const PLOT_ROWS: usize = 10;

pub struct Progress {
    /// Hidden if standard output is no terminal.
    bar: ProgressBar,
    first: u64,
    done: u64,
    steps: u64,
    tokens: f64,
    /// An average over about the last ten steps.
    recent_loss: f64,
    started: Instant,
    last_line: Instant,
    /// The sum and number of the losses in each column of the plot.
    columns: Vec<(f64, f64)>,
}

impl Progress {
    /// `mpirun` gives the ranks that it has `launched` a terminal even if its own output is a file.
    pub fn new(done: u64, steps: u64, launched: bool) -> Self {
        let style =
            ProgressStyle::with_template("{wide_bar} {pos}/{len}  {msg}").unwrap_or(ProgressStyle::default_bar());
        let target = if launched { ProgressDrawTarget::hidden() } else { ProgressDrawTarget::stdout_with_hz(10) };
        let bar = ProgressBar::with_draw_target(Some(steps), target);
        let bar = bar.with_style(style).with_position(done);
        let now = Instant::now();
        let columns = vec![(0.0, 0.0); (steps - done).min(PLOT_COLUMNS) as usize];
        Self { bar, first: done, done, steps, tokens: 0.0, recent_loss: 0.0, started: now, last_line: now, columns }
    }

    /// Notes one more step.
    pub fn record(&mut self, loss: f32, tokens: usize) -> Result<()> {
        let column = (self.done - self.first) * self.columns.len() as u64 / (self.steps - self.first);
        let column = &mut self.columns[column as usize];
        *column = (column.0 + f64::from(loss), column.1 + 1.0);
        (self.done, self.tokens) = (self.done + 1, self.tokens + tokens as f64);
        let taken = (self.done - self.first) as f64;
        let seconds = self.started.elapsed().as_secs_f64();
        self.recent_loss += (f64::from(loss) - self.recent_loss) / taken.min(10.0);

        let left = clock(seconds / taken * (self.steps - self.done) as f64);
        let status = format!("loss {:.4}  {:.0} tokens/s  {left} left", self.recent_loss, self.tokens / seconds);
        if !self.bar.is_hidden() {
            self.bar.set_message(status);
            self.bar.set_position(self.done);
        } else if taken == 1.0
            || self.done == self.steps
            || self.done.is_multiple_of(self.steps.div_ceil(LINES))
            || self.last_line.elapsed() > LONGEST_SILENCE
        {
            self.last_line = Instant::now();
            say!("step {}/{}  {status}", self.done, self.steps)?;
        }
        Ok(())
    }

    /// Replaces the bar by the plot and the totals.
    pub fn finish(self) -> Result<()> {
        self.bar.finish_and_clear();
        let losses: Vec<_> = self.columns.iter().map(|(sum, count)| sum / count).collect();
        if losses.len() > 1 {
            let first = format!("step {}", self.first + 1);
            let last = self.steps;
            let gap = losses.len().saturating_sub(first.len() + 1);
            say!("\n   loss\n{}{:9}{first} {last:>gap$}\n", plot(&losses), "")?;
        }
        let taken = self.done - self.first;
        let seconds = self.started.elapsed().as_secs_f64();
        if taken == 0 { Ok(()) } else { say!("{taken} steps in {seconds:.1} s, {:.0} tokens/s", self.tokens / seconds) }
    }
}

fn clock(seconds: f64) -> String {
    match seconds.round() as u64 {
        seconds @ ..3600 => format!("{}:{:02}", seconds / 60, seconds % 60),
        seconds => format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60),
    }
}

fn plot(losses: &[f64]) -> String {
    let (low, high) = losses.iter().fold((f64::MAX, f64::MIN), |(low, high), &loss| (low.min(loss), high.max(loss)));
    let row_height = (high - low).max(1e-9) / (PLOT_ROWS - 1) as f64;
    let row = |row: usize| {
        let mark = |loss: &f64| if ((loss - low) / row_height).round() as usize == row { '*' } else { ' ' };
        format!("{:7.3} |{}\n", low + row_height * row as f64, losses.iter().map(mark).collect::<String>().trim_end())
    };
    (0..PLOT_ROWS).rev().map(row).collect::<String>() + &format!("{:8}+{}\n", "", "-".repeat(losses.len()))
}
