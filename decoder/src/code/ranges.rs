//! A map from disjoint address ranges to values.

use std::collections::BTreeMap;
use std::ops::Range;

/// A value does not depend on where its range begins, so ranges can be cut freely.
pub(super) struct RangeMap<V>(BTreeMap<u64, (u64, V)>);

impl<V> Default for RangeMap<V> {
    fn default() -> Self {
        RangeMap(BTreeMap::new())
    }
}

impl<V: Copy> RangeMap<V> {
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
        if range.is_empty() {
            return;
        }
        self.cut_at(range.start);
        self.cut_at(range.end);
        while let Some((&start, _)) = self.0.range(range.clone()).next() {
            self.0.remove(&start);
        }
        self.0.insert(range.start, (range.end, value));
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

    pub fn iter(&self) -> impl Iterator<Item = (Range<u64>, V)> {
        self.0.iter().map(|(&start, &(end, value))| (start..end, value))
    }
}
