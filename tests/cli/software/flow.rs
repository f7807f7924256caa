//! Decodes the recording that a test has made.

use std::collections::HashMap;
use std::ops::ControlFlow;

use ptprof_decoder::{
    Batch, CodeAddress, Consumer, DecodeOptions, Event, Object, OpenOptions, Recording, Steps,
    decode,
};

use crate::support::Scratch;

/// Longer flows are only counted.
const SEQUENCE_LIMIT: usize = 1_000_000;

/// What a complete recording without gaps says has run.
pub struct Flow {
    pub recording: Recording,
    /// The run-time address and the place of each instruction, up to a limit.
    pub sequence: Vec<(u64, CodeAddress)>,
    counts: HashMap<CodeAddress, u64>,
}

#[derive(Default)]
struct Collector {
    sequence: Vec<(u64, CodeAddress)>,
    step_counts: Vec<u64>,
    counts: HashMap<CodeAddress, u64>,
    gaps: Vec<Event>,
}

fn instructions(steps: &Steps, step: usize) -> impl Iterator<Item = (u64, CodeAddress)> {
    steps.step(ptprof_decoder::StepId(step as u32)).runs.iter().flat_map(|&run| {
        let run = steps.run(run);
        let instructions = run.block.instructions().take(run.instructions as usize);
        instructions.map(|instruction| (run.entry + u64::from(instruction.offset), instruction.at))
    })
}

impl Consumer for Collector {
    fn consume(&mut self, batch: &Batch<'_>) -> ControlFlow<()> {
        self.step_counts.resize(batch.steps.step_count(), 0);
        for piece in batch.pieces {
            let events = piece.events.iter().map(|(_, event)| event);
            self.gaps.extend(events.filter(|event| matches!(event, Event::Gap(_))).cloned());
            for step in &piece.steps {
                self.step_counts[step.0 as usize] += 1;
                if self.sequence.len() < SEQUENCE_LIMIT {
                    self.sequence.extend(instructions(batch.steps, step.0 as usize));
                }
            }
        }
        ControlFlow::Continue(())
    }

    fn retire(&mut self, steps: &Steps) {
        for (step, count) in self.step_counts.drain(..).enumerate() {
            for (_, at) in instructions(steps, step) {
                *self.counts.entry(at).or_default() += count;
            }
        }
    }
}

impl Flow {
    /// Decodes `ptprof.data`, and asserts that nothing is missing from it.
    #[track_caller]
    pub fn of(scratch: &Scratch) -> Self {
        let recording = open(scratch);
        assert_eq!(recording.info().incomplete, None);
        let mut collectors = [Collector::default()];
        decode(&recording, &DecodeOptions::default(), &mut collectors);
        let [Collector { sequence, counts, gaps, .. }] = collectors;
        assert!(gaps.is_empty(), "{} gaps, from {:x?}", gaps.len(), &gaps[..gaps.len().min(5)]);
        Flow { recording, sequence, counts }
    }

    /// How many instructions ran at the wanted addresses of the wanted objects.
    pub fn count(&self, is_wanted: impl Fn(&Object, u64) -> bool) -> u64 {
        let objects = self.recording.objects();
        let is_wanted = |at: &CodeAddress| is_wanted(&objects[at.object.0 as usize], at.address);
        self.counts.iter().filter(|(at, _)| is_wanted(at)).map(|(_, count)| count).sum()
    }
}

pub fn open(scratch: &Scratch) -> Recording {
    Recording::open(&scratch.path("ptprof.data"), &OpenOptions::default()).unwrap()
}
