//! Kernels compiled for one card by NVRTC.

use std::ffi::{CString, c_char, c_int};
use std::ptr::null;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use cudarc::nvrtc::sys::nvrtcProgram;

use super::api::{Nvrtc, Outcome, made};
use super::cache::Cache;
use crate::print::{self, cuda};
use crate::{Error, Launch, Result};

/// The stack of a thread that compiles. NVRTC recurses deeply, and the caller's stack may be small.
const STACK_BYTES: usize = 64 << 20;

pub(super) struct Compiler {
    nvrtc: Nvrtc,
    /// Whether NVRTC knows the card. If not, it writes PTX for an older one, and the driver translates that.
    native: bool,
    /// The compute capability that it compiles for.
    pub(super) architecture: c_int,
    options: Vec<CString>,
    /// All that an image depends on besides its source.
    identity: String,
    cache: Cache,
}

pub(super) fn c_string(text: impl Into<Vec<u8>>) -> CString {
    CString::new(text).expect("printed kernels hold no zero byte")
}

impl Compiler {
    /// A compiler for cards of this compute capability, or why `nvrtc` is none.
    pub(super) fn new(nvrtc: Nvrtc, card: c_int) -> std::result::Result<Self, String> {
        // SAFETY: each call gets places for as many numbers as it writes.
        let ask = || unsafe {
            let [major, minor] = nvrtc.version()?;
            let mut known = vec![0; made(|count| nvrtc.nvrtcGetNumSupportedArchs(count))?.max(0) as usize];
            nvrtc.nvrtcGetSupportedArchs(known.as_mut_ptr())?;
            Outcome::Ok((format!("NVRTC {major}.{minor}"), known))
        };
        let (version, known) = ask().map_err(|failure| failure.message)?;
        let nearest = known.into_iter().filter(|&known| known <= card).max();
        let nearest = nearest.ok_or_else(|| format!("{version} does not compile for a card as old as sm_{card}"))?;
        let target = format!("--gpu-architecture={}_{nearest}", if nearest == card { "sm" } else { "compute" });
        let options = cuda::OPTIONS.into_iter().chain([&*target]).map(c_string).collect();
        let identity = format!("{version} {target}");
        Ok(Self { nvrtc, native: nearest == card, architecture: nearest, options, identity, cache: Cache::of_user() })
    }

    /// What the driver loads for the kernel of each launch. Those not on disk are compiled on all cores.
    pub(super) fn images(&self, launches: &[&Launch]) -> Result<Vec<Vec<u8>>> {
        let images = vec![OnceLock::new(); launches.len()];
        let next = AtomicUsize::new(0);
        let work = || {
            let claimed = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            for at in claimed.take_while(|&at| at < launches.len()) {
                images[at].get_or_init(|| self.image(launches[at]));
            }
        };
        std::thread::scope(|scope| {
            for _ in 0..std::thread::available_parallelism().map_or(1, usize::from).min(launches.len()) {
                let _ = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work);
            }
        });
        // If no thread could be started, all is left.
        work();
        images.into_iter().flat_map(OnceLock::into_inner).collect()
    }

    fn image(&self, launch: &Launch) -> Result<Vec<u8>> {
        let source = cuda::print(launch.name, &launch.kernel);
        print::dump(launch.name, "cu", &source)?;
        let key = format!("{}\n{source}", self.identity);
        if let Some(image) = self.cache.get(&key) {
            return Ok(image);
        }
        let image = self.compile(launch.name, source).map_err(|failure| {
            Error::Device(format!(
                "the kernel {} did not compile ({}): {}",
                launch.name, self.identity, failure.message
            ))
        })?;
        self.cache.put(&key, &image);
        Ok(image)
    }

    fn compile(&self, name: &str, source: String) -> Outcome<Vec<u8>> {
        type Size = unsafe fn(&Nvrtc, nvrtcProgram, *mut usize) -> Outcome;
        type Get = unsafe fn(&Nvrtc, nvrtcProgram, *mut c_char) -> Outcome;
        let nvrtc = &self.nvrtc;
        let source = c_string(source);
        let name = c_string(format!("{name}.cu"));
        let options: Vec<_> = self.options.iter().map(|option| option.as_ptr()).collect();
        // SAFETY: the strings outlive the program, which is this thread's own, and each result gets the bytes that
        // NVRTC asks for.
        unsafe {
            let mut program =
                made(|program| nvrtc.nvrtcCreateProgram(program, source.as_ptr(), name.as_ptr(), 0, null(), null()))?;
            let fetch = |size: Size, get: Get| {
                let mut bytes = vec![0u8; made(|bytes| size(nvrtc, program, bytes))?.max(1)];
                get(nvrtc, program, bytes.as_mut_ptr().cast()).map(|()| bytes)
            };
            let image = match nvrtc.nvrtcCompileProgram(program, options.len() as c_int, options.as_ptr()) {
                Ok(()) if self.native => fetch(Nvrtc::nvrtcGetCUBINSize, Nvrtc::nvrtcGetCUBIN),
                Ok(()) => fetch(Nvrtc::nvrtcGetPTXSize, Nvrtc::nvrtcGetPTX),
                Err(mut failure) => {
                    let log = fetch(Nvrtc::nvrtcGetProgramLogSize, Nvrtc::nvrtcGetProgramLog).unwrap_or_default();
                    let log = String::from_utf8_lossy(&log[..log.len().min(2000)]);
                    failure.message += &format!("\n{}", log.trim_end_matches(['\0', '\n']));
                    Err(failure)
                }
            };
            nvrtc.nvrtcDestroyProgram(&raw mut program).and(image)
        }
    }
}
