//! The method of `peers/timing.py`.

use std::time::Instant;

const WARM_UP_SECONDS: f64 = 0.3;
const BATCH_SECONDS: f64 = 0.1;
const BATCHES: usize = 7;

/// The median over batches of the mean time of one call, after warm-up. `scale` stretches all the durations.
pub fn seconds_per_call<E>(step: impl FnMut() -> Result<(), E>, scale: f64) -> Result<f64, E> {
    seconds_per_queued_call(step, || Ok(()), scale)
}

/// [`seconds_per_call`] for calls that only start their work. Each batch's time includes a `wait` for it to end.
pub fn seconds_per_queued_call<E>(
    mut step: impl FnMut() -> Result<(), E>,
    wait: impl Fn() -> Result<(), E>,
    scale: f64,
) -> Result<f64, E> {
    (0..3).try_for_each(|_| step())?;
    wait()?;
    let (mut calls, start) = (0.0, Instant::now());
    while start.elapsed().as_secs_f64() < WARM_UP_SECONDS * scale {
        step()?;
        calls += 1.0;
    }
    wait()?;
    let per_batch = (calls * BATCH_SECONDS * scale / start.elapsed().as_secs_f64()).round().max(1.0);
    let mut means = [0.0; BATCHES];
    for mean in &mut means {
        let start = Instant::now();
        (0..per_batch as usize).try_for_each(|_| step())?;
        wait()?;
        *mean = start.elapsed().as_secs_f64() / per_batch;
    }
    means.sort_by(f64::total_cmp);
    Ok(means[BATCHES / 2])
}
