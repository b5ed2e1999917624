//! One op as one script.

use gannet_gpu::ops::copy::copy;
use gannet_gpu::{self as gpu, Array, Memory, Region, Script, Writes};
use gannet_kernels::Layout;
use smallvec::SmallVec;

use super::{gpu_error, gpu_of};
use crate::kernel::Kernel;
use crate::op::{Outputs, Spec};
use crate::storage::{self, spec};
use crate::{Result, Tensor, profile};

/// Whether `kernel` has a form for operands like these. One that fails otherwise does so again when it is run.
pub(crate) fn has_kernel(kernel: &dyn Kernel, inputs: &[Spec], outputs: &[Spec]) -> Result<bool> {
    let mut script = Script::new(gpu_of(inputs[0].device)?);
    let mut write = || {
        let given = inputs.iter().chain(outputs).map(|spec| script.given(spec.dtype, spec.layout));
        let arrays = given.collect::<gpu::Result<Vec<_>>>()?;
        kernel.run_on_gpu(&mut script, &arrays[..inputs.len()], &arrays[inputs.len()..])
    };
    Ok(outputs.iter().all(|output| output.layout.numel() == 0) || write() != Err(gpu::Error::NoKernel))
}

/// Starts `op` and returns its outputs; `None` if it has no kernel. Inputs are donated as for the CPU.
pub(crate) fn run(
    op: &'static str,
    kernel: &dyn Kernel,
    inputs: &[&Tensor],
    specs: &[Spec],
    donated: usize,
) -> Result<Option<Outputs>> {
    let outputs = storage::outputs_for(op, kernel, inputs, specs, donated)?;
    let has_kernel = start(op, &launches_of(kernel), inputs, &outputs)?;
    Ok(has_kernel.then_some(outputs))
}

/// Starts `op` on outputs that nothing else can see but inputs that it may overwrite.
pub(crate) fn run_into(op: &'static str, kernel: &dyn Kernel, inputs: &[&Tensor], outputs: &[Tensor]) -> Result<()> {
    let has_kernel = start(op, &launches_of(kernel), inputs, outputs)?;
    if has_kernel { Ok(()) } else { Err(gpu_error(op, &[], gpu::Error::NoKernel)) }
}

/// A copy of `new`, or of `old` if this thread has a failure on their device that no read has reported yet.
pub(crate) fn unless_failed(op: &'static str, old: &Tensor, new: &Tensor) -> Result<Tensor> {
    let chosen = storage::allocate(op, &Spec { layout: new.layout().packed_in_order(), ..*spec(new) })?;
    let choose = |script: &mut Script, inputs: &[Array], outputs: &[Array]| {
        copy(script, inputs[1], outputs[0])?;
        copy(script, inputs[0], Array { writes: Writes::IfFailed, ..outputs[0] })
    };
    start(op, &choose, &[old, new], std::slice::from_ref(&chosen)).map(|_| chosen)
}

/// Appends launches, given the inputs and the outputs.
type Launches<'a> = dyn Fn(&mut Script, &[Array], &[Array]) -> gpu::Result + 'a;

fn launches_of(kernel: &dyn Kernel) -> impl Fn(&mut Script, &[Array], &[Array]) -> gpu::Result {
    |script, inputs, outputs| kernel.run_on_gpu(script, inputs, outputs)
}

/// The positions of one memory that operands reach, from an aligned one.
struct Span<'a> {
    memory: &'a Memory,
    positions: std::ops::Range<usize>,
    array: Option<Array>,
}

/// Starts the `launches` as one script. It is false, with nothing started, if they have no kernel.
fn start(op: &'static str, launches: &Launches, inputs: &[&Tensor], outputs: &[Tensor]) -> Result<bool> {
    if outputs.iter().all(|output| output.size() == 0) {
        return Ok(true);
    }
    let (mut spans, mut places) = (Vec::<Span>::new(), std::collections::HashMap::new());
    let mut operands = SmallVec::<[(usize, &Spec); 8]>::new();
    for tensor in inputs.iter().copied().chain(outputs) {
        let memory = storage::device_memory(op, tensor)?;
        let aligned = gpu::ALIGNMENT / tensor.dtype().size_of();
        let low = spec(tensor).lowest() / aligned * aligned;
        let high = spec(tensor).layout.extent();
        // Complex numbers and their parts may share memory, but are counted differently.
        let place = *places.entry((std::ptr::from_ref(memory), tensor.dtype())).or_insert(spans.len());
        if place == spans.len() {
            spans.push(Span { memory, positions: low..high, array: None });
        }
        let known = &mut spans[place].positions;
        *known = known.start.min(low)..known.end.max(high);
        operands.push((place, spec(tensor)));
    }

    let mut script = Script::new(spans[0].memory.gpu());
    let mut regions = SmallVec::<[Region; 8]>::new();
    let mut write = || {
        let mut arrays = SmallVec::<[Array; 8]>::new();
        for &(place, operand @ &Spec { dtype, .. }) in &operands {
            let Span { memory, ref positions, ref mut array } = spans[place];
            let whole = Layout::contiguous(&[positions.len()]).expect("it is within a layout");
            let slot = match *array {
                Some(array) => array,
                None if positions.len() * dtype.size_of() == memory.bytes() => script.given_whole(dtype, whole)?,
                None => script.given(dtype, whole)?,
            };
            if array.is_none() {
                *array = Some(slot);
                regions.push(memory.at(positions.start * dtype.size_of()));
            }
            arrays.push(slot.with_layout(operand.layout_from(positions.start)));
            script.gpu().check_array(dtype, &arrays[arrays.len() - 1].layout)?;
        }
        script.blame(op, &arrays[..inputs.len()]);
        launches(&mut script, &arrays[..inputs.len()], &arrays[inputs.len()..])
    };
    let specs = || inputs.iter().map(|input| spec(input)).collect::<Vec<_>>();
    let label = || profile::describe(op, &specs(), &outputs.iter().map(spec).collect::<Vec<_>>());
    match write().and_then(|()| run_script(&script, &regions, label)) {
        Ok(()) => Ok(true),
        Err(gpu::Error::NoKernel) => Ok(false),
        Err(error) => Err(gpu_error(op, &specs(), error)),
    }
}

/// Starts `script`. While a profile is taken it also waits for it, so that the time is the device's.
pub fn run_script(script: &Script, regions: &[Region], label: impl FnOnce() -> profile::Label) -> gpu::Result {
    let gpu = script.gpu();
    profile::timed(label, || {
        gpu.run(script, regions)?;
        if profile::is_active() { gpu.runtime().synchronize() } else { Ok(()) }
    })
}
