//! Gives each part of a stream to its thread, and cuts the streams into slices of work.

use std::ops::Range;

use rayon::prelude::*;
use rustc_hash::FxHashMap;

use crate::bytes::{Bytes, Trail};
use crate::code::CodeImages;
use crate::config::TraceConfig;
use crate::perf::sideband::AuxNote;
use crate::recording::ThreadId;
use crate::scanner::{Entry, Scanner, first_sync_point};
use crate::stream::{Loss, Stream, Turn};
use crate::tasks::{Switch, Tasks};

/// Part of one turn, which can be decoded on its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slice {
    /// An index into [`crate::Recording::streams`].
    pub stream: usize,
    /// Positions in that stream. It is empty if the whole turn was lost.
    pub range: Range<u64>,
    /// An index into the stream's turns.
    pub turn: usize,
    /// The position of the last PSB at or before `range.start`, or else 0.
    pub sync: u64,
    /// About when it begins.
    pub time_ns: u64,
}

pub(crate) struct Scheduler<'r> {
    pub file: &'r Bytes,
    pub config: &'r TraceConfig,
    pub tasks: &'r Tasks<'r>,
    pub code: &'r CodeImages,
}

impl Scheduler<'_> {
    /// Fills in a stream's turns, with indexes into [`Tasks::tasks`] for thread ids. Trace whose
    /// thread cannot be known becomes a loss. Returns how many switches it went through.
    pub fn assign(&self, stream: &mut Stream, notes: &[&AuxNote]) -> usize {
        let cpu = stream.cpu.and_then(|cpu| self.tasks.cpus.get(&cpu));
        let cpu = cpu.filter(|cpu| !cpu.switches.is_empty());
        let switches = cpu.map_or_else(|| &self.tasks.tids[&stream.tid], |cpu| &cpu.switches);
        stream.turns = match cpu {
            Some(cpu) if self.tasks.is_timed => {
                self.lose_blackouts(stream, &cpu.blackouts);
                if self.config.usable_mtc_period().is_none() {
                    self.lose_unmarked_switches(stream, switches);
                }
                self.turns_by_time(stream, switches)
            }
            Some(_) => self.turns_by_notes(stream, switches, notes),
            None if self.tasks.is_timed => self.turns_by_time(stream, switches),
            None => Vec::new(),
        };
        match stream.turns.first_mut() {
            Some(first) => (first.position, first.sync) = (0, 0),
            None => {
                let followed = switches.iter().find(|switch| self.is_followed(switch));
                stream.turns.push(self.turn(followed.unwrap_or(&switches[0]), 0, 0));
            }
        }
        switches.len()
    }

    fn is_followed(&self, switch: &Switch) -> bool {
        self.tasks.tasks[switch.task].is_followed
    }

    fn turn(&self, switch: &Switch, position: u64, sync: u64) -> Turn {
        let (thread, space) =
            (ThreadId(switch.task as u32), self.code.image_spaces[switch.image].1);
        Turn { position, thread, space, time_ns: switch.time_ns, loss_before: None, sync }
    }

    /// Without MTC packets the time may stand still across an exec. The first instruction of the
    /// new program shows it all the same.
    fn starts_program(&self, switch: &Switch, entry: &Entry) -> bool {
        let space = self.code.space(self.code.image_spaces[switch.image].1);
        entry.after_system_call.is_some_and(|address| space.is_entry_point(address))
    }

    fn is_exec(&self, switch: &Switch) -> bool {
        let image = &self.tasks.images[switch.image];
        image.parent.is_none() && image.start_ns == switch.time_ns
    }

    fn lose_blackouts(&self, stream: &mut Stream, blackouts: &[Range<u64>]) {
        let mut scanner = Scanner::new(self.file, self.config, stream);
        let mut reached: Option<Entry> = None;
        let mut position_at = |time_ns| {
            if reached.is_none_or(|entry| entry.time_ns < time_ns) {
                reached = scanner.seek(time_ns, |entry| entry.time_ns >= time_ns);
            }
            reached.map_or(stream.length(), |entry| entry.position)
        };
        let ranges = blackouts.iter().map(|span| position_at(span.start)..position_at(span.end));
        let ranges: Vec<_> = ranges.filter(|range| !range.is_empty()).collect();

        stream.lose(ranges.into_iter().map(|range| (range, Loss::SideBand)));
    }

    /// Without MTC packets, only the TSC that a restart of tracing sends marks a switch, and the
    /// kernel restarts none between threads that share their events. The trace around such a switch,
    /// from one timestamp to the next, may be either thread's.
    fn lose_unmarked_switches(&self, stream: &mut Stream, switches: &[Switch]) {
        let followed: Vec<&Switch> =
            switches.iter().filter(|switch| self.is_followed(switch)).collect();
        let mut scanner = Scanner::new(self.file, self.config, stream);
        let (mut ranges, mut reached_ns) = (Vec::new(), 0);
        for pair in followed.windows(2).filter(|pair| pair[0].task != pair[1].task) {
            let switch = pair[1];
            if switch.earliest_ns <= reached_ns {
                continue;
            }
            let mut unstamped = None;
            let due = scanner.seek(switch.earliest_ns, |entry| {
                let is_due = entry.time_ns >= switch.earliest_ns;
                if !is_due {
                    unstamped =
                        unstamped.or(Some(entry.position)).filter(|_| entry.first_tsc_ns.is_none());
                }
                is_due
            });
            let next_tsc_ns = due.map_or(scanner.first_tsc_ns, |entry| entry.first_tsc_ns);
            let is_marked =
                switch.restarts || next_tsc_ns.is_some_and(|tsc_ns| tsc_ns <= switch.time_ns);
            let end = due.map_or(stream.length(), |entry| entry.position);
            ranges.extend(
                unstamped.filter(|_| !is_marked).map(|start| (start..end, Loss::UnknownThread)),
            );
            reached_ns = due.map_or(u64::MAX, |entry| entry.time_ns);
        }
        stream.lose(ranges);
    }

    /// Times in the trace lag by up to an MTC period, and tracing restarts before the record of a
    /// switch-in is stamped. So a turn begins at the first entry after the switch-out before it.
    fn turns_by_time(&self, stream: &Stream, mut switches: &[Switch]) -> Vec<Turn> {
        let is_due = |switch: &Switch, entry: &Entry| {
            entry.time_ns >= if entry.is_in_kernel { switch.time_ns } else { switch.earliest_ns }
        };
        let mut scanner = Scanner::new(self.file, self.config, stream);
        let mut turns: Vec<Turn> = Vec::new();
        while let Some(next) = switches.first() {
            let entry = match turns.is_empty() {
                true => scanner.seek(0, |_| true),
                false => scanner.seek(next.earliest_ns, |entry| {
                    is_due(next, entry) || self.is_exec(next) && self.starts_program(next, entry)
                }),
            };
            let (position, sync, loss) = match entry {
                Some(entry) => (entry.position, entry.sync, entry.loss),
                None => (stream.length(), stream.length(), scanner.loss),
            };
            let has_passed = |pair: &&[Switch]| {
                entry.is_none_or(|entry| {
                    let starts = |switch| self.starts_program(switch, &entry);
                    is_due(&pair[1], &entry)
                        || self.is_exec(&pair[1]) && starts(&pair[1]) && !starts(&pair[0])
                })
            };
            let passed;
            (passed, switches) =
                switches.split_at(1 + switches.windows(2).take_while(has_passed).count());
            for (number, switch) in passed.iter().enumerate() {
                let resumed = entry.filter(|_| number + 1 == passed.len());
                if resumed.is_some() || loss.is_some() && self.is_followed(switch) {
                    let earlier_ns = turns.last().map_or(0, |turn| turn.time_ns);
                    let time_ns = resumed
                        .map_or(0, |entry| entry.time_ns)
                        .max(switch.time_ns)
                        .max(earlier_ns);
                    // The first turn holds the loss itself.
                    let loss_before = loss.filter(|_| !turns.is_empty());
                    turns.push(Turn { time_ns, loss_before, ..self.turn(switch, position, sync) });
                }
            }
        }
        turns
    }

    /// Without timestamps in the trace, AUX records still tell when each stretch was written. One
    /// ends whenever tracing stops, which it need not at a switch between threads of one program.
    fn turns_by_notes(
        &self,
        stream: &mut Stream,
        switches: &[Switch],
        notes: &[&AuxNote],
    ) -> Vec<Turn> {
        let ends =
            notes.iter().map(|note| (note.range.end, note.time_ns)).chain([(u64::MAX, u64::MAX)]);
        let (mut start, mut start_ns, mut seen) = (0, 0, 0);
        let (mut owned, mut unknown) = (Vec::new(), Vec::new());
        for (end, end_ns) in ends {
            // The task that ran at the start counts too, unless it was on its way out.
            let runs_on = switches
                .get(seen)
                .is_none_or(|next| next.earliest_ns > start_ns && !next.follows_exit);
            let first = seen.saturating_sub(usize::from(runs_on));
            seen += switches[seen..].iter().take_while(|switch| switch.time_ns <= end_ns).count();
            let candidates = switches[first..seen].iter().filter(|switch| self.is_followed(switch));
            let owner = candidates.clone().next().or(switches[..seen].last());
            let range = stream.position_of(start)..stream.position_of(end);
            match owner.filter(|owner| candidates.clone().all(|other| other.task == owner.task)) {
                _ if range.is_empty() => {}
                Some(owner) => owned.push((start, owner, None)),
                None => {
                    unknown.push((range, Loss::UnknownThread));
                    owned.extend(
                        candidates.map(|switch| (start, switch, Some(Loss::UnknownThread))),
                    );
                }
            }
            (start, start_ns) = (end, end_ns);
        }
        stream.lose(unknown);

        owned.dedup_by_key(|(_, switch, loss)| (switch.time_ns, switch.task, *loss));
        let next_sync = |from| first_sync_point(self.file, self.config, stream, from..u64::MAX);
        let (mut sync, mut ahead) = (0, next_sync(0));
        let turn = |(start, switch, loss_before)| {
            let position = stream.position_of(start);
            while let Some(point) = ahead.filter(|point| point.position <= position) {
                (sync, ahead) = (point.position, next_sync(point.position + 1));
            }
            Turn { loss_before, ..self.turn(switch, position, sync) }
        };
        owned.into_iter().map(turn).collect()
    }
}

/// See [`crate::Recording::slices`].
pub(crate) fn slices(
    file: &Bytes,
    config: &TraceConfig,
    streams: &[Stream],
    target_bytes: u64,
) -> Vec<Slice> {
    /// Searching touches every page of the trace, so stretches of this size are searched at once.
    const STRETCH_BYTES: u64 = 8 << 20;
    let cut = |slice: Slice, bytes| cut(file, config, &streams[slice.stream], slice, bytes);
    let turns = streams.iter().enumerate().flat_map(|(number, stream)| {
        stream.turns.iter().enumerate().map(move |(index, turn)| {
            let end = stream.turns.get(index + 1).map_or(stream.length(), |next| next.position);
            let (range, sync, time_ns) = (turn.position..end, turn.sync, turn.time_ns);
            Slice { stream: number, range, turn: index, sync, time_ns }
        })
    });
    let stretches: Vec<_> =
        turns.flat_map(|turn| cut(turn, target_bytes.max(STRETCH_BYTES))).collect();
    let mut slices: Vec<_> = match file.len() as u64 > STRETCH_BYTES {
        true => stretches.into_par_iter().flat_map_iter(|it| cut(it, target_bytes)).collect(),
        false => stretches.into_iter().flat_map(|it| cut(it, target_bytes)).collect(),
    };

    // Turns are in the right order by their times. A PSB after a thread has left its CPU is not,
    // so no slice may be later than the next one of its thread or of its stream.
    let turn_of = |slice: &Slice| streams[slice.stream].turns[slice.turn];
    slices.sort_by_key(|slice| turn_of(slice).time_ns);
    let mut stream_next_ns = vec![u64::MAX; streams.len()];
    let mut thread_next_ns = FxHashMap::default();
    for slice in slices.iter_mut().rev() {
        let thread_ns = thread_next_ns.entry(turn_of(slice).thread).or_insert(u64::MAX);
        slice.time_ns = slice.time_ns.min(*thread_ns).min(stream_next_ns[slice.stream]);
        (*thread_ns, stream_next_ns[slice.stream]) = (slice.time_ns, slice.time_ns);
    }
    slices.sort_by_key(|slice| slice.time_ns);

    // One gap stands for all the turns that a thread lost in a row.
    let mut is_in_gap = FxHashMap::default();
    slices.retain(|slice| {
        let turn = turn_of(slice);
        let is_lost = slice.range.is_empty() && turn.loss_before.is_some();
        !(is_in_gap.insert(turn.thread, is_lost) == Some(true) && is_lost)
    });
    slices
}

/// Cuts a slice at PSBs, into parts of at least `target_bytes` but for the last.
fn cut(
    file: &Bytes,
    config: &TraceConfig,
    stream: &Stream,
    mut slice: Slice,
    target_bytes: u64,
) -> Vec<Slice> {
    let (mut parts, whole) = (Vec::new(), slice.range.clone());
    let offset_of = |position: u64| {
        let byte = position..position + 1;
        stream.buffers_in(&byte).first().map_or(0, |buffer| buffer.file_range(&byte).start)
    };
    let mut trail = Trail::new(file, offset_of(whole.start));
    // PSBs come at nearly even distances, so most of the way to the next need not be searched.
    let mut shortest = None;
    let cut_after = |start: u64, shortest: Option<u64>| {
        let skipped = shortest.map_or(0, |length| length - length / 32);
        let skipped = skipped.clamp(target_bytes, target_bytes.saturating_mul(4)).max(1);
        start.saturating_add(skipped)..whole.end
    };
    while let Some(cut) =
        first_sync_point(file, config, stream, cut_after(slice.range.start, shortest))
    {
        let length = cut.position - slice.range.start;
        shortest = Some(shortest.map_or(length, |shortest| length.min(shortest)));
        parts.push(Slice { range: slice.range.start..cut.position, ..slice });
        (slice.range.start, slice.sync) = (cut.position, cut.position);
        slice.time_ns = slice.time_ns.max(cut.time_ns.unwrap_or(0));
        trail.reach(offset_of(cut.position));
    }
    parts.push(slice);
    if whole.end - whole.start > target_bytes {
        file.release_around(offset_of(whole.start)..offset_of(whole.end - 1));
    }
    parts
}
