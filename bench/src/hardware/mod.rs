//! Turns a software recording into what a processor would have written for the same execution:
//! a stream for each CPU, with switches, interrupts, padding and timing packets.
//!
//! Nothing here uses ptprof's flow decoder. The caller has libipt count the result's instructions.

mod file;
mod processor;
mod walk;

use std::collections::VecDeque;
use std::path::Path;

use anyhow::Result;
use fastrand::Rng;
use ptprof_decoder::{OpenOptions, Recording};

use self::file::{Switch, Task};
use self::processor::{Processor, TICKS_PER_NS};
use self::walk::{Run, Walk};

const CPUS: usize = 2;
const MILLISECOND: u64 = 1_000_000 * TICKS_PER_NS;
const TIME_SLICE: u64 = 4 * MILLISECOND;
/// In traces from real processors, a program that is starting faults about this often.
const BYTES_BETWEEN_FAULTS: usize = 140;
const START_UP_BYTES: usize = 100_000;

/// A kind of trace.
#[derive(Clone, Copy)]
pub struct Variant {
    pub name: &'static str,
    pub description: &'static str,
    has_cycles: bool,
    /// Page faults go on until this much trace has been written.
    faulting_bytes: usize,
}

impl Variant {
    const PER_CPU: Variant = Variant {
        name: "per-cpu",
        description: "perf's default packets (MTC, PAD, a PSB every 16 KiB) on two CPUs, with page \
                      faults at start-up, an interrupt every millisecond and a switch every four",
        has_cycles: false,
        faulting_bytes: START_UP_BYTES,
    };

    pub const ALL: [Variant; 3] = [
        Variant::PER_CPU,
        Variant {
            name: "interrupted",
            description: "the per-CPU packets, and a page fault every 140 bytes from start to end",
            faulting_bytes: usize::MAX,
            ..Variant::PER_CPU
        },
        Variant {
            name: "cyc",
            description: "the per-CPU packets, and a CYC before each one that can have it",
            has_cycles: true,
            ..Variant::PER_CPU
        },
    ];
}

struct Thread<'r> {
    task: Task,
    walk: Walk<'r>,
    /// What is left of the run that was interrupted.
    rest: Option<Run>,
}

struct Machine {
    variant: Variant,
    random: Rng,
    /// The TSC, which counts core cycles too.
    now: u64,
    processors: [Processor; CPUS],
}

/// Writes to `output` the execution in the software recording at `original`.
pub fn simulate(original: &Path, variant: Variant, output: &Path) -> Result<()> {
    let recording = Recording::open(original, &OpenOptions::default())?;
    let code = crate::unpack::code(&recording);
    let streams = recording.streams().iter().filter(|stream| !stream.buffers.is_empty());
    let threads = streams.map(|stream| {
        let thread = &recording.threads()[stream.turns[0].thread.0 as usize];
        let buffers = stream.buffers.iter().map(|buffer| recording.bytes(buffer)).collect();
        let task = Task { pid: thread.pid, tid: thread.tid };
        Thread { task, walk: Walk::new(&code, buffers), rest: None }
    });
    let mut ready: VecDeque<_> = threads.collect();

    let processors = std::array::from_fn(|_| Processor::new(variant.has_cycles));
    let random = Rng::with_seed(1);
    let mut machine = Machine { variant, random, now: 1000 * MILLISECOND, processors };
    let mut switches = Vec::new();
    while let Some(mut thread) = ready.pop_front() {
        let (task, cpu) = (thread.task, machine.random.usize(..CPUS));
        switches.push(Switch { task, cpu, tsc: machine.now, is_out: false });
        machine.enter_kernel();
        if machine.run_slice(&mut thread, cpu)? {
            ready.push_back(thread);
        }
        machine.enter_kernel();
        switches.push(Switch { task, cpu, tsc: machine.now, is_out: true });
        machine.enter_kernel();
    }
    file::write(original, variant.has_cycles, &switches, &machine.processors, output)
}

impl Machine {
    /// About a microsecond passes unseen.
    fn enter_kernel(&mut self) {
        self.now += self.random.u64(1500..4500);
    }

    /// Runs a thread for one time slice, and tells whether it has more to do.
    fn run_slice(&mut self, thread: &mut Thread<'_>, cpu: usize) -> Result<bool> {
        let (slice_end, mut next_tick) = (self.now + TIME_SLICE, self.now + MILLISECOND);
        let mut next_fault = self.next_fault(cpu);
        self.processors[cpu].switch_in(self.now);
        loop {
            let Some(run) =
                thread.rest.take().map_or_else(|| thread.walk.next(), |run| Ok(Some(run)))?
            else {
                return Ok(false);
            };
            let processor = &mut self.processors[cpu];
            processor.enter(run.start, self.now);
            if (self.now < next_tick && processor.bytes.len() < next_fault) || run.instructions == 0
            {
                // About two instructions a cycle.
                self.now += u64::from(run.instructions + self.random.u32(..2)) / 2;
                if !processor.leave(run.exit, self.now) {
                    self.enter_kernel();
                }
                continue;
            }

            let rest = thread.walk.skip(run, self.random.u32(..run.instructions))?;
            processor.interrupt(rest.start, self.now);
            thread.rest = Some(rest);
            if self.now >= slice_end {
                return Ok(true);
            }
            if self.now >= next_tick {
                next_tick += MILLISECOND;
            }
            self.enter_kernel();
            self.processors[cpu].enter(rest.start, self.now);
            next_fault = self.next_fault(cpu);
        }
    }

    /// The length of this CPU's stream at the next page fault.
    fn next_fault(&mut self, cpu: usize) -> usize {
        let written: usize = self.processors.iter().map(|processor| processor.bytes.len()).sum();
        if written >= self.variant.faulting_bytes {
            return usize::MAX;
        }
        self.processors[cpu].bytes.len() + self.random.usize(1..2 * BYTES_BETWEEN_FAULTS)
    }
}
