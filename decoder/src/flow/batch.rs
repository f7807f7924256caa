//! Decodes the slices of one batch, several at a time.

use rustc_hash::FxHashMap;

use super::follower::Shared;
use super::hot::replay;
use super::lane::{Lane, TimeNeeds};
use super::leg::Drafts;
use crate::Slice;

/// More lanes than this run out of registers.
const LANES: usize = 4;

/// Leaves a draft for each slice in `drafts`, in order.
pub(super) fn decode_slices(
    shared: &mut Shared<'_, '_>,
    slices: &[Slice],
    needs: TimeNeeds,
    drafts: &mut Drafts,
) {
    let mut stretches = stretches(slices).into_iter();
    let mut lanes: Vec<Lane<'_>> = Vec::with_capacity(LANES);
    loop {
        lanes.retain_mut(|lane| !lane.follower.track.has_missed || lane.prepare(shared, drafts));
        while lanes.len() < LANES
            && let Some(stretch) = stretches.next()
        {
            let mut lane = Lane::new(shared, &stretch, needs, drafts);
            if lane.prepare(shared, drafts) {
                lanes.push(lane);
            }
        }
        let table = &shared.engine.table;
        match &mut lanes[..] {
            [] => break,
            [a] => replay(table, [a].map(|lane| &mut lane.follower.track)),
            [a, b] => replay(table, [a, b].map(|lane| &mut lane.follower.track)),
            [a, b, c] => replay(table, [a, b, c].map(|lane| &mut lane.follower.track)),
            [a, b, c, d, ..] => replay(table, [a, b, c, d].map(|lane| &mut lane.follower.track)),
        }
        // A lane that loops without a miss must be looked at too.
        lanes.retain_mut(|lane| !lane.follower.is_looping() || lane.prepare(shared, drafts));
    }
    drafts.finished.sort_unstable_by_key(|(slice, _)| *slice);
}

/// Groups the slices that one lane should read in a row: a slice that does not begin at a PSB
/// needs the state that the bytes before it leave.
fn stretches(slices: &[Slice]) -> Vec<Vec<(usize, &Slice)>> {
    let mut stretches: Vec<Vec<(usize, &Slice)>> = Vec::new();
    let mut by_end: FxHashMap<(usize, u64), usize> = FxHashMap::default();
    for (index, slice) in slices.iter().enumerate() {
        let before = by_end.remove(&(slice.stream, slice.range.start));
        let stretch = before.filter(|_| slice.sync < slice.range.start).unwrap_or_else(|| {
            stretches.push(Vec::new());
            stretches.len() - 1
        });
        stretches[stretch].push((index, slice));
        by_end.insert((slice.stream, slice.range.end), stretch);
    }
    stretches
}
