//! A plan as users see it.

use std::fmt;
use std::sync::Arc;

use super::staged::Staged;
use crate::plan::Schedule;
use crate::{Graph, print};

/// The optimised steps that a compiled function or a graph runs for one signature. It prints as text, and as
/// Graphviz through [`Self::to_dot`].
#[derive(Clone)]
pub struct Plan(pub(super) Arc<Staged>);

impl Plan {
    /// One for each part of the function, if a shape that depends on values splits it.
    fn schedules(&self) -> impl Iterator<Item = &Schedule> {
        let splits = self.0.splits.iter().map(|split| &*split.segment);
        splits.chain(self.0.last_segment().ok().flatten()).map(|segment| &segment.schedule)
    }

    fn lines(&self) -> Vec<print::Line> {
        self.schedules().flat_map(Schedule::lines).collect()
    }

    /// The graph before optimisation, one node per op. Its inputs are the arguments and then the `Var`s.
    pub fn graph(&self) -> &Graph {
        self.0.graph.get_or_init(|| Graph::of_trace(&self.0.func))
    }

    /// The bytes that a run needs for intermediate values and results together. Arguments, `Var`s, constants and
    /// kernels' working space are not counted.
    pub fn peak_memory(&self) -> usize {
        self.schedules().map(Schedule::peak_memory).fold(0, usize::saturating_add)
    }

    /// How many kernels a run starts. Those of a loop's body, and of both sides of a branch, count once.
    pub fn num_steps(&self) -> usize {
        self.schedules().map(Schedule::num_steps).sum()
    }

    /// The steps in Graphviz's language.
    pub fn to_dot(&self) -> String {
        print::dot(&self.lines())
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        print::text(&self.lines(), f)
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Plan({} steps, {} bytes)", self.num_steps(), self.peak_memory())
    }
}
