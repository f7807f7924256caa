//! The loop that keeps the rings empty until the recording ends.

use std::io;
use std::time::{Duration, Instant};

use super::backlog::Backlog;
use super::changes::Changes;
use super::problem::raise_lock_limit;
use super::program::Program;
use super::stream::Stream;
use super::tracer::{AMPLE_BUFFER, Cpu, Tracer};
use crate::options::{HardwareOptions, Progress};
use crate::os::perf_event::RecordRing;
use crate::os::signals::Shield;
use crate::writer::{Room, Writer};

/// How often the loop runs when no ring wakes it.
const IDLE_INTERVAL: Duration = Duration::from_millis(50);
const PAUSED_INTERVAL: Duration = Duration::from_millis(2);
/// How often a jitdump is looked at, and how long children may linger before the user is told.
const SLOW_INTERVAL: Duration = Duration::from_secs(1);

/// What is being traced.
pub(super) enum Subject {
    Launched(Program),
    Attached { pid: u32, shield: Shield, duration: Option<Duration> },
}

impl Subject {
    pub fn pid(&self) -> u32 {
        match self {
            Subject::Launched(program) => program.launch.pid(),
            Subject::Attached { pid, .. } => *pid,
        }
    }

    pub fn shield(&self) -> &Shield {
        match self {
            Subject::Launched(program) => &program.launch.shield,
            Subject::Attached { shield, .. } => shield,
        }
    }
}

/// One recording, from the first packet to the last.
pub(super) struct Session<'a> {
    subject: &'a mut Subject,
    options: &'a HardwareOptions,
    writer: &'a Writer,
    tracer: Tracer,
    backlog: Backlog,
    changes: Changes,
    streams: Vec<Stream>,
    /// The program is paused when this many bytes wait for the writer.
    pause_size: u64,
    is_pausing: bool,
    /// Whether the rings were ever left to fill because the writer was too far behind.
    was_writer_behind: bool,
    snapshots: u64,
}

impl<'a> Session<'a> {
    pub fn new(
        subject: &'a mut Subject,
        options: &'a HardwareOptions,
        writer: &'a Writer,
        tracer: Tracer,
        backlog: Backlog,
    ) -> Self {
        let stream = |index| Stream::new(index as u32, subject.pid(), tracer.clock);
        Session {
            streams: (0..tracer.cpus.len()).map(stream).collect(),
            changes: Changes::new(tracer.clock),
            pause_size: (8 * tracer.buffer_size() * tracer.cpus.len() as u64).min(128 << 20),
            is_pausing: false,
            was_writer_behind: false,
            snapshots: 0,
            subject,
            options,
            writer,
            tracer,
            backlog,
        }
    }

    /// Traces until the end. Returns why the recording is incomplete, if it is.
    pub fn run(mut self, progress: &dyn Fn(Progress)) -> io::Result<Option<String>> {
        if let Subject::Attached { pid, .. } = *self.subject {
            self.changes.describe(pid, &self.backlog)?;
            self.tracer.set_enabled(true)?;
        }
        self.backlog.push(0, Writer::install);
        let started = Instant::now();
        let mut next_slow_round = started + SLOW_INTERVAL;
        let mut lingering_rounds = 0;
        let (mut is_end_requested, mut has_left_children) = (false, false);
        while !self.tracer.has_ended() && self.writer.room() == Room::Left {
            let mut interval = if self.changes.is_busy() { Duration::ZERO } else { IDLE_INTERVAL };
            is_end_requested |= self.subject.shield().take_end_request();
            let mut is_lingering = false;
            match self.subject {
                Subject::Attached { duration, .. } => {
                    let left = duration.unwrap_or(Duration::MAX).saturating_sub(started.elapsed());
                    if is_end_requested || left.is_zero() {
                        break;
                    }
                    interval = interval.min(left.saturating_add(Duration::from_millis(1)));
                }
                // A signal is the program's to act on; only children that outlive it are left.
                Subject::Launched(program) => {
                    is_lingering = program.status().is_some();
                    if is_end_requested && lingering_rounds > 0 {
                        has_left_children = true;
                        break;
                    }
                    if program.is_paused() || self.is_pausing {
                        interval = interval.min(PAUSED_INTERVAL);
                    }
                }
            }
            self.tracer.wait(interval);
            self.drain(false)?;
            if self.subject.shield().take_snapshot_request() {
                self.snapshot(false)?;
                progress(Progress::Notice(&format!("took snapshot {}", self.snapshots)));
            }
            if Instant::now() >= next_slow_round {
                next_slow_round = Instant::now() + SLOW_INTERVAL;
                self.backlog.push(0, Writer::catch_up);
                lingering_rounds += u32::from(is_lingering);
                if is_lingering && lingering_rounds == 1 && !is_end_requested {
                    const LINGERING: &str = "the program has ended, and its children are still \
                                             being recorded; Ctrl-C finishes the recording";
                    progress(Progress::Notice(LINGERING));
                }
            }
            progress(Progress::Size(self.writer.size()));
        }
        if let Room::Exhausted(reason) = self.writer.room() {
            progress(Progress::Notice(&format!("tracing stops here: {reason}")));
        }
        self.tracer.set_enabled(false)?;
        self.changes.finish(&self.tracer, &self.backlog);
        if self.options.snapshot {
            self.snapshot(true)?
        } else {
            self.drain(true)?
        }
        Ok(self.incompleteness(has_left_children))
    }

    fn drain(&mut self, is_last: bool) -> io::Result<()> {
        // Heads first: the mappings that those packets need are then written before them.
        let heads = Vec::from_iter(self.tracer.cpus.iter().map(|cpu| cpu.trace.head()));
        let mut waiting =
            self.streams.iter().zip(&heads).map(|(stream, &head)| stream.waiting(head));
        let is_crowded = waiting.any(|bytes| bytes > self.tracer.buffer_size() / 2)
            || self.tracer.cpus.iter().flat_map(Cpu::record_rings).any(RecordRing::is_crowded);
        self.throttle(is_crowded, is_last);
        self.changes.drain(&self.tracer, &self.backlog);
        // Memory is bounded also when the program cannot be paused.
        let is_writer_behind = !is_last && self.backlog.size() > 4 * self.pause_size;
        self.was_writer_behind |= is_writer_behind;
        for ((stream, cpu), head) in self.streams.iter_mut().zip(&self.tracer.cpus).zip(heads) {
            if self.options.snapshot || is_writer_behind {
                stream.drain_records(cpu, &self.backlog);
            } else {
                stream.drain(cpu, head, is_last, &self.backlog)?;
            }
        }
        Ok(())
    }

    /// Pauses the program while a ring `is_crowded` or the writer is behind.
    fn throttle(&mut self, is_crowded: bool, is_last: bool) {
        let Subject::Launched(program) = self.subject else { return };
        let limit = if self.is_pausing { self.pause_size / 2 } else { self.pause_size };
        let may_pause = !self.options.no_throttle && !self.options.snapshot && !is_last;
        self.is_pausing = may_pause && (is_crowded || self.backlog.size() > limit);
        if self.is_pausing { program.pause(self.changes.threads()) } else { program.resume() }
    }

    fn snapshot(&mut self, is_last: bool) -> io::Result<()> {
        self.tracer.set_enabled(false)?;
        for (stream, cpu) in self.streams.iter_mut().zip(&self.tracer.cpus) {
            stream.snapshot(cpu, &self.backlog);
        }
        self.snapshots += 1;
        if is_last { Ok(()) } else { self.tracer.set_enabled(true) }
    }

    fn incompleteness(&self, has_left_children: bool) -> Option<String> {
        let losses: u64 = self.streams.iter().map(|stream| stream.losses).sum();
        let mut rings = self.tracer.cpus.iter().flat_map(Cpu::record_rings);
        if self.options.snapshot && (losses > 0 || self.snapshots > 1) {
            Some("--snapshot keeps only the last stretch".into())
        } else if losses > 0
            || self.changes.has_lost_records
            || rings.any(RecordRing::may_have_dropped)
        {
            let kib = (4 * self.tracer.buffer_size()).max(AMPLE_BUFFER) >> 10;
            let fix = if self.was_writer_behind {
                "the disk was too slow; write to a faster one, or raise --buffer-size".into()
            } else if self.options.buffer_size.is_some() || self.tracer.buffer_size() > AMPLE_BUFFER
            {
                "raise --buffer-size".into()
            } else {
                raise_lock_limit(kib)
            };
            Some(format!("a buffer filled and trace was lost: {fix}"))
        } else if let Some(pid) = self.changes.escaped {
            Some(format!("the kernel stopped tracing process {pid} when it gained privileges"))
        } else {
            has_left_children.then(|| "it was ended while child processes still ran".into())
        }
    }
}
