//! Decodes the slices of one batch, several at a time.

use arrayvec::ArrayVec;
use rustc_hash::FxHashMap;

use super::engine::Engine;
use super::follower::Shared;
use super::hot::{LANES, LOGGED_PHRASES, PHRASES, SINGLES, replay};
use super::lane::{Lane, TimeNeeds};
use super::leg::Drafts;
use crate::Slice;

/// Leaves a draft for each slice in `drafts`, in order.
pub(super) fn decode_slices(
    shared: &mut Shared<'_, '_>,
    slices: &[Slice],
    needs: TimeNeeds,
    drafts: &mut Drafts,
) {
    let mut stretches = stretches(slices).into_iter();
    #[cfg(feature = "libipt")]
    if shared.engine.graph.recording.decoder() == crate::Decoder::Libipt {
        for stretch in stretches.by_ref() {
            super::libipt::decode_stretch(shared, &stretch, needs, drafts);
        }
    }
    let mut lanes: Vec<Lane<'_>> = Vec::with_capacity(LANES);
    let most_lanes = if shared.engine.table.is_large() { LANES } else { LANES / 2 };
    loop {
        lanes.retain_mut(|lane| {
            let follower = &lane.follower;
            let is_ready = !follower.track.has_missed
                && follower.overrun().is_none()
                && shared.engine.has_keys();
            is_ready || prepare(lane, shared, drafts)
        });
        while lanes.len() < most_lanes
            && let Some(stretch) = stretches.next()
        {
            let mut lane = Lane::new(shared, &stretch, needs, drafts);
            if prepare(&mut lane, shared, drafts) {
                lanes.push(lane);
            }
        }
        if lanes.is_empty() {
            break;
        }
        let mut tracks: ArrayVec<_, LANES> =
            lanes.iter_mut().map(|lane| &mut lane.follower.track).collect();
        match &mut *shared.engine {
            engine if !engine.has_keys() => {}
            Engine { trainer: None, table, .. } => _ = replay::<SINGLES>(table, &mut tracks),
            Engine { trainer: Some(trainer), table, .. } => {
                let moves = match (trainer.is_sampling(), trainer.do_phrases_pay) {
                    (true, _) => replay::<LOGGED_PHRASES>(table, &mut tracks),
                    (false, true) => replay::<PHRASES>(table, &mut tracks),
                    (false, false) => replay::<SINGLES>(table, &mut tracks),
                };
                trainer.count(moves, &mut tracks);
            }
        }
    }
    if let Engine { trainer: Some(trainer), table, graph, .. } = shared.engine {
        trainer.learn(table, &mut graph.steps, shared.boundaries);
    }
    drafts.finished.sort_unstable_by_key(|(slice, _)| *slice);
}

/// Returns whether the lane has more work for the hot loop.
fn prepare<'r>(lane: &mut Lane<'r>, shared: &mut Shared<'_, 'r>, drafts: &mut Drafts) -> bool {
    let has_work = lane.prepare(shared, drafts);
    if !has_work && let Some(trainer) = &mut shared.engine.trainer {
        trainer.keep(&mut lane.follower.track);
    }
    has_work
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
