//! Values for disjoint ranges of addresses.

use std::collections::BTreeMap;
use std::ops::Range;

/// A later range replaces what it overlaps, as mappings do.
#[derive(Clone)]
pub struct RangeMap<T> {
    /// The end and value for each start.
    ranges: BTreeMap<u64, (u64, T)>,
}

impl<T: Copy> RangeMap<T> {
    pub fn new() -> Self {
        RangeMap { ranges: BTreeMap::new() }
    }

    pub fn get(&self, address: u64) -> Option<T> {
        let (_, &(end, value)) = self.ranges.range(..=address).next_back()?;
        (address < end).then_some(value)
    }

    /// Cuts `range` into pieces that each have one value or none.
    pub fn pieces(&self, range: Range<u64>) -> Vec<(Range<u64>, Option<T>)> {
        let mut pieces = Vec::new();
        let mut rest = range;
        for (&start, &(end, value)) in self.ranges.range(..rest.end).rev() {
            if end <= rest.start || rest.is_empty() {
                break;
            }
            if end < rest.end {
                pieces.push((end..rest.end, None));
            }
            let start = start.max(rest.start);
            pieces.push((start..end.min(rest.end), Some(value)));
            rest.end = start;
        }
        if !rest.is_empty() {
            pieces.push((rest, None));
        }
        pieces.reverse();
        pieces
    }

    pub fn insert(&mut self, range: Range<u64>, value: T) {
        self.remove(range.clone());
        self.ranges.insert(range.start, (range.end, value));
    }

    pub fn remove(&mut self, range: Range<u64>) {
        while let Some((&start, &(end, value))) = self.ranges.range(..range.end).next_back() {
            if end <= range.start || range.is_empty() {
                break;
            }
            self.ranges.remove(&start);
            if start < range.start {
                self.ranges.insert(start, (range.start, value));
            }
            if end > range.end {
                self.ranges.insert(range.end, (end, value));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn agrees_with_an_array(edits: Vec<(u8, u8, Option<u8>)>, query: (u8, u8)) {
            let range = |a: u8, b: u8| u64::from(a.min(b))..u64::from(a.max(b)) + 1;
            let (mut map, mut array) = (RangeMap::new(), [None; 256]);
            for (a, b, value) in edits {
                match value {
                    Some(value) => map.insert(range(a, b), value),
                    None => map.remove(range(a, b)),
                }
                range(a, b).for_each(|address| array[address as usize] = value);
            }
            let query = range(query.0, query.1);
            let expected: Vec<_> = query.clone().map(|at| (at, array[at as usize])).collect();
            let got: Vec<_> = query.clone().map(|at| (at, map.get(at))).collect();
            prop_assert_eq!(&got, &expected);
            let pieces = map.pieces(query).into_iter();
            let got: Vec<_> = pieces.flat_map(|(at, value)| at.map(move |at| (at, value))).collect();
            prop_assert_eq!(got, expected);
        }
    }
}
