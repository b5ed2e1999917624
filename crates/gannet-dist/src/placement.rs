//! Where this rank is, and how many others share its machine and its cores.

use gannet_core::{Result, set_threads, threads};

use crate::protocol::{Peers, fingerprint};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Placement {
    pub(crate) rank: usize,
    pub(crate) size: usize,
    /// The number of lower ranks on this machine.
    pub(crate) local_rank: usize,
    /// The number of ranks, this one included, that may run on the same cores.
    sharers: usize,
}

impl Placement {
    pub(crate) fn find(peers: &Peers) -> Self {
        let rank = peers.rank;
        let size = peers.size;
        let machine = mpi::environment::processor_name().unwrap_or_default();
        let all = peers.gather_pairs([fingerprint(&machine), fingerprint(&allowed_cores().unwrap_or_default())]);
        Self {
            rank,
            size,
            local_rank: all[..rank].iter().filter(|other| other[0] == all[rank][0]).count(),
            sharers: all.iter().filter(|&&other| other == all[rank]).count(),
        }
    }

    /// Divides the cores among the ranks that share them, unless the user has chosen a number of threads.
    pub(crate) fn take_share_of_cores(&self) -> Result<()> {
        let cores = gannet_core::ir::kernels::settings::default_threads();
        let chosen = std::env::var_os("GANNET_THREADS").is_some_and(|count| !count.is_empty()) || threads() != cores;
        if chosen { Ok(()) } else { set_threads((cores / self.sharers).max(1)) }
    }
}

/// The cores that the launcher has bound this process to, where the system tells.
fn allowed_cores() -> Option<String> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    status.lines().find(|line| line.starts_with("Cpus_allowed_list")).map(String::from)
}
