//! Panics are kept, one input for each kind, and the run goes on.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::sync::Mutex;

static INPUT: Mutex<Vec<u8>> = Mutex::new(Vec::new());

/// From now on a panic leaves its input in `folder`, and its message beside that.
pub fn keep_in(folder: PathBuf) {
    let print = std::env::var_os("FUZZ_BACKTRACE").is_some();
    std::panic::set_hook(Box::new(move |panic| {
        let message = panic.payload_as_str().unwrap_or_default();
        let mut kind = DefaultHasher::new();
        (panic.location(), message.split([':', ' ']).next().filter(|word| !word.contains(char::is_numeric)))
            .hash(&mut kind);
        let path = folder.join(format!("panic-{:016x}", kind.finish()));
        if print {
            eprintln!("{panic}\n{}", std::backtrace::Backtrace::force_capture());
        } else if !path.exists() {
            std::fs::write(path.with_extension("txt"), format!("{panic}\n")).unwrap();
            std::fs::write(path, &*INPUT.lock().unwrap()).unwrap();
        }
    }));
}

pub fn watch(input: &[u8], run: fn(&[u8]) -> gannet::Result<()>) {
    input.clone_into(&mut INPUT.lock().unwrap());
    _ = std::panic::catch_unwind(|| run(input));
}
