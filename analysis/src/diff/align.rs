//! Finds the same branch in two builds.
//!
//! Addresses and line numbers both move, but a function's branches stay in the same order in its
//! source. So the two sequences are aligned, as `diff` aligns lines.

use std::collections::BTreeMap;

use iced_x86::ConditionCode;

use super::snapshot::Branch;

/// How far a branch may move among those of its function. This keeps the work linear.
const MAX_DRIFT: usize = 256;

/// Pairs of indices. Copies in the same function and chain of inlined calls are paired first, and
/// then those that were inlined differently.
pub(super) fn align(old: &[Branch], new: &[Branch]) -> Vec<(usize, usize)> {
    let mut pairs = Vec::new();
    let mut is_paired = [vec![false; old.len()], vec![false; new.len()]];
    for levels in [usize::MAX, 1] {
        let mut groups: BTreeMap<_, [Vec<(usize, &Branch)>; 2]> = BTreeMap::new();
        for (run, branches) in [old, new].into_iter().enumerate() {
            for (index, branch) in branches.iter().enumerate().filter(|it| !is_paired[run][it.0]) {
                let group = groups.entry(innermost(&branch.context, levels)).or_default();
                group[run].push((index, branch));
            }
        }
        for mut group in groups.into_values() {
            for branches in &mut group {
                branches
                    .sort_by_key(|(_, it)| (innermost(&it.lines, levels), &it.context, it.offset));
            }
            for (old, new) in align_sequences(&group[0], &group[1]) {
                (is_paired[0][old], is_paired[1][new]) = (true, true);
                pairs.push((old, new));
            }
        }
    }
    pairs
}

fn innermost<T>(levels: &[T], count: usize) -> &[T] {
    &levels[levels.len().saturating_sub(count)..]
}

/// The pairs in rising order whose likenesses add up to the most.
fn align_sequences(old: &[(usize, &Branch)], new: &[(usize, &Branch)]) -> Vec<(usize, usize)> {
    if old.is_empty() || new.is_empty() {
        return Vec::new();
    }
    // Lines that were added above a function move all of it alike, and lines inside it the rest.
    let shift = |old: &Branch, new: &Branch| {
        let line =
            |branch: &Branch| branch.lines.last().map_or(branch.offset as i64, |&it| it.into());
        line(new).wrapping_sub(line(old))
    };
    let shifts = [0, shift(old[0].1, new[0].1), shift(old[old.len() - 1].1, new[new.len() - 1].1)];
    let likeness = |old: &Branch, new: &Branch| {
        let same_sides = same_destinations(old, new).into_iter().max().unwrap_or(0);
        let counts = |branch: &Branch| branch.sides.each_ref().map(|side| side.count);
        let evidence = same_sides
            + 2 * u32::from(shifts.contains(&shift(old, new)))
            + u32::from(old.offset == new.offset)
            + u32::from(old.block_length == new.block_length)
            + u32::from(
                old.condition == new.condition || is_negation(old.condition, new.condition),
            )
            + u32::from(old.executions() == new.executions())
            + u32::from(counts(old) == counts(new));
        // Any one of these is as likely to be chance.
        evidence.saturating_sub(2).pow(2)
    };

    // Row `i` has the best sums for the first `i` old branches, in a band round the diagonal.
    let band = |i: usize| {
        let middle = i * new.len() / old.len();
        middle.saturating_sub(MAX_DRIFT)..=(middle + MAX_DRIFT).min(new.len())
    };
    let mut rows: Vec<Vec<u32>> = Vec::with_capacity(old.len() + 1);
    let best = |rows: &[Vec<u32>], i: usize, j: usize| {
        let row = &rows[i];
        j.checked_sub(*band(i).start()).map_or(0, |column| row[column.min(row.len() - 1)])
    };
    rows.push(vec![0]);
    for i in 1..=old.len() {
        let mut sum = 0;
        let row = band(i).map(|j| {
            let paired = |j| best(&rows, i - 1, j) + likeness(old[i - 1].1, new[j].1);
            sum = sum.max(best(&rows, i - 1, j)).max(j.checked_sub(1).map_or(0, paired));
            sum
        });
        let row = row.collect();
        rows.push(row);
    }

    let (mut i, mut j, mut pairs) = (old.len(), new.len(), Vec::new());
    while i > 0 && j > 0 {
        let sum = best(&rows, i, j);
        if sum <= best(&rows, i - 1, j) {
            i -= 1;
        } else if sum == best(&rows, i, j - 1) {
            j -= 1;
        } else {
            (i, j) = (i - 1, j - 1);
            pairs.push((old[i].0, new[j].0));
        }
    }
    pairs
}

/// How many sides lead to the same place: as they are, and with the new ones swapped.
fn same_destinations(old: &Branch, new: &Branch) -> [u32; 2] {
    let is_same = |side: usize, swap: usize| {
        let destination = &old.sides[side].destination;
        u32::from(destination.is_some() && *destination == new.sides[side ^ swap].destination)
    };
    [0, 1].map(|swap| is_same(0, swap) + is_same(1, swap))
}

/// Whether the compiler turned the branch round, so that jumping now means falling through.
pub(super) fn is_turned(old: &Branch, new: &Branch) -> bool {
    let [straight, crossed] = same_destinations(old, new);
    let jumps_mostly = |branch: &Branch| branch.sides[1].count > branch.sides[0].count;
    if straight != crossed {
        crossed > straight
    } else if old.condition == new.condition || is_negation(old.condition, new.condition) {
        old.condition != new.condition
    } else {
        jumps_mostly(old) != jumps_mostly(new)
    }
}

fn is_negation(one: ConditionCode, other: ConditionCode) -> bool {
    use ConditionCode as C;
    const OPPOSITES: [(C, C); 8] = [
        (C::o, C::no),
        (C::b, C::ae),
        (C::e, C::ne),
        (C::be, C::a),
        (C::s, C::ns),
        (C::p, C::np),
        (C::l, C::ge),
        (C::le, C::g),
    ];
    OPPOSITES.contains(&(one, other)) || OPPOSITES.contains(&(other, one))
}
