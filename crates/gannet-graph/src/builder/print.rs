//! A graph as text and as Graphviz.

use std::fmt::{self, Write};

use super::graph::Body;
use super::{Graph, Node};
use crate::print::{Line, dot, text};

/// A node's shape, with names in place of the lengths that have them.
pub(crate) fn shape_of(node: &Node) -> String {
    let dimension =
        |(axis, len): (usize, &usize)| node.dimension_name(axis).map_or(len.to_string(), |name| format!("{name:?}"));
    format!("[{}]", node.shape.iter().enumerate().map(dimension).collect::<Vec<_>>().join(", "))
}

impl Graph {
    fn lines(&self) -> Vec<Line> {
        let names = |ids: &[crate::NodeId]| ids.iter().map(ToString::to_string).collect();
        let line = |node: &Node| {
            let mut detail = format!("{}{}", node.dtype.map_or("float", |dtype| dtype.name()), shape_of(node));
            if let Body::Op { op, .. } = &node.body {
                let _ = write!(detail, " {op:?}");
            }
            Line {
                defines: names(&[node.id]),
                operation: node.name().into(),
                reads: names(&node.inputs),
                detail,
                inner: Vec::new(),
            }
        };
        self.nodes().map(line).chain([Line::returning(names(self.ordered_outputs()))]).collect()
    }

    /// The graph in Graphviz's language.
    pub fn to_dot(&self) -> String {
        dot(&self.lines())
    }
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        text(&self.lines(), f)
    }
}
