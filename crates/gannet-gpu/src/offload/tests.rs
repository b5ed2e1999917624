use std::sync::atomic::{AtomicU8, Ordering};

use super::*;
use crate::ops::testing::{logical_device, whole_numbers};
use crate::{Binding, Runtime};

/// Runs a product through `run`, and checks it and its epilogue's calls against the CPU's.
fn check(a: Layout, b: Layout, run: impl FnOnce(Job, &mut ArrayMut)) {
    let (rank, columns) = (a.rank(), b.shape()[b.rank() - 1]);
    let out = Layout::contiguous(&[&a.shape()[..rank - 1], &[columns]].concat()).unwrap();
    let (numbers, line) = (whole_numbers(a.extent().max(b.extent())), Layout::contiguous(&[columns]).unwrap());
    let [a, b, bias] = [&a, &b, &line].map(|layout| ArrayRef::new(&numbers, Dtype::F32, layout));
    let visits: Vec<_> = (0..out.numel()).map(|_| AtomicU8::new(0)).collect();
    let epilogue = |block: Block| {
        for row in block.rows {
            let first = (block.batch * out.shape()[rank - 2] + row) * columns;
            block.columns.clone().for_each(|at| _ = visits[first + at].fetch_add(1, Ordering::Relaxed));
        }
    };
    let options = Options { bias: Some(bias), ..Options::default() };
    let (mut expected, mut found) = (vec![0f32; out.numel()], vec![f32::NAN; out.numel()]);
    gemm::matmul(a, b, ArrayMut::new(&mut expected, Dtype::F32, &out), options).unwrap();
    let job = Job { a, b, options: Options { epilogue: Some(&epilogue), ..options } };
    run(job, &mut ArrayMut::new(&mut found, Dtype::F32, &out));
    assert!(found == expected);
    assert!(visits.iter().all(|count| count.load(Ordering::Relaxed) == 1));
}

fn packed(shape: &[usize]) -> Layout {
    Layout::contiguous(shape).unwrap()
}

#[test]
fn a_product_is_split_between_the_cpu_and_two_devices() {
    let (Some(first), Some(second)) = (logical_device(), logical_device()) else { return };
    let cases = [
        (packed(&[70, 19]), packed(&[19, 23]), [30, 21]),
        (packed(&[19, 70]).swap_axes(0, 1), packed(&[19, 46]).slice(1, 45, 23, -2), [40, 30]),
        (packed(&[7, 10, 19]), packed(&[7, 19, 23]), [2, 3]),
        (packed(&[4, 2, 10, 19]), packed(&[2, 19, 23]).broadcast_to(&[4, 2, 19, 23]).unwrap(), [0, 3]),
    ];
    for (a, b, rows) in cases {
        check(a, b, |job, out| {
            let outcome = job.run_shared(out, &[(first, rows[0]), (second, rows[1])]).unwrap();
            assert_eq!((outcome.cpu_rows, outcome.failures.len()), (a.shape()[0] - rows[0] - rows[1], 0));
        });
    }
    let offload = Offload { measured_side: 24, ..Offload::default() };
    check(cases[0].0, cases[0].1, |job, out| offload.run(&[first, second], job, out).unwrap());
    assert_eq!(offload.paces.lock().unwrap().gpus.iter().filter(|gpu| gpu.1.is_some()).count(), 2);
}

/// A device that takes data and is then lost.
struct Lost;

impl Runtime for Lost {
    fn allocate(&self, _: usize) -> Result<Box<crate::Block>> {
        Ok(Box::new(()))
    }

    fn upload(&self, _: Binding, _: &[u8]) -> Result {
        Ok(())
    }

    fn download(&self, _: &mut [(Binding, &mut [u8])]) -> Result {
        self.synchronize()
    }

    fn run(&self, _: &Script, _: &[Option<Binding>]) -> Result {
        Ok(())
    }

    fn synchronize(&self) -> Result {
        Err(Error::Device("lost".into()))
    }

    fn release_memory(&self) {}
}

#[test]
fn the_cpu_does_the_share_of_a_gpu_that_fails() {
    let kind = crate::AdapterKind::Discrete;
    let adapter = crate::Adapter { name: "lost".into(), driver: String::new(), kind, memory: None };
    let capabilities = crate::Capabilities { shared_bytes: 16 << 10, ..Default::default() };
    let (gpu, offload) = (Gpu::new(adapter, capabilities, Box::new(Lost)).unwrap(), Offload::default());
    let pace = Pace { round_trip: 0.0, per_element: 0.0, per_multiplication: 1.0 };
    *offload.paces.lock().unwrap() =
        Paces { cpu: Some((1.0, kernels::settings::threads())), gpus: vec![(gpu, Some(pace))] };
    check(packed(&[70, 19]), packed(&[19, 23]), |job, out| offload.run(&[gpu], job, out).unwrap());
    assert!(offload.paces.lock().unwrap().gpus[0].1.is_none(), "it is not asked again");
}

#[test]
fn small_work_is_not_eligible() {
    let eligible = |depth: usize| {
        let repeated = |shape: [usize; 2]| Layout::SCALAR.broadcast_to(&shape).unwrap();
        let (a, b, out) = (repeated([64, depth]), repeated([depth, 64]), square(64));
        let [a, b] = [&a, &b].map(|layout| ArrayRef::new(&[0f32], Dtype::F32, layout));
        Job { a, b, options: Options::default() }.is_eligible(&ArrayMut::new(&mut [0f32; 4096], Dtype::F32, &out))
    };
    assert!(eligible(1 << 19) && !eligible((1 << 19) - 1));
}
