//! Where an array's elements lie in its buffer.

use smallvec::SmallVec;

/// The most axes that an array may have.
pub const MAX_RANK: usize = 8;

/// A shape, or a list of axes, held inline.
pub type Dims = SmallVec<[usize; MAX_RANK]>;

/// The largest product of non-zero lengths: its size in bytes fits a `usize` for every dtype, and an `isize` for all
/// but `C128`, whose parts count as elements.
const MAX_ELEMENTS: usize = isize::MAX as usize / 8;

/// Shape, strides and offset, counted in elements.
///
/// A layout derived from another by a method here addresses only elements that the other does. Methods that take
/// axes or positions panic when these are out of range; checking users' arguments is the caller's job.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Layout {
    // Entries past `rank` stay zero, so the derived comparisons hold.
    dims: [usize; MAX_RANK],
    strides: [isize; MAX_RANK],
    offset: usize,
    numel: usize,
    rank: u8,
    contiguous: bool,
}

impl Layout {
    /// The layout of a single element with no axes.
    pub const SCALAR: Self =
        Self { dims: [0; MAX_RANK], strides: [0; MAX_RANK], offset: 0, numel: 1, rank: 0, contiguous: true };

    /// A row-major layout, or `None` if the shape has too many axes or elements.
    #[inline]
    pub fn contiguous(shape: &[usize]) -> Option<Self> {
        if shape.len() > MAX_RANK {
            return None;
        }
        let mut layout = Self { rank: shape.len() as u8, ..Self::SCALAR };
        let mut stride = 1usize;
        for (axis, &len) in shape.iter().enumerate().rev() {
            layout.dims[axis] = len;
            layout.strides[axis] = stride as isize;
            stride = stride.checked_mul(len.max(1)).filter(|&n| n <= MAX_ELEMENTS)?;
            layout.numel *= len;
        }
        Some(layout)
    }

    /// A gapless layout whose axes lie in memory in `order`, outermost first.
    pub fn ordered(shape: &[usize], order: &[usize]) -> Option<Self> {
        let in_memory = Self::contiguous(&order.iter().map(|&axis| shape[axis]).collect::<Dims>())?;
        Some(in_memory.permute(&Self::inverse_order(order)))
    }

    /// Any layout, or `None` if it has too many axes or elements or would reach below position 0.
    pub fn strided(shape: &[usize], strides: &[isize], offset: usize) -> Option<Self> {
        Self::contiguous(shape).filter(|_| shape.len() == strides.len())?;
        let mut low = isize::try_from(offset).ok()?;
        let mut high = offset as isize;
        for (&len, &stride) in shape.iter().zip(strides) {
            let reach = stride.checked_mul(len.saturating_sub(1) as isize)?;
            (low, high) = (low.checked_add(reach.min(0))?, high.checked_add(reach.max(0))?);
        }
        let axes = shape.iter().copied().zip(strides.iter().copied());
        (low >= 0 && high as usize <= MAX_ELEMENTS).then(|| Self::from_axes(axes, offset))
    }

    /// The permutation that undoes `order`.
    pub fn inverse_order(order: &[usize]) -> Dims {
        let mut inverse = Dims::from_elem(0, order.len());
        order.iter().enumerate().for_each(|(position, &axis)| inverse[axis] = position);
        inverse
    }

    fn from_axes(axes: impl Iterator<Item = (usize, isize)>, offset: usize) -> Self {
        let mut layout = Self { offset, ..Self::SCALAR };
        for (axis, (len, stride)) in axes.enumerate() {
            (layout.dims[axis], layout.strides[axis]) = (len, stride);
            layout.rank += 1;
        }
        for axis in (0..layout.rank()).rev() {
            layout.contiguous &= layout.dims[axis] == 1 || layout.strides[axis] == layout.numel as isize;
            layout.numel *= layout.dims[axis];
        }
        if layout.numel == 0 {
            (layout.offset, layout.contiguous) = (0, true);
        }
        layout
    }

    /// The length of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.dims[..self.rank()]
    }

    /// The distance between neighbours along each axis.
    #[inline]
    pub fn strides(&self) -> &[isize] {
        &self.strides[..self.rank()]
    }

    /// The position of the element whose indices are all 0.
    #[inline]
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The number of axes.
    #[inline]
    pub fn rank(&self) -> usize {
        usize::from(self.rank).min(MAX_RANK)
    }

    /// The number of elements.
    #[inline]
    pub fn numel(&self) -> usize {
        self.numel
    }

    /// Whether the elements lie in row-major order without gaps.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.contiguous
    }

    /// Whether some permutation of the axes is contiguous.
    pub fn is_dense(&self) -> bool {
        self.contiguous || self.permute(&self.memory_order()).contiguous
    }

    /// Whether some axis repeats one element.
    pub fn is_broadcast(&self) -> bool {
        self.numel > 0 && self.axes().any(|(len, stride)| len > 1 && stride == 0)
    }

    /// Whether no element is addressed twice, which is so if each stride steps over all that the narrower ones reach.
    /// Axes that interleave without touching are taken to overlap.
    pub fn is_disjoint(&self) -> bool {
        if self.contiguous {
            return true;
        }
        let mut reach = 0;
        for axis in self.memory_order().into_iter().rev().filter(|&axis| self.dims[axis] > 1) {
            let stride = self.strides[axis].unsigned_abs();
            if stride <= reach {
                return false;
            }
            reach += stride * (self.dims[axis] - 1);
        }
        true
    }

    /// Whether there are elements, and all of them are the same one.
    #[inline]
    pub fn repeats_one_element(&self) -> bool {
        self.numel > 0 && self.axes().all(|(len, stride)| len == 1 || stride == 0)
    }

    /// Length and stride of each axis.
    #[inline]
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, isize)> + ExactSizeIterator + Clone + '_ {
        self.shape().iter().copied().zip(self.strides().iter().copied())
    }

    /// One more than the highest position addressed; 0 if there are no elements.
    pub fn extent(&self) -> usize {
        let reach = |(len, stride): (usize, isize)| (len - 1) * stride.max(0) as usize;
        if self.numel == 0 { 0 } else { self.offset + 1 + self.axes().map(reach).sum::<usize>() }
    }

    /// The axes from the widest stride to the narrowest. Those of length 1 or stride 0 keep their places.
    pub fn memory_order(&self) -> Dims {
        let mut order: Dims = (0..self.rank()).collect();
        if !self.contiguous {
            let places: Dims =
                (0..self.rank()).filter(|&axis| self.dims[axis] > 1 && self.strides[axis] != 0).collect();
            let key = |axis: usize| (self.strides[axis].unsigned_abs(), MAX_RANK - axis);
            for &axis in &places {
                let wider = places.iter().filter(|&&other| key(other) > key(axis)).count();
                order[places[wider]] = axis;
            }
        }
        order
    }

    /// The same shape and memory order without gaps, repeats or offset.
    #[inline]
    pub fn packed_in_order(&self) -> Self {
        let packed = if self.contiguous {
            Self::contiguous(self.shape())
        } else {
            Self::ordered(self.shape(), &self.memory_order())
        };
        packed.expect("a layout's own shape is valid")
    }

    /// The same shape in row-major order.
    #[inline]
    pub fn packed(&self) -> Self {
        Self::contiguous(self.shape()).expect("a layout's own shape is valid")
    }

    /// The distance from [`Self::offset`] of the element that comes `flat`-th in row-major order.
    #[inline]
    pub fn distance(&self, mut flat: usize) -> isize {
        let mut distance = 0;
        for (len, stride) in self.axes().rev() {
            if flat < len {
                return distance + flat as isize * stride;
            }
            distance += (flat % len) as isize * stride;
            flat /= len;
        }
        distance
    }

    /// Axis `i` of the result is axis `order[i]` of this layout. Axes left out are held at position 0.
    pub fn permute(&self, order: &[usize]) -> Self {
        let seen = order.iter().fold(0u32, |seen, &axis| seen | 1 << axis);
        assert!(seen.count_ones() as usize == order.len(), "an axis is repeated");
        assert!((0..self.rank()).all(|axis| seen & 1 << axis != 0 || self.dims[axis] > 0), "an empty axis is left out");
        Self::from_axes(order.iter().map(|&axis| (self.shape()[axis], self.strides[axis])), self.offset)
    }

    /// Exchanges two axes.
    pub fn swap_axes(&self, a: usize, b: usize) -> Self {
        let mut order: Dims = (0..self.rank()).collect();
        order.swap(a, b);
        self.permute(&order)
    }

    /// Keeps `len` positions of `axis`: `start`, `start + step`, and so on.
    pub fn slice(&self, axis: usize, start: usize, len: usize, step: isize) -> Self {
        let (start, step) = (if len > 0 { start } else { 0 }, if len > 1 { step } else { 1 });
        let last = start as i128 + (len as i128 - 1) * step as i128;
        let old = self.shape()[axis];
        assert!(len == 0 || (start < old && len <= old && (0..old as i128).contains(&last)), "slice out of range");
        let offset = self.offset.wrapping_add_signed(start as isize * self.strides[axis]);
        Self::from_axes(self.axes().enumerate().map(|(i, a)| if i == axis { (len, a.1 * step) } else { a }), offset)
    }

    /// Holds `axis` at `index` and removes it.
    pub fn select(&self, axis: usize, index: usize) -> Self {
        let slice = self.slice(axis, index, 1, 1);
        Self::from_axes(slice.axes().enumerate().filter(|&(i, _)| i != axis).map(|(_, a)| a), slice.offset)
    }

    /// Replaces the last two axes by their main diagonal.
    pub fn diagonal(&self) -> Self {
        let (rows, columns) = (self.rank() - 2, self.rank() - 1);
        let diagonal = (self.dims[rows].min(self.dims[columns]), self.strides[rows] + self.strides[columns]);
        Self::from_axes(self.axes().take(rows).chain([diagonal]), self.offset)
    }

    /// The parts of complex elements in this layout, on a further axis of 2; `None` if there is no room for that.
    pub fn split_in_pairs(&self) -> Option<Self> {
        let shape: Dims = self.shape().iter().copied().chain([2]).collect();
        let strides: SmallVec<[isize; MAX_RANK]> =
            self.strides().iter().map(|stride| stride.wrapping_mul(2)).chain([1]).collect();
        Self::strided(&shape, &strides, 2 * self.offset)
    }

    /// The reverse of [`Self::split_in_pairs`]; `None` unless each pair along the last axis could be one element.
    pub fn joined_pairs(&self) -> Option<Self> {
        let mut axes = self.axes();
        let is_whole = |(len, stride): (usize, isize)| len <= 1 || stride % 2 == 0;
        let fits = axes.next_back()? == (2, 1) && axes.clone().all(is_whole) && self.offset.is_multiple_of(2);
        fits.then(|| Self::from_axes(axes.map(|(len, stride)| (len, stride / 2)), self.offset / 2))
    }

    /// Repeats axes of length 1 and adds leading ones, or `None` if that cannot give `shape`.
    pub fn broadcast_to(&self, shape: &[usize]) -> Option<Self> {
        let added = shape.len().checked_sub(self.rank())?;
        Self::contiguous(shape)?;
        if self.axes().zip(&shape[added..]).any(|((len, _), &wanted)| len != wanted && len != 1) {
            return None;
        }
        let stride = |axis: usize| axis.checked_sub(added).filter(|&old| self.dims[old] == shape[axis]);
        let axes = (0..shape.len()).map(|axis| (shape[axis], stride(axis).map_or(0, |old| self.strides[old])));
        Some(Self::from_axes(axes, self.offset))
    }

    /// The same elements in the same row-major order under another shape, or `None` if that takes a copy.
    pub fn reshape(&self, shape: &[usize]) -> Option<Self> {
        let packed = Self::contiguous(shape).filter(|packed| packed.numel == self.numel)?;
        if self.contiguous {
            return Some(Self { offset: self.offset, ..packed });
        }
        // Each new axis must divide what is left of one evenly spaced run.
        let [merged] = Self::merge_axes([self]);
        let mut runs = merged.axes().rev();
        let mut strides = [0; MAX_RANK];
        let (mut left, mut stride) = (1, 1);
        for (axis, &len) in shape.iter().enumerate().rev() {
            if left == 1 && len > 1 {
                (left, stride) = runs.next()?;
            }
            if !left.is_multiple_of(len) {
                return None;
            }
            strides[axis] = stride;
            (left, stride) = (left / len, stride.wrapping_mul(len as isize));
        }
        Some(Self::from_axes(shape.iter().copied().zip(strides), self.offset))
    }

    /// Drops axes of length 1 and joins neighbours that are evenly spaced in all of `layouts`, which share a shape.
    /// At least one axis remains.
    pub fn merge_axes<const N: usize>(layouts: [&Self; N]) -> [Self; N] {
        let mut merged = [Self::SCALAR; N];
        for (copy, layout) in merged.iter_mut().zip(layouts) {
            *copy = *layout;
        }
        Self::merge_axes_in_place(&mut merged);
        merged
    }

    /// [`Self::merge_axes`] for any number of layouts.
    pub fn merge_axes_in_place(layouts: &mut [Self]) {
        let Some(&first) = layouts.first() else { return };
        assert!(layouts.iter().all(|layout| layout.shape() == first.shape()), "shapes differ");
        // Each run is its length and its innermost axis.
        let mut runs = SmallVec::<[(usize, usize); MAX_RANK]>::new();
        for (axis, &len) in first.shape().iter().enumerate().filter(|&(_, &len)| len != 1) {
            let continues = |outer: usize| {
                layouts.iter().all(|layout| layout.strides[outer] == layout.strides[axis].wrapping_mul(len as isize))
            };
            match runs.last_mut() {
                Some(run) if continues(run.1) => *run = (run.0 * len, axis),
                _ => runs.push((len, axis)),
            }
        }
        for layout in layouts {
            let axes = runs.iter().map(|&(len, axis)| (len, layout.strides[axis]));
            *layout = Self::from_axes(axes.chain(runs.is_empty().then_some((1, 1))), layout.offset);
        }
    }
}

impl std::fmt::Debug for Layout {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} by {:?} at {}", self.shape(), self.strides(), self.offset)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn a_disjoint_layout_addresses_no_element_twice() {
        let mut accepted = 0;
        for code in 0..9isize.pow(3) {
            let strides = [code % 9 - 4, code / 9 % 9 - 4, (code / 81 - 4) * 3];
            let layout = Layout::strided(&[2, 3, 2], &strides, 100).unwrap();
            let distinct: HashSet<_> = (0..layout.numel()).map(|flat| layout.distance(flat)).collect();
            assert!(!layout.is_disjoint() || distinct.len() == layout.numel(), "{layout:?}");
            accepted += usize::from(layout.is_disjoint());
        }
        assert!(accepted > 50);
        assert!(!Layout::strided(&[3, 3], &[-1, 1], 2).unwrap().is_disjoint());
        assert!(Layout::contiguous(&[4, 6]).unwrap().slice(1, 5, 3, -2).swap_axes(0, 1).is_disjoint());
    }
}
