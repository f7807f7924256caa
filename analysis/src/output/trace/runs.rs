//! The lines of blocks, basic blocks and instructions.

use std::ops::Range;

use ptprof_decoder::{CodeAddress, ExitKind, Run, RunId, StepId, Steps};
use rustc_hash::FxHashMap;

use super::{Context, Unit, disassembler, push_number, short};
use crate::source::{lines_at, short_line};

/// The text before and after a line's clock, as offsets into [`RunTexts::text`].
#[derive(Clone, Copy)]
struct Line {
    start: usize,
    before_clock: u32,
    length: u32,
}

/// A line within a run.
#[derive(Clone, Copy)]
struct Entry {
    line: u32,
    clock_offset: u32,
}

#[derive(Clone, Default)]
struct RunText {
    entries: Range<u32>,
    /// Zero until the text is requested.
    instructions: u32,
}

/// What a line is about. Runs overlap, and share the lines of what they have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Subject {
    Run(RunId),
    BasicBlock(u32),
    Instruction { at: CodeAddress, address: u64, bitness: u8 },
}

#[derive(Default)]
pub(super) struct RunTexts {
    text: Vec<u8>,
    lines: Vec<Line>,
    line_ids: FxHashMap<Subject, u32>,
    entries: Vec<Entry>,
    runs: Vec<RunText>,
    is_step_known: Vec<bool>,
    requested: Vec<RunId>,
}

impl RunTexts {
    #[inline(always)]
    pub fn request(&mut self, step: StepId, steps: &Steps) {
        if self.is_step_known.get(step.0 as usize) != Some(&true) {
            self.request_new(step, steps);
        }
    }

    #[cold]
    fn request_new(&mut self, step: StepId, steps: &Steps) {
        self.is_step_known.resize(steps.step_count(), false);
        self.runs.resize(steps.runs().len(), RunText::default());
        self.is_step_known[step.0 as usize] = true;
        for &id in steps.step(step).runs {
            let known = &mut self.runs[id.0 as usize].instructions;
            if std::mem::replace(known, steps.run(id).instructions) == 0 {
                self.requested.push(id);
            }
        }
    }

    pub fn make_requested(&mut self, steps: &Steps, context: &Context<'_, '_>) {
        let mut new = Vec::new();
        for id in std::mem::take(&mut self.requested) {
            let first = self.entries.len() as u32;
            for (subject, at, clock_offset) in subjects(id, steps.run(id), context) {
                let line = *self.line_ids.entry(subject).or_insert_with(|| {
                    new.push((subject, at));
                    (self.lines.len() + new.len() - 1) as u32
                });
                self.entries.push(Entry { line, clock_offset });
            }
            self.runs[id.0 as usize].entries = first..self.entries.len() as u32;
        }
        if new.is_empty() {
            return;
        }

        let symbols = context.analysis.symbols;
        let mut disassembler = disassembler(context.analysis);
        for (&(subject, at), source) in new.iter().zip(lines_at(symbols, new.iter().map(|it| it.1)))
        {
            let detail = match subject {
                Subject::Run(id) => exit_words(steps.run(id)),
                Subject::BasicBlock(_) => String::new(),
                Subject::Instruction { bitness, .. } => {
                    format!("{:36}  ", disassembler.text(at, bitness))
                }
            };
            let before = leading_columns(subject, steps, context);
            let (location, source) =
                (short(&symbols.location(at)), source.as_ref().map(short_line));
            let line = format!("{before}  {location:28}  {detail}{}", source.unwrap_or_default());
            let start = self.text.len();
            self.text.extend_from_slice(line.trim_end().as_bytes());
            self.text.push(b'\n');
            let length = (self.text.len() - start) as u32;
            self.lines.push(Line { start, before_clock: before.len() as u32, length });
        }
    }

    #[inline(always)]
    pub fn render(&self, runs: &[RunId], mut clock: u64, wanted: &Range<u64>, out: &mut Vec<u8>) {
        for run in runs {
            let RunText { entries, instructions } = &self.runs[run.0 as usize];
            for entry in &self.entries[entries.start as usize..entries.end as usize] {
                let clock = clock + u64::from(entry.clock_offset);
                if wanted.contains(&clock) {
                    let line = self.lines[entry.line as usize];
                    let text = &self.text[line.start..][..line.length as usize];
                    let (before, after) = text.split_at(line.before_clock as usize);
                    if !before.is_empty() {
                        out.extend_from_slice(before);
                    }
                    push_number(out, clock);
                    out.extend_from_slice(after);
                }
            }
            clock += u64::from(*instructions);
        }
    }
}

/// What each line of a run is about, with its address and the instructions that come before it.
fn subjects(id: RunId, run: &Run, context: &Context<'_, '_>) -> Vec<(Subject, CodeAddress, u32)> {
    let Context { profile, flow, .. } = context;
    match context.options.unit {
        Unit::Blocks | Unit::Calls => vec![(Subject::Run(id), run.block.start(), 0)],
        Unit::BasicBlocks => {
            let block = profile.exit_of(run).map(|exit| profile.exits[exit].block);
            let path = block.into_iter().flat_map(|block| flow.path(block, run.instructions));
            path.map(|step| {
                let at = flow.basic_blocks[step.basic_block as usize].at;
                (Subject::BasicBlock(step.basic_block), at, step.clock_offset)
            })
            .collect()
        }
        Unit::Instructions => (run.block.instructions().zip(0..run.instructions))
            .map(|(instruction, index)| {
                let (at, address) =
                    (instruction.at, run.entry.wrapping_add(instruction.offset.into()));
                (Subject::Instruction { at, address, bitness: run.block.bitness() }, at, index)
            })
            .collect(),
    }
}

/// The columns before the clock.
fn leading_columns(subject: Subject, steps: &Steps, context: &Context<'_, '_>) -> String {
    let Context { profile, flow, options, .. } = context;
    let ids = match subject {
        _ if !options.ids => None,
        Subject::Run(id) => profile.exit_of(steps.run(id)).map(|exit| {
            format!("{:<6} {:<2} ", profile.exits[exit].block, profile.exits[exit].number)
        }),
        Subject::BasicBlock(id) => Some(format!("{id:<6} ")),
        Subject::Instruction { at, .. } => flow.holding(at, profile).map(|id| format!("{id:<6} ")),
    };
    match subject {
        Subject::Instruction { address, .. } => format!("{address:x} {}", ids.unwrap_or_default()),
        _ => ids.unwrap_or_default(),
    }
}

fn exit_words(run: &Run) -> String {
    let exit = match run.kind {
        ExitKind::Conditional => {
            let number = run.block.conditionals_in(run.instructions) - 1;
            format!("side exit {number} of {}", run.block.side_exits())
        }
        ExitKind::Interrupted => {
            format!("after {} of {}", run.instructions, run.block.instruction_count())
        }
        _ => "final exit".into(),
    };
    format!("{exit:16}  {:13}  ", run.kind)
}
