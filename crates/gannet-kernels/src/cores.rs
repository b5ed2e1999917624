//! How many threads are worth running.

/// Up to this many, a core's second thread and a slow core give more than handing work to them costs.
const FEW: usize = 4;

/// The fast cores that the process may use, each counted once.
pub(crate) fn worth_using() -> usize {
    // This count already respects affinity masks and container quotas.
    let threads = std::thread::available_parallelism().map_or(1, std::num::NonZero::get);
    if threads <= FEW { threads } else { fast_cores().map_or(threads, |cores| cores.clamp(FEW, threads)) }
}

#[cfg(target_os = "linux")]
fn fast_cores() -> Option<usize> {
    fast_cores_in(&|path| std::fs::read_to_string(path).ok())
}

#[cfg(any(target_os = "linux", test))]
fn fast_cores_in(read: &dyn Fn(&str) -> Option<String>) -> Option<usize> {
    let status = read("/proc/self/status")?;
    let mut allowed = numbers(status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?)?;
    let of_cpu = |cpu: usize, file: &str| read(&format!("/sys/devices/system/cpu/cpu{cpu}/{file}"));
    // Intel lists its efficiency cores, and Arm gives them a lower capacity.
    let atoms = read("/sys/devices/cpu_atom/cpus").and_then(|list| numbers(&list)).unwrap_or_default();
    let capacity = |cpu: usize| of_cpu(cpu, "cpu_capacity").and_then(|text| text.trim().parse().ok()).unwrap_or(0usize);
    let speed = |cpu: usize| (!atoms.contains(&cpu), capacity(cpu));
    let (is_any_fast, most) = allowed.iter().map(|&cpu| speed(cpu)).max()?;
    allowed.retain(|&cpu| atoms.contains(&cpu) != is_any_fast && 2 * capacity(cpu) >= most);
    let cores = allowed.iter().filter_map(|&cpu| of_cpu(cpu, "topology/thread_siblings_list"));
    Some(cores.collect::<std::collections::BTreeSet<_>>().len()).filter(|&cores| cores > 0)
}

/// Those in a list such as `0-3,8`.
#[cfg(any(target_os = "linux", test))]
fn numbers(list: &str) -> Option<Vec<usize>> {
    let mut numbers = Vec::new();
    for range in list.trim().split_terminator(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        numbers.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
    }
    Some(numbers)
}

#[cfg(target_os = "macos")]
fn fast_cores() -> Option<usize> {
    let mut cores = 0i32;
    let mut size = size_of::<i32>();
    let name = c"hw.perflevel0.physicalcpu".as_ptr();
    // SAFETY: the name ends in a zero, and `size` bytes are writable at `cores`.
    let status = unsafe { libc::sysctlbyname(name, (&raw mut cores).cast(), &mut size, std::ptr::null_mut(), 0) };
    usize::try_from(cores).ok().filter(|_| status == 0)
}

#[cfg(not(any(target_os = "linux", target_os = "macos")))]
fn fast_cores() -> Option<usize> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Threads 0 to 11 are six cores, and 12 to 19 are a core each.
    fn counted(allowed: &str, atoms: Option<&str>, slow_capacity: Option<&str>) -> Option<usize> {
        fast_cores_in(&|path| {
            let Some((cpu, file)) =
                path.strip_prefix("/sys/devices/system/cpu/cpu").and_then(|rest| rest.split_once('/'))
            else {
                let status = format!("Name:\tx\nCpus_allowed_list:\t{allowed}\n");
                return if path.ends_with("status") { Some(status) } else { atoms.map(String::from) };
            };
            match (file, cpu.parse::<usize>().unwrap()) {
                ("cpu_capacity", cpu) => slow_capacity.map(|slow| if cpu < 12 { "1024\n" } else { slow }.into()),
                (_, cpu @ ..12) => Some(format!("{}-{}\n", cpu & !1, cpu | 1)),
                (_, cpu) => Some(format!("{cpu}\n")),
            }
        })
    }

    #[test]
    fn siblings_and_efficiency_cores_are_left_out() {
        assert_eq!(counted("0-19", None, None), Some(14));
        assert_eq!(counted("0-19", Some("12-19\n"), None), Some(6));
        assert_eq!(counted("0-19", None, Some("300\n")), Some(6));
        assert_eq!(counted("0-19", None, Some("870\n")), Some(14));
        assert_eq!(counted("0-2,8", Some("12-19\n"), None), Some(3));
        assert_eq!(counted("12-16", Some("12-19\n"), None), Some(5));
        assert_eq!(counted("all", None, None), None);
    }
}
