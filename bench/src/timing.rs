//! The method of `peers/timing.py`.

use std::time::Instant;

const WARM_UP_SECONDS: f64 = 0.3;
const WAKE_SECONDS: f64 = 0.02;
const BATCH_SECONDS: f64 = 0.1;
const TURNS: usize = 7;

/// Times a step that has been warmed up.
pub struct Timer {
    estimate: f64,
    /// Stretches all the durations.
    scale: f64,
}

/// The mean time of `calls` calls. Calls may only start their work, so it includes a `wait` for that to end.
fn mean<E>(calls: f64, step: &mut dyn FnMut() -> Result<(), E>, wait: &dyn Fn() -> Result<(), E>) -> Result<f64, E> {
    let start = Instant::now();
    (0..calls as usize).try_for_each(|_| step())?;
    wait()?;
    Ok(start.elapsed().as_secs_f64() / calls)
}

impl Timer {
    /// Gets compilation out of the way, and estimates the seconds that a call takes.
    pub fn new<E>(
        step: &mut dyn FnMut() -> Result<(), E>,
        wait: &dyn Fn() -> Result<(), E>,
        scale: f64,
    ) -> Result<Self, E> {
        mean(2.0, step, wait)?;
        let mut calls = 1.0;
        loop {
            let estimate = mean(calls, step, wait)?;
            if estimate * calls >= scale * WARM_UP_SECONDS / 2.0 {
                return Ok(Self { estimate, scale });
            }
            calls *= 2.0;
        }
    }

    /// The seconds that a call takes in one batch, once the threads have been woken.
    pub fn turn<E>(&self, step: &mut dyn FnMut() -> Result<(), E>, wait: &dyn Fn() -> Result<(), E>) -> Result<f64, E> {
        let calls_in = |seconds: f64| (self.scale * seconds / self.estimate).round();
        mean(calls_in(WAKE_SECONDS), step, wait)?;
        mean(calls_in(BATCH_SECONDS).max(1.0), step, wait)
    }

    /// The median of several turns.
    pub fn median<E>(
        &self,
        step: &mut dyn FnMut() -> Result<(), E>,
        wait: &dyn Fn() -> Result<(), E>,
    ) -> Result<f64, E> {
        let mut turns = (0..TURNS).map(|_| self.turn(step, wait)).collect::<Result<Vec<_>, E>>()?;
        turns.sort_by(f64::total_cmp);
        Ok(turns[TURNS / 2])
    }
}

/// Each contestant's seconds as one line of JSON.
pub fn json<N: std::fmt::Display>(times: &[(N, f64)]) -> String {
    let entries: Vec<_> = times.iter().map(|(name, seconds)| format!(r#""{name}": {seconds:e}"#)).collect();
    format!("{{{}}}", entries.join(", "))
}
