//! The tables that hold the sequence: `flow`, `calls`, `times` and `ptwrites`.
//!
//! ```text
//! on every core:  steps, frames --> backlog of raw rows --> encoded row groups
//! in batch order:                                            --> files
//! ```
//!
//! Row groups end at fixed numbers of rows and at the ends of batches, which the trace alone
//! decides. So the files do not depend on the number of jobs.

mod backlog;
mod calls;
mod files;
mod flow;

use std::io;
use std::ops::ControlFlow;

use ptprof_decoder::{Batch, Event, InOrder, Step, StepId, Steps, ThreadId};

use self::calls::{CallIds, CallRows};
use self::files::{BatchRows, Files, PtWrite, Time};
use self::flow::{ExitRows, FlowRows, StepExits};
use super::Table;
use super::report::Report;
use crate::Cost;
use crate::frames::{Frame, FrameObserver};
use crate::replay::{Needs, Observer};

pub fn write(report: &Report<'_, '_>) -> io::Result<()> {
    let [flow, calls, times, ptwrites] =
        [Table::Flow, Table::Calls, Table::Times, Table::PtWrites].map(|table| report.wants(table));
    if !(flow || calls || times || ptwrites) {
        return Ok(());
    }
    let exit_rows = flow.then(|| ExitRows::new(report));
    let call_ids = calls.then(|| CallIds::new(report));
    let files = InOrder::new(Ok(Files::create(report)?));
    let needs = Needs { frames: calls, time: calls || times, ..Needs::default() };
    report.analysis.replay(&needs, || Streamer {
        report,
        files: &files,
        thread: ThreadId(0),
        flow: exit_rows.as_ref().map(FlowRows::new),
        calls: call_ids.as_ref().map(CallRows::new),
        times: times.then(Vec::new),
        ptwrites: ptwrites.then(Vec::new),
    });
    files.into_inner()?.close()
}

/// One worker's rows of the wanted tables.
struct Streamer<'a, 'r> {
    report: &'a Report<'a, 'r>,
    /// Holds the first error instead, once there is one.
    files: &'a InOrder<io::Result<Files>>,
    thread: ThreadId,
    flow: Option<FlowRows<'a>>,
    calls: Option<CallRows<'a, 'r>>,
    times: Option<Vec<Time>>,
    ptwrites: Option<Vec<PtWrite>>,
}

impl FrameObserver for Streamer<'_, '_> {
    fn switch(&mut self, thread: ThreadId, _: &[Frame], _: &Cost) {
        self.thread = thread;
        self.flow.iter_mut().for_each(|flow| flow.switch(thread));
        self.calls.iter_mut().for_each(|calls| calls.switch(thread));
    }

    #[inline(always)]
    fn close(&mut self, frame: &Frame, below: &[Frame], clock: &Cost, has_end: bool) {
        if let Some(calls) = &mut self.calls {
            calls.add(frame, below, clock, has_end);
        }
    }
}

impl Observer for Streamer<'_, '_> {
    type Memo = StepExits;

    fn learn(&mut self, step: &Step<'_>, steps: &Steps) -> StepExits {
        self.flow.as_mut().map(|flow| flow.learn(step, steps)).unwrap_or_default()
    }

    #[inline(always)]
    fn step(&mut self, exits: &mut StepExits, _: &Frame, clock: &Cost) {
        if let Some(flow) = &mut self.flow {
            flow.add(*exits, clock.instructions);
        }
    }

    fn tick(&mut self, _: StepId, _: u64, _: &Frame, clock: &Cost) {
        if let Some(times) =
            self.times.as_mut().filter(|_| self.report.clocks.contains(&clock.instructions))
        {
            times.push(Time {
                thread: self.thread,
                clock: clock.instructions,
                time_ns: clock.time_ns,
            });
        }
    }

    fn event(&mut self, event: &Event, clock: &Cost) {
        if let (&Event::PtWrite { value, at, ahead }, Some(ptwrites)) = (event, &mut self.ptwrites)
        {
            let clock = clock.instructions + u64::from(ahead);
            if self.report.clocks.contains(&clock) {
                ptwrites.push(PtWrite { thread: self.thread, clock, at, value });
            }
        }
    }

    fn end_batch(&mut self, batch: &Batch<'_>) -> ControlFlow<()> {
        let rows = BatchRows {
            flow: self.flow.as_mut().map(FlowRows::take).unwrap_or_default(),
            calls: self.calls.as_mut().map(CallRows::take).unwrap_or_default(),
            times: self.times.as_mut().map(std::mem::take).unwrap_or_default(),
            ptwrites: self.ptwrites.as_mut().map(std::mem::take).unwrap_or_default(),
        };
        let symbols = self.report.analysis.symbols;
        batch.in_order(self.files, |files| {
            if let Ok(Err(error)) = files.as_mut().map(|files| files.append(rows, symbols)) {
                *files = Err(error);
            }
            if files.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })
    }

    fn retire(&mut self, _: &mut dyn Iterator<Item = StepExits>, _: &Steps) {
        self.flow.iter_mut().for_each(FlowRows::forget_steps);
    }
}
