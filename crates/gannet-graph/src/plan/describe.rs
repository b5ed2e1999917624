//! A plan in words.

use super::{Group, Schedule, Step, Storage, Value, Work};
use crate::print::Line;

impl Step {
    /// The ops that it stands for.
    pub(super) fn name(&self) -> String {
        let names = |group: &Group| group.names.join("+");
        match &self.work {
            Work::Op(op) | Work::Routine(op, _) => op.name().into(),
            Work::Copy => "copy".into(),
            Work::Fused(group) => names(group),
            Work::Epilogue { op, group, .. } => format!("{}+{}", op.name(), names(group)),
            Work::Reduce { group, fold, .. } => format!("{}+{}", names(group), format!("{fold:?}").to_lowercase()),
        }
    }
}

impl Schedule {
    pub(crate) fn lines(&self) -> Vec<Line> {
        let names = |values: &[Value]| values.iter().map(|value| format!("b{}", value.buffer)).collect();
        let kind = |buffer: usize| {
            let (spec, storage) = (&self.buffers[buffer].spec, &self.buffers[buffer].storage);
            let place = match storage {
                Storage::Arena(start) => format!(" at {start}"),
                Storage::Alias(other) => format!(" in b{other}"),
                _ => String::new(),
            };
            format!("{}{:?}{place}", spec.dtype, spec.shape())
        };
        let (readers, mut lines) = (self.readers(), Vec::new());
        for (buffer, entry) in self.buffers.iter().enumerate().filter(|&(buffer, _)| readers[buffer].is_some()) {
            let operation = match entry.storage {
                Storage::Argument(_) => "input",
                Storage::Written(_) => "state",
                Storage::Constant(_) => "constant",
                _ => continue,
            };
            lines.push(Line {
                defines: vec![format!("b{buffer}")],
                operation: operation.into(),
                reads: Vec::new(),
                detail: kind(buffer),
                inner: Vec::new(),
            });
        }
        for step in &self.steps {
            let mut detail = step.outputs.iter().map(|output| kind(output.buffer)).collect::<Vec<_>>().join(", ");
            if let Work::Fused(group) | Work::Epilogue { group, .. } | Work::Reduce { group, .. } = &step.work {
                detail += &format!(" {:?}", group.program);
            }
            lines.push(Line {
                defines: names(&step.outputs),
                operation: step.name(),
                reads: names(&step.inputs),
                detail,
                inner: step.inner_plans().iter().flat_map(|plan| plan.lines()).collect(),
            });
        }
        lines.push(Line::returning(names(&self.results)));
        lines
    }
}
