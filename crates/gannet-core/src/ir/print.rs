//! A function as text.

use std::fmt;

use super::func::{Action, Func, Operand};

/// An operand through which gradients flow has a prime.
fn list(operands: &[Operand]) -> String {
    let name = |operand: &Operand| format!("%{}{}", operand.value, if operand.flows { "'" } else { "" });
    operands.iter().map(name).collect::<Vec<_>>().join(", ")
}

impl Action {
    /// The name of its op, or a word for what else it does.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Argument => "input",
            Self::Read(_) => "var",
            Self::Captured(_) => "captured",
            Self::Constant(_) => "constant",
            Self::Op(op) => op.name(),
            Self::Derivative(_) => "derivative",
            Self::Reread(_) => "reread",
            Self::Write(_) => "write",
            Self::Switch(_, true) => "switch_on",
            Self::Switch(_, false) => "switch_off",
        }
    }
}

impl fmt::Display for Func {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for node in &self.nodes {
            for value in node.results.clone() {
                let spec = &self.specs[value];
                let end = if value + 1 == node.results.end { " = " } else { ", " };
                write!(f, "%{value}: {}{:?}{end}", spec.dtype, spec.lengths())?;
            }
            writeln!(f, "{}({})", node.action.name().escape_debug(), list(&node.operands))?;
            let Action::Op(op) = &node.action else { continue };
            for region in op.regions() {
                region.to_string().lines().try_for_each(|line| writeln!(f, "    {line}"))?;
            }
        }
        writeln!(f, "return({})", list(&self.results))
    }
}
