//! The kernel for few rows or columns, where memory sets the speed: decoding, and convolution in narrow groups.
//!
//! A team of threads sums one column of a few rows, each member taking its share of the terms.

use super::matrices::{BATCH, COLUMN, ROW};
use super::{Multiplication, Parts, Target};
use crate::ir::{self, Local, Value};
use crate::{Result, Script};

const THREADS: u32 = 256;
/// About how many threads keep a large card busy.
const BUSY_THREADS: usize = 1 << 17;
/// The fewest terms of a thread that pay for a second pass, and the most that it takes.
const SHORTEST_RUN: usize = 32;
const LONGEST_RUN: usize = 4096;

#[derive(Clone, Copy)]
struct Teams {
    /// The rows of a team.
    rows: u32,
    /// The threads of a team.
    members: u32,
    /// Whether a team's threads are neighbours, as its terms are in memory, rather than the teams.
    along_depth: bool,
    /// Whether the batch's matrices lie side by side, like the groups of an image's channels.
    interleaved: bool,
}

pub(super) fn run(script: &mut Script, product: Multiplication) -> Result {
    let [batch, rows, columns] = product.out.shape();
    let depth = product.depth();
    let interleaved = rows > 1 && product.out.is_closer_along(BATCH, ROW);
    let (product, rows, columns) =
        if columns < rows && !interleaved { (product.transposed(), columns, rows) } else { (product, rows, columns) };
    let together = match rows {
        1 => 1,
        5..=8 => 8,
        _ => 4,
    };
    let count = batch * rows.div_ceil(together) * columns;
    let along_depth = !interleaved && depth >= 32 && product.right.is_closer_along(ROW, COLUMN);
    let members = match along_depth {
        true => 32,
        false if depth < 32 || count >= BUSY_THREADS => 1,
        false => 8,
    };
    let run = depth.div_ceil(members);
    let parts = (BUSY_THREADS / (count * members)).min(run / SHORTEST_RUN).max(run.div_ceil(LONGEST_RUN));
    let teams = Teams { rows: together as u32, members: members as u32, along_depth, interleaved };
    product.in_parts(script, run.div_ceil(parts) * members, |script, parts| launch(script, parts, teams))
}

fn launch(script: &mut Script, parts: &Parts, teams: Teams) -> Result {
    let product = parts.product;
    let members = teams.members;
    let per_group = THREADS / teams.members;
    let batch = product.left.shape()[BATCH];
    let [_, rows, columns] = product.out.shape();
    let blocks = rows.div_ceil(teams.rows as usize);
    let groups = (batch * blocks * columns).div_ceil(per_group as usize);
    // Several loads of the large factor are under way at once.
    let unrolled = if teams.rows == 1 { 4 } else { 2 };
    script.launch("thin_product", parts.count * groups, THREADS, || {
        let group = ir::unravel(ir::group(), &[parts.count, groups]);
        let thread = ir::thread();
        let (member, team, apart) = if teams.along_depth {
            (thread % members, thread / members, 1)
        } else {
            (thread / per_group, thread % per_group, per_group)
        };
        let team = group[1] * per_group + team;
        let count = ir::size(batch * blocks * columns);
        let order = if teams.interleaved { [blocks, batch, columns] } else { [batch, blocks, columns] };
        let place = ir::unravel(team.min(count - 1), &order);
        let (matrix, block) = if teams.interleaved { (place[1], place[0]) } else { (place[0], place[1]) };

        let left = product.left.bind();
        let right = product.right.bind();
        let height = ir::size(rows);
        let corner = left.matrix(matrix);
        let column = right.matrix(matrix) + right.along(COLUMN, place[2]);
        let rows: Vec<_> = (0..teams.rows).map(|row| block * teams.rows + row).collect();
        let lines: Vec<_> = rows.iter().map(|&row| corner + left.along(ROW, row.min(height - 1))).collect();
        let sums: Vec<_> = rows.iter().map(|_| Local::new(Value::constant(0.0, product.sum_type()))).collect();
        let (first, end) = parts.range(group[0]);
        ir::for_range(first + member, end, members * unrolled, |step| {
            let mut values: Vec<_> = sums.iter().map(|sum| sum.get()).collect();
            for turn in 0..unrolled {
                let term = step + turn * members;
                let (term, counts) = if turn == 0 { (term, true.into()) } else { (term.min(end - 1), term.lt(end)) };
                let factor = right.fetch(column + right.along(ROW, term), counts).value();
                let term = left.along(COLUMN, term);
                for (value, &line) in values.iter_mut().zip(&lines) {
                    *value = left.fetch(line + term, counts).value().mul_add(factor, *value);
                }
            }
            sums.iter().zip(values).for_each(|(sum, value)| sum.set(value));
        });

        let total = |sum: &Local| ir::across(members, apart, [sum.get()], |[a], [b]| [a + b])[0];
        let totals: Vec<_> = sums.iter().map(total).collect();
        ir::when(team.lt(count) & member.eq(0), || {
            Target::new(product)
                .store_grid(group[0] * ir::size(batch) + matrix, [&rows, &[place[2]]], |row, _| totals[row]);
        });
    })
}
