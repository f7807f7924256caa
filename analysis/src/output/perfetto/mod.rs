//! A timeline of each thread's calls, for <https://ui.perfetto.dev>.

mod schema;
mod select;

use std::collections::BTreeSet;
use std::io::{self, Write};

use prost::Message;
use ptprof_decoder::{Backend, ThreadId};
use rustc_hash::FxHashMap;

use self::schema::{
    DebugAnnotation, InternedData, InternedName, ProcessDescriptor, ThreadDescriptor, Trace,
    TracePacket, TrackDescriptor, TrackEvent,
};
use self::select::{Call, MAX_DEPTH, Moment, Selection};
use super::page::grouped;
use super::{incompleteness, one_line};
use crate::frames::FunctionKey;
use crate::replay::Needs;
use crate::symbols::shorten;
use crate::{Analysis, ThreadGap};

const NAME_WIDTH: usize = 300;
const NOTES_TRACK: u64 = 1;
/// The names of a slice's arguments. Their ids count from 1.
const ARGUMENTS: [&str; 2] = ["clock", "instructions"];

/// The calls that a viewer is to show.
pub struct Timeline<'a, 'r> {
    analysis: &'a Analysis<'r>,
    selection: Selection,
}

enum Mark<'a> {
    Begin(&'a Call),
    End,
    Gap(&'a ThreadGap),
}

impl<'a, 'r> Timeline<'a, 'r> {
    /// About 20 MB, which a browser opens in seconds.
    pub const DEFAULT_MAX_CALLS: usize = 400_000;

    /// Decodes the recording. If it has more than `max_calls`, the shortest are merged into
    /// their callers.
    pub fn new(analysis: &'a Analysis<'r>, max_calls: usize) -> Self {
        let needs = Needs { time: true, ..Needs::default() };
        let parts = analysis.replay_whole(&needs, || Selection::new(max_calls));
        let mut selection = parts.into_iter().fold(Selection::new(max_calls), Selection::merge);
        selection.calls.sort_unstable_by_key(|call| (call.thread, call.start.clock, call.depth));
        selection.gaps.sort_by_cached_key(|(gap, _)| gap.order());
        Self { analysis, selection }
    }

    /// The gaps, by thread and clock.
    pub fn gaps(&self) -> Vec<ThreadGap> {
        self.selection.gaps.iter().map(|(gap, _)| gap.clone()).collect()
    }

    /// Whether no call ran in the scope.
    pub fn is_empty(&self) -> bool {
        self.selection.seen == 0
    }

    /// What a reader of the picture has to know, a line each. The file holds these too.
    pub fn notes(&self) -> Vec<String> {
        let Selection { calls, seen, least_length, .. } = &self.selection;
        let merged = seen - calls.len() as u64;
        let short = format!("shorter than {} instructions and ns, or ", grouped(*least_length));
        let merging = (merged > 0).then(|| {
            format!(
                "{} of {} calls are merged into their callers: those {}deeper than {MAX_DEPTH}",
                grouped(merged),
                grouped(*seen),
                if *least_length > 0 { &short } else { "" }
            )
        });
        self.time_note().map(str::to_owned).into_iter().chain(merging).collect()
    }

    fn time_note(&self) -> Option<&'static str> {
        let recording = self.analysis.recording;
        if !recording.config().has_time {
            return Some("no time in the trace: 1 ns stands for 1 instruction");
        }
        (recording.info().backend == Backend::Software)
            .then_some("time is stretched by the software recorder")
    }

    /// Writes Perfetto's protocol-buffer format.
    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let Selection { calls, gaps, .. } = &self.selection;
        let mut writer =
            Writer { out, buffer: Vec::new(), names: 0, functions: FxHashMap::default() };
        writer.begin()?;

        let gap_threads = gaps.iter().map(|(gap, _)| gap.thread);
        let threads: BTreeSet<_> =
            calls.iter().map(|call| call.thread).chain(gap_threads).collect();
        let (mut calls, mut gaps) = (&calls[..], &gaps[..]);
        let (mut processes, mut earliest) = (BTreeSet::new(), None::<u64>);
        for thread in threads {
            let calls = calls.split_off(..calls.partition_point(|call| call.thread == thread));
            let gaps = gaps.split_off(..gaps.partition_point(|gap| gap.0.thread == thread));
            let track = self.describe(thread, &mut processes, &mut writer)?;
            let marks = marks(calls.unwrap_or_default(), gaps.unwrap_or_default());
            for ((_, mark), time_ns) in marks.iter().zip(times(&marks)) {
                earliest = Some(earliest.map_or(time_ns, |earliest| earliest.min(time_ns)));
                writer.mark(self.analysis, track, time_ns, mark)?;
            }
        }

        let incomplete = incompleteness(self.analysis.recording, &self.gaps());
        let incomplete = incomplete.map(|reason| format!("incomplete: {reason}"));
        let notes: Vec<_> = incomplete.into_iter().chain(self.notes()).collect();
        if !notes.is_empty() {
            let name = format!("ptprof: {}", notes.join("; "));
            writer.track(TrackDescriptor { uuid: NOTES_TRACK, name, ..Default::default() })?;
        }
        notes.iter().try_for_each(|note| writer.instant(NOTES_TRACK, earliest.unwrap_or(0), note))
    }

    /// Writes a thread's track, after its process's if that is new, and returns its id.
    fn describe(
        &self,
        id: ThreadId,
        processes: &mut BTreeSet<u32>,
        writer: &mut Writer<'_>,
    ) -> io::Result<u64> {
        let thread = &self.analysis.recording.threads()[id.0 as usize];
        let uuid = NOTES_TRACK + 1 + 2 * u64::from(id.0);
        let (pid, name) = (Some(thread.pid as i32), one_line(&thread.name).into_owned());
        if processes.insert(thread.pid) {
            let note = self.time_note().map_or(String::new(), |note| format!(" ({note})"));
            let process = Some(ProcessDescriptor { pid, process_name: format!("{name}{note}") });
            writer.track(TrackDescriptor { uuid: uuid + 1, process, ..Default::default() })?;
        }
        let thread =
            Some(ThreadDescriptor { pid, tid: Some(thread.tid as i32), thread_name: name });
        writer.track(TrackDescriptor { uuid, thread, ..Default::default() })?;
        Ok(uuid)
    }
}

/// One thread's marks, in order.
fn marks<'a>(calls: &'a [Call], gaps: &'a [(ThreadGap, Moment)]) -> Vec<(Moment, Mark<'a>)> {
    let (mut marks, mut open) = (Vec::new(), Vec::<&Call>::new());
    for call in calls {
        while let Some(ended) = open.pop_if(|it| it.end.clock <= call.start.clock) {
            marks.push((ended.end, Mark::End));
        }
        marks.push((call.start, Mark::Begin(call)));
        open.push(call);
    }
    marks.extend(open.iter().rev().map(|call| (call.end, Mark::End)));
    marks.extend(gaps.iter().map(|(gap, moment)| (*moment, Mark::Gap(gap))));
    // Only the gaps move.
    marks.sort_by_key(|(moment, _)| moment.clock);
    marks
}

/// Timestamps are far rarer than calls. The marks after one are spread by their clocks, but at
/// no more than 1 ns an instruction: a longer wait is shown where the next timestamp found it.
fn times(marks: &[(Moment, Mark<'_>)]) -> Vec<u64> {
    let mut times: Vec<u64> = Vec::with_capacity(marks.len());
    for same in marks.chunk_by(|a, b| a.0.time_ns == b.0.time_ns) {
        let first = same[0].0;
        let start_ns = first.time_ns.max(times.last().copied().unwrap_or(0));
        let next = marks.get(times.len() + same.len()).map(|mark| mark.0);
        let rate = next.map_or(1.0, |next| {
            let elapsed_ns = next.time_ns.saturating_sub(start_ns);
            (elapsed_ns as f64 / (next.clock - first.clock).max(1) as f64).min(1.0)
        });
        let since = |moment: Moment| ((moment.clock - first.clock) as f64 * rate) as u64;
        times.extend(same.iter().map(|mark| start_ns.saturating_add(since(mark.0))));
    }
    times
}

struct Writer<'a> {
    out: &'a mut dyn Write,
    buffer: Vec<u8>,
    /// How many names have been interned.
    names: u64,
    functions: FxHashMap<FunctionKey, u64>,
}

impl Writer<'_> {
    fn packet(&mut self, packet: TracePacket) -> io::Result<()> {
        self.buffer.clear();
        let packet = Some(TracePacket { trusted_packet_sequence_id: 1, ..packet });
        Trace { packet }.encode(&mut self.buffer)?;
        self.out.write_all(&self.buffer)
    }

    fn begin(&mut self) -> io::Result<()> {
        let names =
            ARGUMENTS.iter().zip(1..).map(|(&name, iid)| InternedName { iid, name: name.into() });
        let interned =
            InternedData { debug_annotation_names: names.collect(), ..Default::default() };
        self.packet(TracePacket {
            sequence_flags: schema::INCREMENTAL_STATE_CLEARED,
            interned_data: Some(interned),
            ..Default::default()
        })
    }

    fn track(&mut self, track: TrackDescriptor) -> io::Result<()> {
        self.packet(TracePacket { track_descriptor: Some(track), ..Default::default() })
    }

    fn intern(&mut self, name: &str) -> io::Result<u64> {
        self.names += 1;
        let event_names = vec![InternedName { iid: self.names, name: one_line(name).into_owned() }];
        let interned_data = Some(InternedData { event_names, ..Default::default() });
        let sequence_flags = schema::NEEDS_INCREMENTAL_STATE;
        self.packet(TracePacket { interned_data, sequence_flags, ..Default::default() })?;
        Ok(self.names)
    }

    fn event(&mut self, time_ns: u64, event: TrackEvent) -> io::Result<()> {
        self.packet(TracePacket {
            timestamp: Some(time_ns),
            track_event: Some(event),
            sequence_flags: schema::NEEDS_INCREMENTAL_STATE,
            ..Default::default()
        })
    }

    fn instant(&mut self, track_uuid: u64, time_ns: u64, name: &str) -> io::Result<()> {
        let (name_iid, r#type) = (self.intern(name)?, schema::INSTANT);
        self.event(time_ns, TrackEvent { r#type, name_iid, track_uuid, ..Default::default() })
    }

    fn mark(
        &mut self,
        analysis: &Analysis<'_>,
        track_uuid: u64,
        time_ns: u64,
        mark: &Mark<'_>,
    ) -> io::Result<()> {
        let event = match mark {
            Mark::Gap(gap) => {
                return self.instant(track_uuid, time_ns, &format!("gap: {}", gap.gap.reason));
            }
            Mark::End => TrackEvent { r#type: schema::SLICE_END, track_uuid, ..Default::default() },
            Mark::Begin(call) => {
                if !self.functions.contains_key(&call.function) {
                    let name = analysis.symbols.name(analysis.function(call.function)).name;
                    let iid = self.intern(&shorten(&name, NAME_WIDTH))?;
                    self.functions.insert(call.function, iid);
                }
                let values = [call.start.clock, call.end.clock - call.start.clock];
                let argument =
                    |(value, name_iid)| DebugAnnotation { name_iid, uint_value: Some(value) };
                TrackEvent {
                    debug_annotations: values.into_iter().zip(1..).map(argument).collect(),
                    r#type: schema::SLICE_BEGIN,
                    name_iid: self.functions[&call.function],
                    track_uuid,
                }
            }
        };
        self.event(time_ns, event)
    }
}
