//! A script that is replayed, as one CUDA graph.
//!
//! Each command is a node that waits for the one before. Slots may lie elsewhere on each run, so the nodes of those
//! that moved are given their new addresses first. The pool repeats itself, so in a steady loop they are few.

use std::sync::{Mutex, Once};

use cudarc::driver::sys::{CUdeviceptr, CUgraph, CUgraphExec, CUgraphNode, CUstreamCaptureMode};

use super::api::{Driver, Outcome, Shared, made};
use super::launch::{Function, describe};
use super::products::Products;
use super::{Card, Context, lock};
use crate::{Command, Product, Result, Script};

/// A graph that is destroyed on drop.
struct Graph(Context, Shared<CUgraph>);

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: it is ours, and nothing uses it after this.
        let _ = self.0.enter(|driver| unsafe { driver.cuGraphDestroy(self.1.0) });
    }
}

/// A graph that is ready to run.
struct Executable {
    handle: Shared<CUgraphExec>,
    /// What it was made from, whose nodes name its own.
    graph: Graph,
    nodes: Vec<Shared<CUgraphNode>>,
    /// Where its nodes take each slot to be.
    addresses: Vec<CUdeviceptr>,
}

impl Drop for Executable {
    fn drop(&mut self) {
        // SAFETY: it is ours, and the driver lets runs that have begun end.
        let _ = self.graph.0.enter(|driver| unsafe { driver.cuGraphExecDestroy(self.handle.0) });
    }
}

/// What a script keeps between runs.
#[derive(Default)]
struct Replay {
    functions: Vec<Function>,
    executable: Option<Executable>,
    /// Whether the driver would not make a graph of it.
    refused: bool,
}

/// One run of a script, with the card's context current.
struct Run<'a> {
    card: &'a Card,
    driver: &'a Driver,
    products: &'a mut Products,
    commands: &'a [Command],
    functions: &'a [Function],
    addresses: &'a [CUdeviceptr],
}

impl Card {
    /// Starts `script` as a graph, given the address of each slot.
    pub(super) fn replay(&self, script: &Script, addresses: &[CUdeviceptr]) -> Result {
        let kept = script.prepared.get_or_init(|| Box::new(Mutex::<Replay>::default()));
        let mut replay = lock(kept.downcast_ref::<Mutex<Replay>>().expect("a script has one device"));
        let Replay { functions, executable, refused } = &mut *replay;
        if functions.is_empty() {
            *functions = self.functions_of(script)?;
        }
        let mut refusal = None;
        if !*refused {
            let products = &mut lock(&self.products);
            refusal = self.enter(|driver| {
                let mut run = Run { card: self, driver, products, commands: script.commands(), functions, addresses };
                // The driver may refuse to update a product, whose launches are cuBLASLt's to choose.
                match executable.take().and_then(|old| run.update(old).ok()).map_or_else(|| run.build(), Ok) {
                    // SAFETY: its nodes hold this run's addresses, which `Gpu` has checked.
                    Ok(ready) => unsafe { driver.cuGraphLaunch(executable.insert(ready).handle.0, self.stream.0) }?,
                    Err(failure) => return Ok(Some(failure)),
                }
                Ok(None)
            })?;
        }
        if executable.is_none() {
            self.start(script, functions, addresses)?;
            *refused = true;
        }
        if let Some(failure) = refusal {
            static SAID: Once = Once::new();
            SAID.call_once(|| {
                use std::io::Write;
                let _ = writeln!(
                    std::io::stderr(),
                    "gannet: a compiled step runs without a CUDA graph: {}",
                    failure.message
                );
            });
        }
        Ok(())
    }
}

impl Run<'_> {
    /// What cuBLASLt launches for `product`.
    fn capture(&mut self, product: &Product) -> Outcome<Graph> {
        let (driver, recorder) = (self.driver, self.card.recorder.0);
        // SAFETY: the recorder goes with `products`, and the capture is ended whatever happens. A relaxed one forbids
        // nothing to other threads.
        unsafe {
            driver.cuStreamBeginCapture_v2(recorder, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
            let started = self.products.start(driver, recorder, product, self.addresses);
            let graph = made(|graph| driver.cuStreamEndCapture(recorder, graph));
            started.and(graph.map(|graph| Graph(self.card.context, Shared(graph))))
        }
    }

    fn build(&mut self) -> Outcome<Executable> {
        let driver = self.driver;
        let mut nodes = Vec::<Shared<CUgraphNode>>::new();
        // SAFETY: the graph is this thread's own, and the driver copies the arguments and child graphs that it is given.
        unsafe {
            let graph = Graph(self.card.context, Shared(made(|graph| driver.cuGraphCreate(graph, 0))?));
            for (command, &function) in self.commands.iter().zip(self.functions) {
                let (after, count) = nodes.last().map_or((std::ptr::null(), 0), |last| (&raw const last.0, 1));
                let node = made(|node| match command {
                    Command::Launch(launch) => describe(function, launch, self.addresses, |launch| {
                        driver.cuGraphAddKernelNode_v2(node, graph.1.0, after, count, launch)
                    }),
                    Command::Product(product) => {
                        let child = self.capture(product)?;
                        driver.cuGraphAddChildGraphNode(node, graph.1.0, after, count, child.1.0)
                    }
                })?;
                nodes.push(Shared(node));
            }
            let handle = Shared(made(|executable| driver.cuGraphInstantiateWithFlags(executable, graph.1.0, 0))?);
            Ok(Executable { handle, graph, nodes, addresses: self.addresses.to_vec() })
        }
    }

    fn update(&mut self, mut executable: Executable) -> Outcome<Executable> {
        if executable.addresses == self.addresses {
            return Ok(executable);
        }
        let (driver, handle) = (self.driver, executable.handle.0);
        for ((command, &function), node) in self.commands.iter().zip(self.functions).zip(&executable.nodes) {
            if command.slots().iter().all(|&slot| executable.addresses[slot] == self.addresses[slot]) {
                continue;
            }
            // SAFETY: the node is of the graph that the executable was made from. Runs that have begun do not change.
            unsafe {
                match command {
                    Command::Launch(launch) => describe(function, launch, self.addresses, |launch| {
                        driver.cuGraphExecKernelNodeSetParams_v2(handle, node.0, launch)
                    })?,
                    Command::Product(product) => {
                        let child = self.capture(product)?;
                        driver.cuGraphExecChildGraphNodeSetParams(handle, node.0, child.1.0)?;
                    }
                }
            }
        }
        executable.addresses.copy_from_slice(self.addresses);
        Ok(executable)
    }
}
