//! The events and rings that trace a set of threads and all that they start.
//!
//! The kernel lets an event follow new threads only if it is bound to a CPU, so each CPU has:
//!
//! ```text
//! intel_pt ─────────┬─> trace ring     packets; wakes the recorder at a watermark
//! switch reporter ──┘   and its records: switches and losses
//! change reporter ────> change ring    mmap, fork, exec, exit; wakes it at each record, so that
//!                                      files and code are copied before they go away
//! ```
//!
//! The reporters are events of their own because the kernel disables `intel_pt` when it overflows.

use std::io;
use std::time::Duration;

use perf_event_open_sys::bindings::{PERF_COUNT_SW_DUMMY, PERF_TYPE_SOFTWARE, perf_event_attr};
use ptprof_decoder::perf::layout::sample;

use super::pmu::online_cpus;
use super::problem::Problem;
use crate::clock::TscClock;
use crate::os::perf_event::{self, Event, RecordRing, TraceRing};
use crate::os::{PAGE_SIZE, RaisedLimit};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
/// A trace buffer of this size bridges some 10 ms of the densest trace.
pub(super) const AMPLE_BUFFER: u64 = 4 * MIB;

/// How to trace.
#[derive(Clone, Default)]
pub(super) struct Settings {
    pub event_type: u32,
    pub config: u64,
    pub traces_kernel: bool,
    pub is_snapshot: bool,
    /// Else tracing starts with [`Tracer::set_enabled`].
    pub starts_at_exec: bool,
    /// In the kernel's syntax; empty for none.
    pub filter: String,
    pub buffer_size: Option<u64>,
}

/// Bytes for each ring of a CPU.
#[derive(Clone, Copy)]
struct Sizes {
    trace: u64,
    switches: u64,
    changes: u64,
}

impl Sizes {
    /// What to try, largest first. Only the kernel knows how much of the lock limit is free.
    fn candidates(wanted: Option<u64>, cpus: usize) -> impl Iterator<Item = Sizes> {
        let (largest, smallest) = match wanted {
            Some(size) => [size.clamp(2 * PAGE_SIZE, 1 << 40).next_power_of_two(); 2].into(),
            None => ((256 * MIB / cpus as u64).clamp(AMPLE_BUFFER, 16 * MIB), 64 * KIB),
        };
        (smallest.ilog2()..=largest.ilog2()).rev().flat_map(|power| {
            let trace = 1 << power;
            let side_bands = [(2 * MIB, 512 * KIB), (256 * KIB, 128 * KIB), (64 * KIB, 32 * KIB)];
            let suits = move |&(switches, _): &(u64, u64)| {
                (trace.min(AMPLE_BUFFER) / 16..=trace.max(256 * KIB)).contains(&switches)
            };
            let sizes = move |(switches, changes)| Sizes { trace, switches, changes };
            side_bands.into_iter().filter(suits).map(sizes)
        })
    }
}

/// The events of one thread on one CPU.
struct Events {
    trace: Event,
    switches: Event,
    changes: Event,
}

impl Events {
    fn open(settings: &Settings, sizes: Sizes, tid: u32, cpu: u32) -> Result<Self, Problem> {
        let mut base = perf_event_attr {
            type_: PERF_TYPE_SOFTWARE,
            config: PERF_COUNT_SW_DUMMY.into(),
            sample_type: sample::TID | sample::TIME | sample::CPU | sample::IDENTIFIER,
            ..Default::default()
        };
        base.sample_period = 1;
        base.set_sample_id_all(1);
        base.set_inherit(1);
        base.set_exclude_kernel(1);
        base.set_exclude_hv(1);
        base.set_watermark(1);

        let mut trace =
            perf_event_attr { type_: settings.event_type, config: settings.config, ..base };
        trace.set_disabled(1);
        trace.set_enable_on_exec(settings.starts_at_exec.into());
        trace.set_exclude_kernel((!settings.traces_kernel).into());
        trace.wakeup_watermark = (sizes.switches / 4) as u32;
        // The driver hands over the ring in regions of this size, so small ones waste the least.
        if !settings.is_snapshot {
            trace.aux_watermark = (sizes.trace / 8).clamp(PAGE_SIZE, MIB) as u32;
        }

        let mut switches = base;
        switches.set_context_switch(1);

        let mut changes = base;
        changes.wakeup_watermark = 1;
        changes.set_mmap(1);
        changes.set_mmap2(1);
        changes.set_comm(1);
        changes.set_comm_exec(1);
        changes.set_task(1);

        let open = |attr| {
            Event::open(attr, tid, cpu)
                .map_err(|error| Problem::from_open(error, tid, settings.traces_kernel))
        };
        // In this order, a thread that inherits the trace event has the others too.
        let events =
            Events { changes: open(changes)?, switches: open(switches)?, trace: open(trace)? };
        if !settings.filter.is_empty() {
            events.trace.set_filter(&settings.filter).map_err(Problem::Rejected)?;
        }
        Ok(events)
    }
}

/// The rings of one CPU.
pub(super) struct Cpu {
    pub number: u32,
    pub trace: TraceRing,
    pub changes: RecordRing,
    /// For each thread that was attached to. The first owns the rings.
    events: Vec<Events>,
    /// The first of `events` that still has a thread.
    live: usize,
}

impl Cpu {
    fn open(settings: &Settings, sizes: Sizes, tid: u32, number: u32) -> Result<Self, Problem> {
        let events = Events::open(settings, sizes, tid, number)?;
        let map = || {
            let changes = RecordRing::map(&events.changes, sizes.changes)?;
            let records = RecordRing::map(&events.trace, sizes.switches)?;
            let trace = TraceRing::map(&events.trace, records, sizes.trace, settings.is_snapshot)?;
            events.switches.share_rings_of(&events.trace)?;
            io::Result::Ok((trace, changes))
        };
        let kib = sizes.trace / KIB;
        let (trace, changes) = map().map_err(|error| match error.raw_os_error() {
            Some(libc::EPERM) => Problem::LockLimit { kib },
            Some(libc::ENOMEM) => Problem::NoMemory(kib),
            _ => Problem::Rejected(error),
        })?;
        Ok(Cpu { number, trace, changes, events: vec![events], live: 0 })
    }

    pub fn record_rings(&self) -> [&RecordRing; 2] {
        [&self.trace.records, &self.changes]
    }

    /// Disabling also publishes the packets that the processor still held.
    pub fn set_enabled(&self, is_enabled: bool) -> io::Result<()> {
        self.events[self.live..].iter().try_for_each(|events| events.trace.set_enabled(is_enabled))
    }
}

/// Everything that the kernel needs to trace.
pub(super) struct Tracer {
    pub cpus: Vec<Cpu>,
    pub clock: TscClock,
    settings: Settings,
    sizes: Sizes,
    _limits: [RaisedLimit; 2],
}

impl Tracer {
    /// Attaches to one thread, with the largest buffers that can be had.
    pub fn open(settings: &Settings, tid: u32) -> Result<Self, Problem> {
        let limits = [RaisedLimit::locked_memory(), RaisedLimit::descriptors()];
        let numbers = online_cpus()?;
        let mut candidates = Sizes::candidates(settings.buffer_size, numbers.len()).peekable();
        loop {
            let sizes = candidates.next().expect("the last candidate ends the loop");
            let cpus = numbers.iter().map(|&number| Cpu::open(settings, sizes, tid, number));
            match cpus.collect::<Result<Vec<_>, _>>() {
                Ok(cpus) => {
                    let clock = cpus[0].changes.clock().ok_or(Problem::NoClock)?;
                    let settings = settings.clone();
                    return Ok(Tracer { cpus, clock, settings, sizes, _limits: limits });
                }
                Err(Problem::LockLimit { .. } | Problem::NoMemory(_))
                    if candidates.peek().is_some() => {}
                Err(problem) => return Err(problem),
            }
        }
    }

    /// Attaches to one more thread, unless it has ended or has inherited the events.
    pub fn follow(&mut self, tid: u32) -> Result<(), Problem> {
        for cpu in &mut self.cpus {
            let events = match Events::open(&self.settings, self.sizes, tid, cpu.number) {
                Err(Problem::NoProcess(_) | Problem::Busy) => continue,
                events => events?,
            };
            let owner = &cpu.events[0];
            (events.changes.share_rings_of(&owner.changes))
                .and_then(|()| events.switches.share_rings_of(&owner.trace))
                .and_then(|()| events.trace.share_rings_of(&owner.trace))
                .map_err(Problem::Rejected)?;
            cpu.events.push(events);
        }
        Ok(())
    }

    /// Bytes of trace buffer for each CPU.
    pub fn buffer_size(&self) -> u64 {
        self.sizes.trace
    }

    pub fn set_enabled(&self, is_enabled: bool) -> io::Result<()> {
        self.cpus.iter().try_for_each(|cpu| cpu.set_enabled(is_enabled))
    }

    /// Whether every traced thread has ended, as of the last [`Tracer::wait`].
    pub fn has_ended(&self) -> bool {
        self.cpus.iter().all(|cpu| cpu.live == cpu.events.len())
    }

    /// Sleeps until there is something to do, or for `timeout`.
    pub fn wait(&mut self, timeout: Duration) {
        // A ring wakes all of its events, so one that is live stands for the others.
        let live = self.cpus.iter().filter_map(|cpu| cpu.events.get(cpu.live));
        let has_ended =
            perf_event::wait(live.flat_map(|events| [&events.trace, &events.changes]), timeout);
        let cpus = self.cpus.iter_mut().filter(|cpu| cpu.live < cpu.events.len());
        for (cpu, has_ended) in cpus.zip(has_ended.chunks(2)) {
            cpu.live += usize::from(has_ended == [true, true]);
        }
    }
}
