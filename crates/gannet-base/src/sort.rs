//! Sorting bookkeeping by a number, with one copy of the sort's code. The standard sort is compiled anew for each
//! closure, which takes a fifth of a second each time.

use smallvec::SmallVec;

/// Sorts `items` by `key`. Equal ones keep their order.
pub fn sort_by_number<T>(items: &mut [T], key: impl Fn(&T) -> u64) {
    if items.is_sorted_by_key(&key) {
        return;
    }
    let mut order = SmallVec::<[(u64, usize); 32]>::with_capacity(items.len());
    for (place, item) in items.iter().enumerate() {
        order.push((key(item), place));
    }
    arrange(&mut order, &mut |a, b| items.swap(a, b));
}

/// Sorts the keys, which come with their places, and makes the swaps that bring the items into that order.
#[inline(never)]
fn arrange(order: &mut [(u64, usize)], swap: &mut dyn FnMut(usize, usize)) {
    order.sort_unstable();
    for start in 0..order.len() {
        let mut place = start;
        loop {
            let source = std::mem::replace(&mut order[place].1, place);
            if source == start {
                break;
            }
            swap(place, source);
            place = source;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_the_standard_sort() {
        for len in 0..70u64 {
            let mut items: Vec<_> = (0..len).map(|place| (place * 7919 % 13, place)).collect();
            let mut expected = items.clone();
            expected.sort_by_key(|item| item.0);
            sort_by_number(&mut items, |item| item.0);
            assert_eq!(items, expected);
        }
    }
}
