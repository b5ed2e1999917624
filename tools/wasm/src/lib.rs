//! The host and the checks share one buffer: the host fills it, calls a check, and reads the report from it.

mod model;

use std::error::Error;
use std::sync::Mutex;

use conformance::runner::Runner;

type Report = Result<String, Box<dyn Error>>;

static BUFFER: Mutex<Vec<u8>> = Mutex::new(Vec::new());

fn answer(check: impl FnOnce(Vec<u8>) -> Report) -> bool {
    // A panic ends in a trap, which carries no message.
    std::panic::set_hook(Box::new(|panic| *BUFFER.lock().unwrap() = panic.to_string().into()));
    let input = std::mem::take(&mut *BUFFER.lock().unwrap());
    let report = check(input);
    let passed = report.is_ok();
    *BUFFER.lock().unwrap() = report.unwrap_or_else(|cause| cause.to_string()).into();
    passed
}

// SAFETY, for each `no_mangle`: nothing else in the module has a name that starts with `gannet_`.

/// Gives the buffer this length, and returns its address.
#[unsafe(no_mangle)]
pub extern "C" fn gannet_buffer(len: usize) -> *mut u8 {
    let mut buffer = BUFFER.lock().unwrap();
    buffer.resize(len, 0);
    buffer.as_mut_ptr()
}

/// The buffer's length.
#[unsafe(no_mangle)]
pub extern "C" fn gannet_buffer_len() -> usize {
    BUFFER.lock().unwrap().len()
}

/// Trains, exports, loads and runs a model.
#[unsafe(no_mangle)]
pub extern "C" fn gannet_model() -> bool {
    answer(|_| model::check())
}

/// Runs the reference cases in the buffer.
#[unsafe(no_mangle)]
pub extern "C" fn gannet_cases(compiled: bool) -> bool {
    answer(|cases| {
        let (mut runner, mut failures) = (Runner { compiled, ..Runner::default() }, Vec::new());
        runner.run("cases", &cases[..], &mut failures)?;
        let report = format!("{}passed {} of {}", String::from_utf8(failures)?, runner.passed, runner.read);
        if runner.passed == runner.read && runner.read > 0 { Ok(report) } else { Err(report.into()) }
    })
}
