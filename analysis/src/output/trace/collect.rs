//! Notes what happens in a batch, compactly, and sees it through to the output.

use std::ops::{ControlFlow, Range};

use ptprof_decoder::{Batch, Event, InOrder, Step, StepId, Steps, ThreadId};

use super::calls::{Call, Shape};
use super::order::{Joiner, Sink};
use super::render::Renderer;
use super::{Context, Unit, short};
use crate::frames::{Frame, FrameObserver};
use crate::output::one_line;
use crate::replay::Observer;
use crate::{Cost, ThreadGap};

/// How many open frames `--last` lists. A stack overflow leaves a hundred thousand.
const MAX_BACKTRACE: u32 = 40;
/// Text beyond this is made during the batch's turn to write, and written as it comes.
const MAX_WAITING_BYTES: usize = 32 << 20;

pub(super) enum Item {
    Step {
        id: StepId,
        clock: u64,
    },
    Call(Call),
    /// The flow ends or breaks off after this step.
    Stop(StepId),
    /// A whole line that begins with `#`.
    Note(Box<str>),
}

impl Item {
    fn is_comment(&self) -> bool {
        matches!(
            self,
            Item::Stop(_) | Item::Note(_) | Item::Call(Call { shape: Shape::Unfinished, .. })
        )
    }
}

/// What one thread does before another runs, or the batch ends.
pub(super) struct Stretch {
    pub thread: ThreadId,
    pub items: Vec<Item>,
    pub gaps: Vec<ThreadGap>,
    /// Whether the thread has ended, or has left the clocks that are wanted.
    pub is_final: bool,
}

/// Appends a call. One that ends before anything else has happened takes a single line.
pub(super) fn push_call(items: &mut Vec<Item>, call: Call) {
    match items.last_mut() {
        Some(Item::Call(open)) if open.is_ended_by(&call) => {
            *open = Call { shape: Shape::Leaf, ..call };
        }
        _ => items.push(Item::Call(call)),
    }
}

pub(super) struct Collector<'a, 'r, 'o> {
    context: &'a Context<'a, 'r>,
    joiner: &'a InOrder<Joiner>,
    sink: &'a InOrder<Sink<'o>>,
    renderer: Renderer<'a, 'r>,
    clocks: Range<u64>,
    wants_calls: bool,
    learnt: u32,
    thread: ThreadId,
    items: Vec<Item>,
    gaps: Vec<ThreadGap>,
    unfinished: u32,
    /// The thread's latest step in this batch.
    latest: StepId,
    stretches: Vec<Stretch>,
    text: Vec<u8>,
}

impl<'a, 'r, 'o> Collector<'a, 'r, 'o> {
    pub fn new(
        context: &'a Context<'a, 'r>,
        joiner: &'a InOrder<Joiner>,
        sink: &'a InOrder<Sink<'o>>,
    ) -> Self {
        Self {
            context,
            joiner,
            sink,
            renderer: Renderer::new(context),
            clocks: context.options.clocks.clone(),
            wants_calls: context.options.unit == Unit::Calls,
            learnt: 0,
            thread: ThreadId(0),
            items: Vec::new(),
            gaps: Vec::new(),
            unfinished: 0,
            latest: StepId::EMPTY,
            stretches: Vec::new(),
            text: Vec::new(),
        }
    }

    fn note(&mut self, clock: u64, words: &str) {
        if (self.clocks.start..=self.clocks.end).contains(&clock) {
            self.items.push(Item::Note(format!("# {}\n", one_line(words)).into()));
        }
    }

    #[cold]
    fn leave_unfinished(&mut self, call: Call) {
        self.unfinished += 1;
        if self.unfinished == 1 && self.context.options.last.is_some() {
            self.items.push(Item::Stop(self.latest));
        }
        if self.context.options.last.is_none() || self.unfinished <= MAX_BACKTRACE {
            self.items.push(Item::Call(call));
        } else if self.unfinished == MAX_BACKTRACE + 1 {
            self.note(call.end, &format!("unfinished: {} more frames", call.depth + 1));
        }
    }

    fn write_all(&mut self, batch: &Batch<'_>, stretches: &[Stretch]) -> ControlFlow<()> {
        let Self { renderer, text, .. } = self;
        let mut items = stretches.iter().flat_map(|stretch| &stretch.items);
        let mut fill = |text: &mut Vec<u8>| {
            text.clear();
            items.by_ref().all(|item| {
                renderer.render(item, batch.steps, text);
                text.len() < MAX_WAITING_BYTES
            })
        };
        let mut is_all = fill(text);
        batch.in_order(self.sink, |sink| {
            while !is_all {
                sink.write(text)?;
                is_all = fill(text);
            }
            sink.write(text)
        })
    }

    fn keep_tails(&mut self, batch: &Batch<'_>, stretches: &[Stretch]) {
        let render = |stretch: &Stretch| {
            let mut text = Vec::new();
            stretch
                .items
                .iter()
                .for_each(|item| self.renderer.render(item, batch.steps, &mut text));
            (stretch.thread, text)
        };
        let texts: Vec<_> = stretches.iter().map(render).collect();
        batch.in_order(self.sink, |sink| {
            texts.into_iter().for_each(|(thread, text)| sink.keep(thread, &text));
        });
    }
}

impl FrameObserver for Collector<'_, '_, '_> {
    fn switch(&mut self, thread: ThreadId, _: &[Frame], _: &Cost) {
        (self.thread, self.unfinished, self.latest) = (thread, 0, StepId::EMPTY);
    }

    #[inline(always)]
    fn open(&mut self, frame: &Frame) {
        let start = frame.start.instructions;
        if self.wants_calls && self.clocks.contains(&start) {
            self.items.push(Item::Call(Call::new(Shape::Open, frame, start)));
        }
    }

    #[inline(always)]
    fn close(&mut self, frame: &Frame, _: &[Frame], clock: &Cost, has_end: bool) {
        let end = clock.instructions;
        if (self.wants_calls || !has_end) && self.clocks.start < end && end <= self.clocks.end {
            if has_end {
                push_call(&mut self.items, Call::new(Shape::Close, frame, end));
            } else if self.wants_calls || self.context.options.last.is_some() {
                self.leave_unfinished(Call::new(Shape::Unfinished, frame, end));
            }
        }
    }
}

impl Observer for Collector<'_, '_, '_> {
    /// The step, and the instructions in it that make lines.
    type Memo = (StepId, u32);

    fn learn(&mut self, step: &Step<'_>, steps: &Steps) -> Self::Memo {
        self.learnt += 1;
        let instructions = step.runs.iter().map(|&run| steps.run(run).instructions);
        (StepId(self.learnt - 1), if self.wants_calls { 0 } else { instructions.sum() })
    }

    #[inline(always)]
    fn step(&mut self, &mut (id, instructions): &mut Self::Memo, _: &Frame, clock: &Cost) {
        let clock = clock.instructions;
        let end = clock + u64::from(instructions);
        if id != StepId::EMPTY {
            self.latest = id;
        }
        if instructions != 0 && end > self.clocks.start && clock < self.clocks.end {
            self.items.push(Item::Step { id, clock });
        }
    }

    fn event(&mut self, event: &Event, clock: &Cost) {
        let (symbols, clock) = (self.context.analysis.symbols, clock.instructions);
        let after = |at| format!(", at {}", short(&symbols.location(at)));
        self.unfinished = 0;
        match event {
            Event::Gap(gap) => {
                let place = gap.at.map_or(String::new(), |at| {
                    at.code.map_or_else(|| format!(", at {:#x}", at.address), after)
                });
                self.note(clock, &format!("gap at clock {clock}{place}: {}", gap.reason));
                if clock <= self.clocks.end {
                    self.gaps.push(ThreadGap { thread: self.thread, clock, gap: gap.clone() });
                }
            }
            Event::Exec => self.note(clock, "exec"),
            Event::PtWrite { value, at, ahead } => {
                self.note(clock + u64::from(*ahead), &format!("ptwrite {value:#x}{}", after(*at)));
            }
        }
    }

    fn end_piece(&mut self, clock: &Cost, is_last: bool) {
        let capacity = self.items.len();
        let mut items = std::mem::replace(&mut self.items, Vec::with_capacity(capacity));
        if let Some(last) = self.context.options.last {
            // Each of these makes at least one line. The spare one may yet be joined to another.
            let mut counted = items.iter().enumerate().rev().filter(|(_, item)| !item.is_comment());
            let first = counted.nth(last.get() as usize).map_or(0, |(index, _)| index);
            items.drain(..first);
        }
        let is_final = is_last || clock.instructions > self.clocks.end;
        let gaps = std::mem::take(&mut self.gaps);
        self.stretches.push(Stretch { thread: self.thread, items, gaps, is_final });
    }

    fn end_batch(&mut self, batch: &Batch<'_>) -> ControlFlow<()> {
        let mut stretches = std::mem::take(&mut self.stretches);
        let is_more_wanted =
            batch.in_order(self.joiner, |joiner| joiner.join(&mut stretches, self.context));
        self.renderer.prepare(stretches.iter().flat_map(|stretch| &stretch.items), batch.steps);
        match self.context.options.last {
            Some(_) => self.keep_tails(batch, &stretches),
            None => self.write_all(batch, &stretches)?,
        }
        is_more_wanted
    }

    fn retire(&mut self, _: &mut dyn Iterator<Item = Self::Memo>, _: &Steps) {
        self.learnt = 0;
        self.renderer.forget_steps();
    }
}
