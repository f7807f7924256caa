//! Timestamps, against perf's. CI runs these also with TSC packets only where hardware sends
//! them, so that MTC packets have to carry the time.

use std::ops::ControlFlow;

use ptprof_decoder::{Batch, Consumer, DecodeOptions, OpenOptions, Recording, decode};

use crate::checks::{FILE, record};
use crate::programs::{CALLS, FAMILY, FAMILY_CALLS};
use crate::support::Scratch;

/// The timestamps of a recording of one thread, each with the instructions of the runs before it.
#[derive(Default)]
struct Ticks {
    clock: usize,
    times: Vec<(usize, u64)>,
}

impl Consumer for Ticks {
    fn consume(&mut self, batch: &Batch<'_>) -> ControlFlow<()> {
        for piece in batch.pieces {
            let mut times = piece.times.iter();
            for step in piece.steps.iter().map(|&id| batch.steps.step(id)) {
                let runs = step.runs.iter().map(|&id| batch.steps.run(id).instructions as usize);
                self.clock += runs.sum::<usize>();
                self.times.extend(step.tick.map(|_| (self.clock, *times.next().unwrap())));
            }
        }
        ControlFlow::Continue(())
    }
}

/// Packets are timed and instructions are not, so two decoders may place a timestamp a few
/// branches apart. Each of ours must lie between perf's times for instructions that near.
fn assert_times_agree_with_perf(scratch: &Scratch) {
    const NEAR: usize = 200;
    const SLACK_NS: u64 = 1000;
    let perfs =
        Vec::from_iter(scratch.perf_instructions("time").iter().map(|line| {
            line.trim().trim_end_matches(':').replace('.', "").parse::<u64>().unwrap()
        }));
    let recording = Recording::open(&scratch.path(FILE), &OpenOptions::default()).unwrap();
    let mut ticks = [Ticks::default()];
    decode(&recording, &DecodeOptions { ticks: true, ..DecodeOptions::default() }, &mut ticks);
    let [Ticks { clock, mut times }] = ticks;
    assert_eq!(clock, perfs.len());
    assert!(times.is_sorted());
    times.retain(|&(clock, _)| (NEAR..perfs.len() - NEAR).contains(&clock));
    for &(clock, time) in &times {
        let bounds = perfs[clock - NEAR] - SLACK_NS..=perfs[clock + NEAR] + SLACK_NS;
        assert!(bounds.contains(&time), "at instruction {clock}: {time} is not in {bounds:?}");
    }
    let distinct = |mut times: Vec<u64>| {
        times.dedup();
        times.len()
    };
    let ours = distinct(times.iter().map(|&(_, time)| time).collect());
    let perfs = distinct(perfs);
    assert!(2 * ours >= perfs, "{ours} different times, where perf has {perfs}");
}

#[test]
#[ignore = "needs Intel PT and perf"]
fn times_agree_with_perf() {
    assert_times_agree_with_perf(&record(&[&CALLS.path()]));
}

#[test]
#[ignore = "needs Intel PT and perf"]
fn times_with_cycles_agree_with_perf() {
    assert_times_agree_with_perf(&record(&["--cycles", &CALLS.path()]));
}

#[test]
#[ignore = "needs Intel PT"]
fn time_tells_the_threads_of_a_cpu_apart() {
    record(&[&FAMILY.path()]).assert_calls(FAMILY_CALLS);
}
