//! Steps as text and as Graphviz.

use std::fmt::{self, Write};

/// One line of text, or one box of a drawing.
pub(crate) struct Line {
    /// What it defines; other lines name these among their `reads`.
    pub(crate) defines: Vec<String>,
    pub(crate) operation: String,
    pub(crate) reads: Vec<String>,
    /// Attributes and types.
    pub(crate) detail: String,
    /// The lines of the functions that it runs, which have names of their own.
    pub(crate) inner: Vec<Line>,
}

impl Line {
    pub(crate) fn returning(reads: Vec<String>) -> Self {
        Self { defines: Vec::new(), operation: "return".into(), reads, detail: String::new(), inner: Vec::new() }
    }
}

pub(crate) fn text(lines: &[Line], f: &mut fmt::Formatter<'_>) -> fmt::Result {
    indented(lines, 0, f)
}

fn indented(lines: &[Line], depth: usize, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    for Line { defines, operation, reads, detail, inner } in lines {
        let assignment = if defines.is_empty() { String::new() } else { defines.join(", ") + " = " };
        let line = format!("{assignment}{}({}) {detail}", operation.escape_debug(), reads.join(", "));
        writeln!(f, "{:depth$}{}", "", line.trim_end())?;
        indented(inner, depth + 4, f)?;
    }
    Ok(())
}

pub(crate) fn dot(lines: &[Line]) -> String {
    let mut dot = String::from("digraph {\n  node [shape=box];\n");
    let mut defined_at = std::collections::HashMap::new();
    for (number, Line { defines, operation, reads, detail, .. }) in lines.iter().enumerate() {
        let title = format!("{} {}", defines.join(", "), operation.escape_debug());
        let _ = writeln!(dot, "  n{number} [label=\"{}\\n{}\"];", escape(title.trim()), escape(detail));
        for source in reads.iter().filter_map(|read| defined_at.get(read)) {
            let _ = writeln!(dot, "  n{source} -> n{number};");
        }
        defined_at.extend(defines.iter().map(|name| (name, number)));
    }
    dot + "}\n"
}

/// Graphviz reads backslashes, quotes and HTML entities in a label.
fn escape(text: &str) -> String {
    text.replace('\\', "\\\\").replace('&', "&amp;").replace('"', "&quot;")
}
