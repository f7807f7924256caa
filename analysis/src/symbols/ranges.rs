//! Sorted lists of address ranges.

use std::collections::BinaryHeap;
use std::ops::Range;

/// The item that holds `address`, among disjoint ranges in order.
pub fn find<T>(sorted: &[(Range<u64>, T)], address: u64) -> Option<&(Range<u64>, T)> {
    let after = sorted.partition_point(|(range, _)| range.start <= address);
    sorted[..after].last().filter(|(range, _)| address < range.end)
}

/// The positions of the `sorted` addresses that lie in `range`.
pub fn positions_in(sorted: &[u64], range: &Range<u64>) -> Range<usize> {
    let first = sorted.partition_point(|&address| address < range.start);
    if sorted.get(first).is_none_or(|&address| address >= range.end) {
        return first..first;
    }
    first..first + sorted[first..].partition_point(|&address| address < range.end)
}

/// Makes ranges disjoint and sorts them. Where they overlap, the greatest value wins.
pub fn flatten<T: Copy + Ord>(mut claims: Vec<(Range<u64>, T)>) -> Vec<(Range<u64>, T)> {
    claims.sort_by_key(|(range, _)| range.start);
    let mut pieces: Vec<(Range<u64>, T)> = Vec::with_capacity(claims.len());
    let mut claims = claims.into_iter().peekable();
    let mut open = BinaryHeap::new();
    let mut position = 0;
    loop {
        while let Some((range, value)) = claims.next_if(|(range, _)| range.start <= position) {
            open.push((value, range.end));
        }
        while open.peek().is_some_and(|&(_, end)| end <= position) {
            open.pop();
        }
        let next_start = claims.peek().map(|(range, _)| range.start);
        position = match (open.peek(), next_start) {
            (None, None) => return pieces,
            (None, Some(start)) => start,
            (Some(&(value, end)), _) => {
                let end = end.min(next_start.unwrap_or(end));
                match pieces.last_mut() {
                    Some((last, it)) if last.end == position && *it == value => last.end = end,
                    _ => pieces.push((position..end, value)),
                }
                end
            }
        };
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn each_address_goes_to_the_greatest_claim(
            claims in prop::collection::vec((0..40u64, 0..40u64, 0..5u8), 0..12)
        ) {
            let claims: Vec<_> = claims.iter().map(|&(start, end, it)| (start..end, it)).collect();
            let pieces = flatten(claims.clone());
            for address in 0..41 {
                let holders = claims.iter().filter(|(range, _)| range.contains(&address));
                let expected = holders.map(|claim| claim.1).max();
                prop_assert_eq!(find(&pieces, address).map(|piece| piece.1), expected);
            }
        }
    }
}
