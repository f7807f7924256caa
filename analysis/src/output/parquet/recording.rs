//! The tables that describe the recording: `recording`, `threads`, `objects`, `mappings`, `gaps`.

use std::io;

use ptprof_decoder::{Object, ObjectId, ObjectKind, Target, Thread, ThreadId};
use rustc_hash::FxHashSet;

use super::report::{Report, is_time_stretched, with_ids};
use super::{FORMAT_VERSION, Table};
use crate::output::{command_line, incompleteness};

pub fn write(report: &Report<'_, '_>) -> io::Result<()> {
    let Report { analysis, profile, .. } = *report;
    let recording = analysis.recording;
    let threads: Vec<(ThreadId, &Thread)> = match &analysis.scope.threads {
        Some(ids) => ids.iter().map(|&id| (id, &recording.threads()[id.0 as usize])).collect(),
        None => with_ids(recording.threads()).map(|(id, thread)| (ThreadId(id), thread)).collect(),
    };

    let incomplete = || [incompleteness(recording, &profile.gaps)];
    report.write(Table::Recording, incomplete, |group, rows| {
        group
            .add(rows)
            .column("command", |_| command_line(recording))
            .column("backend", |_| recording.info().backend.to_string())
            .column("format_version", |_| FORMAT_VERSION)
            .column("is_complete", Option::is_none)
            .column("filters", |_| filters(report, &threads))
            .column("incomplete_reason", Option::as_deref)
            .column("is_time_stretched", |_| is_time_stretched(analysis))
            .column("instructions", |_| profile.total.instructions);
    })?;

    let in_scope = || threads.iter().copied();
    report.write(Table::Threads, in_scope, |group, rows| {
        group
            .add(rows)
            .column("thread_id", |(id, _)| *id)
            .column("pid", |(_, thread)| thread.pid)
            .column("tid", |(_, thread)| thread.tid)
            .column("name", |(_, thread)| thread.name.as_str())
            .column("instructions", |(id, _)| profile.thread_instructions[id.0 as usize]);
    })?;

    let objects = || with_ids(recording.objects());
    report.write(Table::Objects, objects, |group, rows| {
        group
            .add(rows)
            .column("object_id", |(id, _)| *id)
            .column("path", |(_, object)| object.path.to_string_lossy().into_owned())
            .column("build_id", |(_, object)| object.build_id.as_deref().map(hex))
            .column("kind", |(_, object)| kind(object))
            .column("base_object_id", |(id, _)| analysis.symbols.base_object(ObjectId(*id)));
    })?;

    let pids: FxHashSet<_> = threads.iter().map(|(_, thread)| thread.pid).collect();
    let mappings = || recording.mappings().iter().filter(|mapping| pids.contains(&mapping.pid));
    report.write(Table::Mappings, mappings, |group, rows| {
        group
            .add(rows)
            .column("pid", |mapping| mapping.pid)
            .column("object_id", |mapping| mapping.object)
            .column("start", |mapping| mapping.start)
            .column("end", |mapping| mapping.end)
            .column("bias", |mapping| mapping.bias);
    })?;

    let gaps = || &profile.gaps;
    let location = |at: Target| match at.code {
        Some(code) => analysis.symbols.location(code),
        None => format!("{:#x}", at.address),
    };
    report.write(Table::Gaps, gaps, |group, rows| {
        group
            .add(rows)
            .column("thread_id", |row| row.thread)
            .column("clock", |row| row.clock)
            .column("time_ns", |row| row.gap.time_ns)
            .column("reason", |row| row.gap.reason.to_string())
            .column("location", |row| row.gap.at.map(location));
    })
}

/// Everything that narrowed the tables, at recording or since.
fn filters(report: &Report<'_, '_>, threads: &[(ThreadId, &Thread)]) -> String {
    let (analysis, clocks) = (report.analysis, &report.clocks);
    let tids =
        || threads.iter().map(|(_, thread)| thread.tid.to_string()).collect::<Vec<_>>().join(",");
    let filters = [
        Some(analysis.recording.info().filters.clone()).filter(|filters| !filters.is_empty()),
        analysis.scope.threads.is_some().then(|| format!("--thread {}", tids())),
        analysis.scope.within.as_ref().map(|function| format!("--within {function}")),
        (clocks.start > 0).then(|| format!("--from {}", clocks.start)),
        (clocks.end < u64::MAX).then(|| format!("--to {}", clocks.end)),
    ];
    filters.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn kind(object: &Object) -> &'static str {
    match object.kind {
        ObjectKind::Elf => "elf",
        ObjectKind::Generated { .. } => "generated",
        ObjectKind::Patched { .. } => "patched",
        ObjectKind::Kernel => "kernel",
    }
}
