//! Decodes the slices of one batch, several at a time.

use rustc_hash::FxHashMap;

use super::engine::Engine;
use super::follower::Shared;
use super::hot::replay;
use super::lane::{Lane, TimeNeeds};
use super::leg::Drafts;
use crate::Slice;

/// Four lanes hide the latency of the second-level cache. More help with large programs.
const LANES: usize = 6;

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
    loop {
        lanes.retain_mut(|lane| {
            let follower = &lane.follower;
            let is_ready =
                !follower.track.has_missed && !follower.is_looping() && shared.engine.has_keys();
            is_ready || prepare(lane, shared, drafts)
        });
        while lanes.len() < LANES
            && let Some(stretch) = stretches.next()
        {
            let mut lane = Lane::new(shared, &stretch, needs, drafts);
            if prepare(&mut lane, shared, drafts) {
                lanes.push(lane);
            }
        }
        match lanes.len() {
            0 => break,
            _ if !shared.engine.has_keys() => {}
            1 => advance::<1>(shared.engine, &mut lanes),
            2 | 3 => advance::<2>(shared.engine, &mut lanes),
            4..LANES => advance::<4>(shared.engine, &mut lanes),
            _ => advance::<LANES>(shared.engine, &mut lanes),
        }
    }
    drafts.finished.sort_unstable_by_key(|(slice, _)| *slice);
}

/// Returns whether the lane has more work for the hot loop.
fn prepare<'r>(lane: &mut Lane<'r>, shared: &mut Shared<'_, 'r>, drafts: &mut Drafts) -> bool {
    let has_work = lane.prepare(shared, drafts);
    if has_work && let Engine { trainer: Some(trainer), table, graph, .. } = shared.engine {
        trainer.offer(&mut lane.follower.track, table, &mut graph.steps, shared.ends_step);
    }
    has_work
}

/// Runs the hot loop on the newest `COUNT` lanes, which have the most left to do.
fn advance<const COUNT: usize>(engine: &Engine<'_>, lanes: &mut [Lane<'_>]) {
    let lanes = lanes.last_chunk_mut::<COUNT>().expect("there are that many");
    let tracks = lanes.each_mut().map(|lane| &mut lane.follower.track);
    match engine.trainer {
        Some(_) => replay::<COUNT, true>(&engine.table, tracks),
        None => replay::<COUNT, false>(&engine.table, tracks),
    }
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
