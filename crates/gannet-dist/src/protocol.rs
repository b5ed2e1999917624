//! What the ranks send each other.
//!
//! Before each collective they compare descriptions of it, so that MPI never sees calls that do not match. In a
//! reduction each rank collects and combines one part, and sends that to all. This moves as few bytes as a ring, and
//! as each element is summed by one rank in a fixed order, every rank gets the same bits on every run, which
//! `MPI_Allreduce` does not promise.

use std::hash::{DefaultHasher, Hasher};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use gannet_core::ir::kernels::{ArrayMut, ArrayRef, map};
use gannet_core::ir::{self, Spec};
use gannet_core::{Dtype, Result, Tensor};
use mpi::request::{Request, Scope, scope};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Destination, Equivalence, Root, Source};

use crate::Combine;

const OP: &str = "collective";
/// The most bytes in one call. MPI counts in 32 bits.
const PIECE: usize = 32 << 20;
/// The pauses between polls, which leave a shared core to the computation. They grow as a request takes longer.
const SHORTEST_NAP: Duration = Duration::from_micros(200);
const LONGEST_NAP: Duration = Duration::from_millis(1);
/// A rank that is this late is doing something else, and is not worth a core.
const LONGEST_SPIN: Duration = Duration::from_millis(50);
const LEAVING: &str = "\0leaving";

/// What a collective does with its flat message.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Action {
    /// Its length is a multiple of the number of ranks.
    Reduce(Combine),
    Broadcast {
        root: usize,
    },
    Gather,
    /// Nothing beyond the comparison of descriptions.
    Meet,
}

/// A packed tensor in main memory, to be filled.
pub(crate) fn blank(shape: &[usize], dtype: Dtype) -> Result<Tensor> {
    ir::allocate(OP, &Spec::packed(OP, shape, dtype)?)
}

pub(crate) fn bytes(tensor: &Tensor) -> Result<&[u8]> {
    Ok(ir::array(OP, tensor)?.as_bytes())
}

pub(crate) fn bytes_mut(tensor: &mut Tensor) -> Result<&mut [u8]> {
    Ok(ir::array_mut(OP, tensor)?.into_bytes())
}

pub(crate) struct Peers<'a> {
    world: SimpleCommunicator,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    waiting: &'a AtomicUsize,
}

impl<'a> Peers<'a> {
    pub(crate) fn new(world: SimpleCommunicator, waiting: &'a AtomicUsize) -> Self {
        Self { rank: world.rank() as usize, size: world.size() as usize, world, waiting }
    }

    /// MPI's own wait would spin, and halve the speed of a computation on the same core.
    fn complete<'r, D: ?Sized, S: Scope<'r>>(&self, mut request: Request<'r, D, S>) {
        let started = Instant::now();
        while let Err(unfinished) = request.test() {
            request = unfinished;
            let so_far = started.elapsed();
            if self.waiting.load(Ordering::Relaxed) > 0 && so_far < LONGEST_SPIN {
                thread::yield_now()
            } else {
                thread::park_timeout(so_far.clamp(SHORTEST_NAP, LONGEST_NAP))
            }
        }
    }

    fn gather_into<T: Equivalence>(&self, own: &[T], all: &mut [T]) {
        scope(|scope| self.complete(self.world.immediate_all_gather_into(scope, own, all)));
    }

    /// Each rank's pair of numbers.
    pub(crate) fn gather_pairs(&self, own: [u64; 2]) -> Vec<[u64; 2]> {
        let mut all = vec![[0; 2]; self.size];
        self.gather_into(&own, all.as_flattened_mut());
        all
    }

    fn broadcast(&self, root: usize, bytes: &mut [u8]) {
        let root = self.world.process_at_rank(root as i32);
        for piece in bytes.chunks_mut(PIECE) {
            scope(|scope| self.complete(root.immediate_broadcast_into(scope, piece)));
        }
    }

    /// Fails on all ranks alike, and says how, unless all give the same `description`.
    pub(crate) fn agree(&self, description: &str) -> Result<(), String> {
        let headers = self.gather_pairs([fingerprint(description), description.len() as u64]);
        let Some(other) = headers.iter().position(|header| *header != headers[0]) else { return Ok(()) };
        let [first, second] = [0, other].map(|rank| {
            let mut text = if rank == self.rank { description.into() } else { vec![0; headers[rank][1] as usize] };
            self.broadcast(rank, &mut text);
            String::from_utf8_lossy(&text).into_owned()
        });
        if first == LEAVING || second == LEAVING {
            return Err(format!("rank {} has left the job", if first == LEAVING { 0 } else { other }));
        }
        let same = first.lines().zip(second.lines()).take_while(|(a, b)| a == b).count();
        let [first, second] = [&first, &second].map(|text| text.lines().nth(same).unwrap_or("nothing more"));
        Err(format!("the ranks disagree: rank 0 has `{first}`, but rank {other} has `{second}`"))
    }

    /// Lets any rank that still calls collectives know that this one will not.
    pub(crate) fn leave(&self) {
        let _ = self.agree(LEAVING);
    }

    pub(crate) fn perform(&self, action: Action, mut message: Tensor) -> Result<Tensor> {
        match action {
            Action::Meet => Ok(message),
            Action::Broadcast { root } => {
                self.broadcast(root, bytes_mut(&mut message)?);
                Ok(message)
            }
            Action::Gather => self.gather(&message),
            Action::Reduce(how) => self.reduce(how, &message),
        }
    }

    fn reduce(&self, how: Combine, message: &Tensor) -> Result<Tensor> {
        let dtype = message.dtype();
        let program = how.program(self.size);
        let mut answer = blank(message.shape(), dtype)?;
        let step = PIECE.next_multiple_of(self.size * dtype.size_of());
        for (given, combined) in bytes(message)?.chunks(step).zip(bytes_mut(&mut answer)?.chunks_mut(step)) {
            let len = given.len() / self.size;
            let layout = Spec::packed(OP, &[len / dtype.size_of()], dtype)?.layout;
            // The places of the other ranks' results first hold their terms of this rank's part.
            let mut others: Vec<_> = combined.chunks_mut(len).enumerate().collect();
            let own = others.remove(self.rank).1;
            self.swap(|peer| &given[peer * len..][..len], &mut others);
            let mut terms: Vec<_> = others.iter().map(|(_, term)| ArrayRef::new(term, dtype, &layout)).collect();
            terms.insert(self.rank, ArrayRef::new(&given[self.rank * len..][..len], dtype, &layout));
            map::run(&program, &[], &terms, &mut [ArrayMut::new(own, dtype, &layout)])
                .map_err(|error| ir::kernel_error(OP, &[], error))?;
            self.swap(|_| own, &mut others);
        }
        Ok(answer)
    }

    /// Sends each other rank its `outgoing` bytes, and receives its own into `incoming`. MPI's all-to-all and
    /// all-gather would also copy this rank's part to itself.
    fn swap<'m>(&self, outgoing: impl Fn(usize) -> &'m [u8], incoming: &mut [(usize, &mut [u8])]) {
        let at = |peer: usize| self.world.process_at_rank(peer as i32);
        // Each rank begins with its next neighbour, so that they do not all send to the same one.
        let peers = (1..self.size).map(|distance| (self.rank + distance) % self.size);
        scope(|scope| {
            let mut requests: Vec<_> =
                incoming.iter_mut().map(|(peer, place)| at(*peer).immediate_receive_into(scope, *place)).collect();
            requests.extend(peers.map(|peer| at(peer).immediate_send(scope, outgoing(peer))));
            requests.into_iter().for_each(|request| self.complete(request));
        });
    }

    fn gather(&self, message: &Tensor) -> Result<Tensor> {
        let mut gathered = blank(&[self.size, message.numel()], message.dtype())?;
        let own = bytes(message)?;
        let all = bytes_mut(&mut gathered)?;
        if all.len() <= PIECE {
            self.gather_into(own, all);
        } else {
            all[self.rank * own.len()..][..own.len()].copy_from_slice(own);
            all.chunks_mut(own.len()).enumerate().for_each(|(rank, row)| self.broadcast(rank, row));
        }
        Ok(gathered)
    }
}

pub(crate) fn fingerprint(text: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(text.as_bytes());
    hasher.finish()
}
