//! A map from disjoint address ranges to values.

use std::collections::BTreeMap;
use std::ops::Range;

/// A value does not depend on where its range begins, so ranges can be cut freely.
#[derive(Clone)]
pub struct RangeMap<V>(BTreeMap<u64, (u64, V)>);

impl<V> Default for RangeMap<V> {
    fn default() -> Self {
        RangeMap(BTreeMap::new())
    }
}

impl<V: Copy> RangeMap<V> {
    /// The value at `address`.
    pub fn get(&self, address: u64) -> Option<V> {
        let (_, &(end, value)) = self.0.range(..=address).next_back()?;
        (address < end).then_some(value)
    }

    /// The whole of `range` in order, cut where values change, with `None` for holes.
    pub fn cover(&self, range: Range<u64>) -> Vec<(Range<u64>, Option<V>)> {
        let mut parts = Vec::new();
        if range.is_empty() {
            return parts;
        }
        let before = self.0.range(..range.start).next_back();
        let mut reached = range.start;
        for (&start, &(end, value)) in before.into_iter().chain(self.0.range(range.clone())) {
            if start > reached {
                parts.push((reached..start, None));
                reached = start;
            }
            if end > reached {
                parts.push((reached..end.min(range.end), Some(value)));
                reached = end;
            }
        }
        if reached < range.end {
            parts.push((reached..range.end, None));
        }
        parts
    }

    /// Replaces whatever `range` held.
    pub fn insert(&mut self, range: Range<u64>, value: V) {
        if !range.is_empty() {
            self.remove(range.clone());
            self.0.insert(range.start, (range.end, value));
        }
    }

    /// Makes `range` a hole.
    pub fn remove(&mut self, range: Range<u64>) {
        if range.is_empty() {
            return;
        }
        self.cut_at(range.start);
        self.cut_at(range.end);
        while let Some((&start, _)) = self.0.range(range.clone()).next() {
            self.0.remove(&start);
        }
    }

    fn cut_at(&mut self, address: u64) {
        if let Some((_, entry)) = self.0.range_mut(..address).next_back()
            && entry.0 > address
        {
            let upper = *entry;
            entry.0 = address;
            self.0.insert(address, upper);
        }
    }

    /// The ranges that have a value, in order.
    pub fn iter(&self) -> impl Iterator<Item = (Range<u64>, V)> {
        self.0.iter().map(|(&start, &(end, value))| (start..end, value))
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
            let (mut map, mut array) = (RangeMap::default(), [None; 256]);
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
            let pieces = map.cover(query).into_iter();
            let got: Vec<_> = pieces.flat_map(|(at, value)| at.map(move |at| (at, value))).collect();
            prop_assert_eq!(got, expected);
        }
    }
}
