//! Timing every kernel that a piece of code runs, eager or compiled.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt::{self, Write};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use crate::apply::MOST_OPERANDS_SHOWN;
use crate::context::THREAD;
use crate::op::Spec;

/// What is noted of a kernel.
#[derive(Debug, Clone)]
pub struct Label {
    /// Its name.
    pub name: String,
    /// Its operands in words.
    pub operands: String,
    /// The bytes of its inputs and outputs.
    pub bytes: usize,
}

#[derive(Debug, Clone)]
struct Event {
    label: Label,
    start: Duration,
    duration: Duration,
}

thread_local! {
    static EVENTS: RefCell<Vec<Event>> = const { RefCell::new(Vec::new()) };
}

/// The kernels that ran inside [`profile`]. It prints as a table of time per op; with `{:#}`, per op and shapes.
#[derive(Debug, Clone)]
pub struct Profile {
    events: Vec<Event>,
    start: Duration,
    duration: Duration,
}

/// The time since the first call. Bare WebAssembly has no clock, and asking for one would panic.
fn now() -> Duration {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    if cfg!(all(target_family = "wasm", target_os = "unknown")) { Duration::ZERO } else { START.elapsed() }
}

/// Runs `f` and times each kernel that it starts from this thread.
pub fn profile<R>(f: impl FnOnce() -> R) -> (R, Profile) {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            THREAD.with(|thread| thread.is_profiling.set(self.0));
        }
    }
    let nested = THREAD.with(|thread| thread.is_profiling.replace(true));
    let _restore = Restore(nested);
    if !nested {
        EVENTS.take();
    }
    let first = EVENTS.with_borrow(Vec::len);
    let start = now();
    let result = f();
    let duration = now() - start;
    let events = if nested { EVENTS.with_borrow(|events| events[first..].to_vec()) } else { EVENTS.take() };
    (result, Profile { events, start, duration })
}

/// Whether a profile is being taken on this thread.
#[inline]
pub fn is_active() -> bool {
    THREAD.with(|thread| thread.is_profiling.get())
}

/// Runs a kernel, and notes its time if a profile is being taken.
#[inline]
pub fn timed<R>(label: impl FnOnce() -> Label, kernel: impl FnOnce() -> R) -> R {
    let start = is_active().then(now);
    let result = kernel();
    if let Some(start) = start {
        note(start, now(), label());
    }
    result
}

#[cold]
fn note(start: Duration, end: Duration, label: Label) {
    EVENTS.with_borrow_mut(|events| events.push(Event { label, start, duration: end - start }));
}

/// The label of a kernel on `inputs`.
pub fn describe(name: &str, inputs: &[&Spec], outputs: &[&Spec]) -> Label {
    let operands: Vec<_> =
        inputs.iter().take(MOST_OPERANDS_SHOWN).map(|spec| format!("{}{:?}", spec.dtype, spec.shape())).collect();
    let stored = |spec: &&Spec| spec.layout.numel().min(spec.layout.extent()).saturating_mul(spec.dtype.size_of());
    let bytes = inputs.iter().chain(outputs).map(stored).fold(0, usize::saturating_add);
    Label { name: name.to_owned(), operands: operands.join(" "), bytes }
}

impl Profile {
    /// Each op's name, number of runs and total time, slowest first.
    pub fn totals(&self) -> Vec<(String, usize, Duration)> {
        self.totals_by(|label| label.name.clone())
    }

    fn totals_by(&self, key: fn(&Label) -> String) -> Vec<(String, usize, Duration)> {
        let mut places = HashMap::new();
        let mut totals = Vec::new();
        for event in &self.events {
            let place = *places.entry(key(&event.label)).or_insert(totals.len());
            if place == totals.len() {
                totals.push((key(&event.label), 0, Duration::ZERO));
            }
            totals[place].1 += 1;
            totals[place].2 += event.duration;
        }
        gannet_base::sort_by_number(&mut totals, |total| u64::MAX - total.2.as_nanos() as u64);
        totals
    }

    /// The timeline as Chrome trace JSON, which Perfetto opens.
    pub fn to_trace_json(&self) -> String {
        let micros = |time: Duration| time.as_secs_f64() * 1e6;
        let event = |Event { label: Label { name, operands, bytes }, start, duration }: &Event| {
            format!(
                r#"{{"name":{},"ph":"X","pid":1,"tid":1,"ts":{:.3},"dur":{:.3},"args":{{"operands":{},"bytes":{bytes}}}}}"#,
                json_string(name),
                micros(*start - self.start),
                micros(*duration),
                json_string(operands)
            )
        };
        format!("{{\"traceEvents\":[\n{}\n]}}\n", self.events.iter().map(event).collect::<Vec<_>>().join(",\n"))
    }
}

fn json_string(text: &str) -> String {
    let mut quoted = String::from('"');
    for character in text.chars() {
        match character {
            '"' | '\\' | '\0'..='\x1f' => _ = write!(quoted, "\\u{:04x}", u32::from(character)),
            _ => quoted.push(character),
        }
    }
    quoted + "\""
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let totals = if f.alternate() {
            self.totals_by(|label| format!("{} {}", label.name, label.operands))
        } else {
            self.totals()
        };
        let millis = |time: Duration| time.as_secs_f64() * 1e3;
        let whole = self.duration.max(Duration::from_nanos(1));
        let share = |time: Duration| 100.0 * time.div_duration_f64(whole);
        writeln!(f, "{:>10} {:>6} {:>7} {:>10}  op", "total ms", "share", "runs", "each µs")?;
        for (name, runs, time) in &totals {
            let each = millis(*time) * 1e3 / *runs as f64;
            writeln!(
                f,
                "{:>10.3} {:>5.1}% {runs:>7} {each:>10.2}  {}",
                millis(*time),
                share(*time),
                name.escape_debug()
            )?;
        }
        let outside = self.duration.saturating_sub(totals.iter().map(|total| total.2).sum());
        write!(f, "{:>10.3} {:>5.1}% {:>18}  outside kernels", millis(outside), share(outside), "")
    }
}
