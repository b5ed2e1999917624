//! The functions that are used of NVIDIA's three libraries, looked up when each is loaded.
//!
//! Types, constants and signatures are `cudarc`'s. Its own calls are not made: they panic on a missing library or
//! symbol, look for one major version only, and return enums that a newer library's codes may not fit.

use std::ffi::{CStr, c_char, c_int, c_uint, c_ulonglong, c_void};
use std::path::PathBuf;

use cudarc::cublaslt::sys as lt;
use cudarc::driver::sys as cu;
use cudarc::nvrtc::sys as rtc;
use libloading::Library;

use crate::Error;

/// A call that did not succeed.
#[derive(Debug, Clone)]
pub(super) struct Failure {
    pub(super) code: c_int,
    pub(super) message: String,
}

impl Failure {
    pub(super) fn into_error(self) -> Error {
        Error::Device(self.message)
    }
}

pub(super) type Outcome<T = ()> = Result<T, Failure>;

/// A library's handle, which threads may share.
#[derive(Clone, Copy)]
pub(super) struct Shared<T>(pub(super) T);

// SAFETY: no handle belongs to a thread. Those that two threads may not use at once are kept behind a lock.
unsafe impl<T> Send for Shared<*mut T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Shared<*mut T> {}

/// What `create` leaves in its argument, which is a handle or plain data and starts as zeros.
pub(super) fn made<T: Default>(create: impl FnOnce(*mut T) -> Outcome) -> Outcome<T> {
    let mut value = T::default();
    create(&raw mut value).map(|()| value)
}

/// Loads `file` from where the system looks for libraries, or else from a toolkit. It is never unloaded.
fn open(file: &str, in_toolkits: bool) -> Result<&'static Library, String> {
    let named = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(std::env::var_os).map(PathBuf::from);
    let toolkits = named.chain(cfg!(unix).then(|| "/usr/local/cuda".into())).filter(|root| root.is_absolute());
    let paths = toolkits.flat_map(|root| ["lib64", "lib", "bin", "bin/x64"].map(|part| root.join(part).join(file)));
    // SAFETY: loading NVIDIA's libraries runs nothing that has conditions of its own.
    let load = |path: PathBuf| unsafe { Library::new(path) };
    let found = load(file.into())
        .or_else(|error| paths.filter(|_| in_toolkits).find_map(|path| load(path).ok()).ok_or(error))
        .map_err(|error| std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string));
    Ok(Box::leak(Box::new(found.map_err(
        |cause| {
            if cause.contains(file) { cause } else { format!("{file}: {cause}") }
        },
    )?)))
}

/// # Safety
/// `text` is null or a C string.
unsafe fn text_of(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    if text.is_null() { "an unknown error".into() } else { unsafe { CStr::from_ptr(text) }.to_string_lossy().into() }
}

/// Defines a table of a library's functions, as methods with the conditions of NVIDIA's documentation.
macro_rules! library {
    ($library:ident from $sys:ident, $describe:ident: $describer:ty; $(fn $name:ident($($argument:ident: $ty:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub(super) struct $library {
            describe: $describer,
            $($name: unsafe extern "C" fn($($ty),*) -> c_int,)*
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl $library {
            fn from_file(file: &str, in_toolkits: bool) -> Result<Self, String> {
                $(let _: unsafe fn($($ty),*) -> _ = $sys::$name;)*
                let library = open(file, in_toolkits)?;
                let lacks = |name: &str| format!("{file} is too old: it lacks {name}");
                // SAFETY: the signatures are those of the headers, as the lines above check.
                unsafe {
                    Ok(Self {
                        describe: *library.get(stringify!($describe)).map_err(|_| lacks(stringify!($describe)))?,
                        $($name: *library.get(stringify!($name)).map_err(|_| lacks(stringify!($name)))?,)*
                    })
                }
            }

            $(pub(super) unsafe fn $name(&self, $($argument: $ty),*) -> Outcome {
                // SAFETY: the caller keeps the function's conditions.
                self.outcome(stringify!($name), unsafe { (self.$name)($($argument),*) })
            })*

            fn outcome(&self, call: &str, code: c_int) -> Outcome {
                match code {
                    0 => Ok(()),
                    _ => Err(Failure { code, message: format!("{call} failed: {} ({code})", self.explain(code)) }),
                }
            }
        }
    };
}

library! {
    Driver from cu, cuGetErrorString: unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int;
    fn cuInit(flags: c_uint);
    fn cuDriverGetVersion(version: *mut c_int);
    fn cuDeviceGetCount(count: *mut c_int);
    fn cuDeviceGet(device: *mut cu::CUdevice, ordinal: c_int);
    fn cuDeviceGetName(name: *mut c_char, len: c_int, device: cu::CUdevice);
    fn cuDeviceGetAttribute(value: *mut c_int, attribute: cu::CUdevice_attribute, device: cu::CUdevice);
    fn cuDeviceTotalMem_v2(bytes: *mut usize, device: cu::CUdevice);
    fn cuDevicePrimaryCtxRetain(context: *mut cu::CUcontext, device: cu::CUdevice);
    fn cuCtxPushCurrent_v2(context: cu::CUcontext);
    fn cuCtxPopCurrent_v2(context: *mut cu::CUcontext);
    fn cuStreamCreate(stream: *mut cu::CUstream, flags: c_uint);
    fn cuStreamSynchronize(stream: cu::CUstream);
    fn cuStreamBeginCapture_v2(stream: cu::CUstream, mode: cu::CUstreamCaptureMode);
    fn cuStreamEndCapture(stream: cu::CUstream, graph: *mut cu::CUgraph);
    fn cuEventCreate(event: *mut cu::CUevent, flags: c_uint);
    fn cuEventRecord(event: cu::CUevent, stream: cu::CUstream);
    fn cuEventSynchronize(event: cu::CUevent);
    fn cuMemAlloc_v2(address: *mut cu::CUdeviceptr, bytes: usize);
    fn cuMemFree_v2(address: cu::CUdeviceptr);
    fn cuMemHostAlloc(start: *mut *mut c_void, bytes: usize, flags: c_uint);
    fn cuMemcpyHtoDAsync_v2(to: cu::CUdeviceptr, from: *const c_void, bytes: usize, stream: cu::CUstream);
    fn cuMemcpyDtoHAsync_v2(to: *mut c_void, from: cu::CUdeviceptr, bytes: usize, stream: cu::CUstream);
    fn cuMemcpyDtoDAsync_v2(to: cu::CUdeviceptr, from: cu::CUdeviceptr, bytes: usize, stream: cu::CUstream);
    fn cuModuleLoadData(module: *mut cu::CUmodule, image: *const c_void);
    fn cuModuleGetFunction(function: *mut cu::CUfunction, module: cu::CUmodule, name: *const c_char);
    fn cuLaunchKernel(
        function: cu::CUfunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
        block_x: c_uint, block_y: c_uint, block_z: c_uint, shared_bytes: c_uint,
        stream: cu::CUstream, arguments: *mut *mut c_void, extra: *mut *mut c_void
    );
    fn cuGraphCreate(graph: *mut cu::CUgraph, flags: c_uint);
    fn cuGraphDestroy(graph: cu::CUgraph);
    fn cuGraphAddKernelNode_v2(
        node: *mut cu::CUgraphNode, graph: cu::CUgraph, after: *const cu::CUgraphNode, count: usize,
        launch: *const cu::CUDA_KERNEL_NODE_PARAMS
    );
    fn cuGraphAddChildGraphNode(
        node: *mut cu::CUgraphNode, graph: cu::CUgraph, after: *const cu::CUgraphNode, count: usize, child: cu::CUgraph
    );
    fn cuGraphInstantiateWithFlags(executable: *mut cu::CUgraphExec, graph: cu::CUgraph, flags: c_ulonglong);
    fn cuGraphExecKernelNodeSetParams_v2(
        executable: cu::CUgraphExec, node: cu::CUgraphNode, launch: *const cu::CUDA_KERNEL_NODE_PARAMS
    );
    fn cuGraphExecChildGraphNodeSetParams(executable: cu::CUgraphExec, node: cu::CUgraphNode, child: cu::CUgraph);
    fn cuGraphLaunch(executable: cu::CUgraphExec, stream: cu::CUstream);
    fn cuGraphExecDestroy(executable: cu::CUgraphExec);
}

library! {
    Nvrtc from rtc, nvrtcGetErrorString: unsafe extern "C" fn(c_int) -> *const c_char;
    fn nvrtcVersion(major: *mut c_int, minor: *mut c_int);
    fn nvrtcGetNumSupportedArchs(count: *mut c_int);
    fn nvrtcGetSupportedArchs(architectures: *mut c_int);
    fn nvrtcCreateProgram(
        program: *mut rtc::nvrtcProgram, source: *const c_char, name: *const c_char,
        header_count: c_int, headers: *const *const c_char, header_names: *const *const c_char
    );
    fn nvrtcCompileProgram(program: rtc::nvrtcProgram, count: c_int, options: *const *const c_char);
    fn nvrtcGetProgramLogSize(program: rtc::nvrtcProgram, bytes: *mut usize);
    fn nvrtcGetProgramLog(program: rtc::nvrtcProgram, log: *mut c_char);
    fn nvrtcGetCUBINSize(program: rtc::nvrtcProgram, bytes: *mut usize);
    fn nvrtcGetCUBIN(program: rtc::nvrtcProgram, image: *mut c_char);
    fn nvrtcGetPTXSize(program: rtc::nvrtcProgram, bytes: *mut usize);
    fn nvrtcGetPTX(program: rtc::nvrtcProgram, image: *mut c_char);
    fn nvrtcDestroyProgram(program: *mut rtc::nvrtcProgram);
}

library! {
    Blas from lt, cublasLtGetStatusString: unsafe extern "C" fn(c_int) -> *const c_char;
    fn cublasLtCreate(handle: *mut lt::cublasLtHandle_t);
    fn cublasLtMatmulDescCreate(
        operation: *mut lt::cublasLtMatmulDesc_t, compute: lt::cublasComputeType_t, scale: lt::cudaDataType
    );
    fn cublasLtMatmulDescSetAttribute(
        operation: lt::cublasLtMatmulDesc_t, attribute: lt::cublasLtMatmulDescAttributes_t,
        value: *const c_void, bytes: usize
    );
    fn cublasLtMatmulDescDestroy(operation: lt::cublasLtMatmulDesc_t);
    fn cublasLtMatrixLayoutCreate(
        layout: *mut lt::cublasLtMatrixLayout_t, ty: lt::cudaDataType, rows: u64, columns: u64, leading: i64
    );
    fn cublasLtMatrixLayoutSetAttribute(
        layout: lt::cublasLtMatrixLayout_t, attribute: lt::cublasLtMatrixLayoutAttribute_t,
        value: *const c_void, bytes: usize
    );
    fn cublasLtMatrixLayoutDestroy(layout: lt::cublasLtMatrixLayout_t);
    fn cublasLtMatmulPreferenceCreate(preference: *mut lt::cublasLtMatmulPreference_t);
    fn cublasLtMatmulPreferenceSetAttribute(
        preference: lt::cublasLtMatmulPreference_t, attribute: lt::cublasLtMatmulPreferenceAttributes_t,
        value: *const c_void, bytes: usize
    );
    fn cublasLtMatmulPreferenceDestroy(preference: lt::cublasLtMatmulPreference_t);
    fn cublasLtMatmulAlgoGetHeuristic(
        handle: lt::cublasLtHandle_t, operation: lt::cublasLtMatmulDesc_t,
        a: lt::cublasLtMatrixLayout_t, b: lt::cublasLtMatrixLayout_t,
        c: lt::cublasLtMatrixLayout_t, d: lt::cublasLtMatrixLayout_t,
        preference: lt::cublasLtMatmulPreference_t, wanted: c_int,
        results: *mut lt::cublasLtMatmulHeuristicResult_t, found: *mut c_int
    );
    fn cublasLtMatmul(
        handle: lt::cublasLtHandle_t, operation: lt::cublasLtMatmulDesc_t, alpha: *const c_void,
        a: *const c_void, a_layout: lt::cublasLtMatrixLayout_t, b: *const c_void, b_layout: lt::cublasLtMatrixLayout_t,
        beta: *const c_void,
        c: *const c_void, c_layout: lt::cublasLtMatrixLayout_t, d: *mut c_void, d_layout: lt::cublasLtMatrixLayout_t,
        algorithm: *const lt::cublasLtMatmulAlgo_t, workspace: *mut c_void, workspace_bytes: usize,
        stream: lt::cudaStream_t
    );
}

impl Driver {
    /// The driver's library. The `libcuda.so` of a toolkit is only for linking against.
    pub(super) fn load() -> Result<Self, String> {
        Self::from_file(if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" }, false)
    }

    fn explain(&self, code: c_int) -> String {
        let mut text = std::ptr::null();
        // SAFETY: it leaves a static string, or null for a code that it does not know.
        unsafe {
            (self.describe)(code, &raw mut text);
            text_of(text)
        }
    }
}

impl Nvrtc {
    pub(super) fn load(major: c_int) -> Result<Self, String> {
        let file = if cfg!(windows) { format!("nvrtc64_{major}0_0.dll") } else { format!("libnvrtc.so.{major}") };
        let nvrtc = Self::from_file(&file, true)?;
        let [major, minor] = nvrtc.version().map_err(|failure| failure.message)?;
        // NVRTC 13.0 opens its builtins by their bare name, which in a toolkit's folder finds them only if they are
        // loaded already. Other versions find their own, and one that cannot says so when it compiles.
        let builtins = if cfg!(windows) {
            format!("nvrtc-builtins64_{major}{minor}.dll")
        } else {
            format!("libnvrtc-builtins.so.{major}.{minor}")
        };
        let _ = open(&builtins, true);
        Ok(nvrtc)
    }

    pub(super) fn version(&self) -> Outcome<[c_int; 2]> {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: it takes places for two numbers.
        unsafe { self.nvrtcVersion(&raw mut major, &raw mut minor) }.map(|()| [major, minor])
    }

    fn explain(&self, code: c_int) -> String {
        // SAFETY: it returns a static string for any code.
        unsafe { text_of((self.describe)(code)) }
    }
}

impl Blas {
    pub(super) fn load(major: c_int) -> Result<Self, String> {
        let file = if cfg!(windows) { format!("cublasLt64_{major}.dll") } else { format!("libcublasLt.so.{major}") };
        Self::from_file(&file, true)
    }

    fn explain(&self, code: c_int) -> String {
        // SAFETY: it returns a static string for any code.
        unsafe { text_of((self.describe)(code)) }
    }
}
