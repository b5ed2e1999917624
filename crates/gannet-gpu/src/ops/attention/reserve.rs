//! Finding room in a cache for new tokens.

use crate::ir::{self, Buffer, Local, Type, Value};
use crate::{Array, Result, Script};

/// Writes the places, `row * capacity + position`, of `count` more tokens in each of `rows`, and the lengths of all rows
/// with them. It fails with `full` if they do not fit, and with `bad_row` if a row is missing or is named twice.
/// After any [failure](ir::has_failed), it reserves nothing.
pub fn reserve(
    script: &mut Script,
    [lengths, rows]: [Array; 2],
    [count, capacity]: [usize; 2],
    [full, bad_row]: [gannet_kernels::Error; 2],
    [places, new_lengths]: [Array; 2],
) -> Result {
    let (row_count, items) = (lengths.numel(), rows.numel());
    let long = |size: usize| ir::size(size).to(Type::I64);
    let row_of = |item: Value| Buffer::new(rows).load(item);
    let length_of = |row: Value| Buffer::new(lengths).load(row.to(Type::U32).min(ir::size(row_count.max(1) - 1)));
    let uses = |row: Value| {
        let uses = Local::new(Value::constant(0.0, Type::U32));
        ir::for_range(0, ir::size(items), 1, |item| ir::when(row_of(item).eq(row), || uses.set(uses.get() + 1)));
        uses.get()
    };

    script.for_each("reserve_check", items, |item| {
        let row = row_of(item);
        let exists = row.ge(0) & row.lt(long(row_count)) & uses(row).eq(1);
        let fits = length_of(row).ge(0) & length_of(row).le(long(capacity - count));
        ir::check_with(exists, bad_row);
        ir::check_with(fits, full);
    })?;
    script.for_each("reserve", places.numel() + row_count, |index| {
        let fits = !ir::has_failed();
        let store_place = || {
            let row = row_of(index / ir::size(count.max(1)));
            let token = index % ir::size(count.max(1));
            // The steps after this one cannot be stopped, so they are sent past the end, where they write nothing.
            let place =
                fits.select(row * long(capacity) + length_of(row) + token.to(Type::I64), long(row_count * capacity));
            Buffer::new(places).store(index, place);
        };
        let store_length = || {
            let row = index - ir::size(places.numel());
            let length = Buffer::new(lengths).load(row);
            let grows = fits & uses(row.to(Type::I64)).eq(1);
            Buffer::new(new_lengths).store(row, grows.select(length + long(count), length));
        };
        ir::branch(index.lt(ir::size(places.numel())), store_place, store_length);
    })
}
