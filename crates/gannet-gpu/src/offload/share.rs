//! The rule by which a product is shared out.

/// The seconds that a worker takes for a share of a product.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Cost {
    /// Whatever the share.
    pub(super) fixed: f64,
    /// For each row.
    pub(super) per_row: f64,
}

/// The least part of the time that offloading has to save, as the estimates are rough.
const LEAST_SAVING: f64 = 0.1;

/// The rows for each of `gpus` with which they and the CPU, which has the rest, finish at about the same time.
pub(super) fn shares(rows: usize, cpu_per_row: f64, gpus: &[Cost]) -> Vec<usize> {
    let mut soonest: Vec<_> = gpus.iter().collect();
    soonest.sort_by(|a, b| a.fixed.total_cmp(&b.fixed));
    let alone = rows as f64 * cpu_per_row;
    // By `finish`, a worker does `(finish - fixed) / per_row` rows.
    let mut work = rows as f64;
    let mut rate = 1.0 / cpu_per_row;
    let mut finish = alone;
    for gpu in soonest {
        if gpu.fixed < finish {
            (work, rate) = (work + gpu.fixed / gpu.per_row, rate + 1.0 / gpu.per_row);
            finish = work / rate;
        }
    }
    let most = if finish < alone * (1.0 - LEAST_SAVING) { rows } else { 0 };
    // The running total is rounded, so that roundings do not add up to rows for a slow CPU.
    let (mut exact, mut dealt) = (0.0, 0);
    let share = |gpu: &Cost| {
        exact += ((finish - gpu.fixed) / gpu.per_row).max(0.0);
        let before = std::mem::replace(&mut dealt, (exact.round() as usize).min(most));
        dealt - before
    };
    gpus.iter().map(share).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cost(fixed: f64, per_row: f64) -> Cost {
        Cost { fixed, per_row }
    }

    #[test]
    fn shares_follow_speed() {
        assert_eq!(shares(1000, 1.0, &[cost(0.0, 1.0)]), [500]);
        assert_eq!(shares(1000, 6.0, &[cost(0.0, 1.0), cost(0.0, 2.0)]), [600, 300]);
        assert_eq!(shares(3, 1e9, &[cost(0.0, 1.0), cost(0.0, 1.0)]), [1, 2]);
        assert_eq!(shares(1000, 1.0, &[]), []);
    }

    #[test]
    fn transfers_shrink_a_share_or_rule_a_gpu_out() {
        assert_eq!(shares(1000, 1.0, &[cost(200.0, 1.0)]), [400]);
        assert_eq!(shares(1000, 1.0, &[cost(600.0, 0.001), cost(0.0, 1.0)]), [0, 500]);
        assert_eq!(shares(1000, 1.0, &[cost(1000.0, 0.001)]), [0]);
    }

    #[test]
    fn a_slight_gain_is_not_taken() {
        assert_eq!(shares(1000, 1.0, &[cost(0.0, 19.0)]), [0]);
        assert_eq!(shares(1000, 1.0, &[cost(0.0, 4.0)]), [200]);
    }
}
