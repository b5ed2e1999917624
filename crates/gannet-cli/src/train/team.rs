//! The processes that train together: this one alone, or all the ranks that an MPI launcher started.

use std::ops::Range;

use anyhow::{Result, ensure};
use gannet::Tensor;
#[cfg(feature = "mpi")]
use gannet::dist::{DataParallel, World};
use gannet::optim::Optimizer;

/// Where Open MPI, MPICH and its relatives, MVAPICH and Slurm's `srun` tell a process how many were started.
const SIZE_VARIABLES: [&str; 4] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"];

/// Takes a step on this rank's loss, and returns the mean loss of all ranks.
pub type Update = Box<dyn Fn(Tensor) -> gannet::Result<Tensor> + Send + Sync>;

#[derive(Clone)]
pub struct Team {
    pub rank: usize,
    pub size: usize,
    #[cfg(feature = "mpi")]
    world: Option<World>,
}

impl Team {
    /// MPI is started only under a launcher.
    pub fn join() -> Result<Self> {
        let size_in = |name| Some((name, std::env::var(name).ok()?.trim().parse::<usize>().ok()?));
        let (variable, launched) = SIZE_VARIABLES.into_iter().find_map(size_in).unwrap_or_default();
        let launched = launched.max(1);
        #[cfg(feature = "mpi")]
        let (team, fix) = {
            let world = (launched > 1).then(World::init).transpose()?;
            let (rank, size) = world.as_ref().map_or((0, 1), |world| (world.rank(), world.size()));
            (
                Self { rank, size, world },
                "MPI did not join them; use the mpirun of the MPI that gannet was built with, or srun --mpi=pmix",
            )
        };
        #[cfg(not(feature = "mpi"))]
        let (team, fix) = (Self { rank: 0, size: 1 }, "this gannet has no MPI; build it with --features mpi");
        ensure!(
            team.size == launched,
            "{launched} ranks were started, but {fix} (to train each alone, unset {variable} and give each its own --out)"
        );
        Ok(team)
    }

    /// Whether this is the rank that prints and saves.
    pub fn leads(&self) -> bool {
        self.rank == 0
    }

    /// This rank's rows of a batch. The first ranks take one more if they do not come out even.
    pub fn share(&self, rows: usize) -> Range<usize> {
        let start = |rank: usize| rank * (rows / self.size) + rank.min(rows % self.size);
        start(self.rank)..start(self.rank + 1)
    }

    /// Fails on all ranks unless they give the same text.
    #[cfg_attr(not(feature = "mpi"), expect(unused_variables))]
    pub fn ensure_same(&self, text: impl FnOnce() -> Result<String>) -> Result<()> {
        #[cfg(feature = "mpi")]
        if let Some(world) = &self.world {
            world.ensure_same(&text()?).map_err(|error| anyhow::anyhow!("{}", error.message()))?;
        }
        Ok(())
    }

    /// The sum of all ranks' `value`.
    pub fn sum(&self, value: f64) -> Result<f64> {
        #[cfg(feature = "mpi")]
        if let Some(world) = &self.world {
            // As bits, which every device can hold.
            let all = world.all_gather(&Tensor::scalar(value.to_bits().cast_signed())?)?.to_vec::<i64>()?;
            return Ok(all.into_iter().map(|bits| f64::from_bits(bits.cast_unsigned())).sum());
        }
        Ok(value)
    }

    /// Whether `flag` is true on any rank.
    pub fn any(&self, flag: bool) -> Result<bool> {
        Ok(self.sum(flag.into())? > 0.0)
    }

    pub fn update_by(&self, optimizer: Optimizer) -> Result<Update> {
        #[cfg(feature = "mpi")]
        if let Some(world) = &self.world {
            let optimizer = DataParallel::new(world, optimizer)?;
            return Ok(Box::new(move |loss| optimizer.step(loss)));
        }
        Ok(Box::new(move |loss| optimizer.step(loss)))
    }
}
