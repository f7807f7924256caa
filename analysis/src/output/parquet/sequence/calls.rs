//! The `calls` table. A call gets its row when it ends, so nothing waits for an outer call.

use std::io;
use std::num::NonZeroU64;

use ptprof_decoder::ThreadId;

use super::backlog::Backlog;
use crate::Cost;
use crate::frames::Frame;
use crate::output::parquet::encode::{Encoded, RowGroup};
use crate::output::parquet::report::Report;

const ROWS_PER_GROUP: usize = 1 << 17;

#[derive(Clone, Copy)]
pub struct Row {
    start_clock: u64,
    end_clock: u64,
    start_ns: Option<NonZeroU64>,
    end_ns: Option<NonZeroU64>,
    ids: Ids,
    depth: u32,
    is_recursive: bool,
    is_complete: bool,
}

#[derive(Clone, Copy)]
struct Ids {
    function: u32,
    caller: Option<u32>,
    call_edge: Option<u32>,
}

pub fn add_rows(group: &mut RowGroup, thread: ThreadId, rows: &[Row]) {
    group
        .add(rows)
        .column("thread_id", |_| thread)
        .column("depth", |row| row.depth)
        .column("function_id", |row| row.ids.function)
        .column("caller_id", |row| row.ids.caller)
        .column("call_edge_id", |row| row.ids.call_edge)
        .column("start_clock", |row| row.start_clock)
        .column("end_clock", |row| row.end_clock)
        .column("start_ns", |row| row.start_ns.map(u64::from))
        .column("end_ns", |row| row.end_ns.map(u64::from))
        .column("is_recursive", |row| row.is_recursive)
        .column("is_complete", |row| row.is_complete);
}

/// What all workers share.
pub struct CallIds<'a, 'r> {
    report: &'a Report<'a, 'r>,
    /// For each of the profile's call edges, its caller and callee, packed for the cache.
    edges: Vec<[u32; 2]>,
}

impl<'a, 'r> CallIds<'a, 'r> {
    pub fn new(report: &'a Report<'a, 'r>) -> Self {
        Self {
            report,
            edges: report
                .profile
                .call_edges
                .iter()
                .map(|edge| [edge.caller, edge.callee])
                .collect(),
        }
    }

    #[inline(always)]
    fn of(&self, frame: &Frame, below: &[Frame]) -> Option<Ids> {
        let Some(edge) = self.report.profile.call_edge_of(frame.edge) else {
            return self.without_site(frame, below);
        };
        let [caller, function] = self.edges[edge as usize];
        Some(Ids { function, caller: Some(caller), call_edge: Some(edge) })
    }

    /// `None` for a frame that was neither called nor ran an instruction in the scope.
    #[cold]
    fn without_site(&self, frame: &Frame, below: &[Frame]) -> Option<Ids> {
        let id =
            |frame: &Frame| self.report.listed(self.report.profile.function_of(frame.function));
        let caller =
            (frame.depth() > 0).then(|| below.iter().rfind(|frame| frame.is_visible())).flatten();
        Some(Ids { function: id(frame)?, caller: caller.and_then(id), call_edge: None })
    }
}

/// One worker's rows.
pub struct CallRows<'a, 'r> {
    shared: &'a CallIds<'a, 'r>,
    backlog: Backlog<Row>,
    thread: ThreadId,
}

impl<'a, 'r> CallRows<'a, 'r> {
    pub fn new(shared: &'a CallIds<'a, 'r>) -> Self {
        Self { shared, backlog: Backlog::new(), thread: ThreadId(0) }
    }

    pub fn switch(&mut self, thread: ThreadId) {
        self.thread = thread;
        self.backlog.begin_span(thread, 0);
    }

    #[inline(always)]
    pub fn add(&mut self, frame: &Frame, below: &[Frame], clock: &Cost, has_end: bool) {
        let (start_clock, end_clock) = (frame.start.instructions, clock.instructions);
        let clocks = &self.shared.report.clocks;
        // A call that ran no instruction belongs to the range that holds its start.
        if start_clock >= clocks.end || end_clock.max(start_clock + 1) <= clocks.start {
            return;
        }
        let Some(ids) = self.shared.of(frame, below) else { return };
        self.backlog.rows.push(Row {
            start_clock,
            end_clock,
            start_ns: NonZeroU64::new(frame.start.time_ns),
            end_ns: NonZeroU64::new(clock.time_ns),
            ids,
            depth: frame.depth(),
            is_recursive: frame.is_nested(),
            is_complete: has_end && frame.has_start(),
        });
        if self.backlog.rows.len() == ROWS_PER_GROUP {
            self.encode();
        }
    }

    #[inline(never)]
    fn encode(&mut self) {
        self.backlog.encode(|group, span, rows| {
            rows.chunks(RowGroup::STRIDE).for_each(|rows| add_rows(group, span.thread, rows));
        });
        self.switch(self.thread);
    }

    /// Takes the rows so far.
    pub fn take(&mut self) -> Vec<io::Result<Encoded>> {
        self.encode();
        self.backlog.take()
    }
}
