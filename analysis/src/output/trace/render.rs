//! Turns items into text.

use ptprof_decoder::{CodeAddress, ExitKind, StepId, Steps, Target};

use super::calls::CallTexts;
use super::collect::Item;
use super::runs::RunTexts;
use super::{Context, disassembler, short};
use crate::source::{lines_at, short_line};

pub(super) struct Renderer<'a, 'r> {
    context: &'a Context<'a, 'r>,
    runs: RunTexts,
    calls: CallTexts,
}

impl<'a, 'r> Renderer<'a, 'r> {
    pub fn new(context: &'a Context<'a, 'r>) -> Self {
        Self { context, runs: RunTexts::default(), calls: CallTexts::default() }
    }

    /// Makes the texts that these items are the first to need: all at once, since each question
    /// to DWARF reads whole compilation units.
    pub fn prepare<'i>(&mut self, items: impl Iterator<Item = &'i Item>, steps: &Steps) {
        for item in items {
            match item {
                Item::Step { id, .. } => self.runs.request(*id, steps),
                Item::Call(call) => self.calls.request(call),
                Item::Stop(_) | Item::Note(_) => {}
            }
        }
        self.runs.make_requested(steps, self.context);
        self.calls.make_requested(self.context);
    }

    #[inline(always)]
    pub fn render(&self, item: &Item, steps: &Steps, text: &mut Vec<u8>) {
        match item {
            Item::Step { id, clock } => {
                self.runs.render(steps.step(*id).runs, *clock, &self.context.options.clocks, text);
            }
            Item::Call(call) => self.calls.render(call, text),
            Item::Stop(id) => text.extend(self.stop(*id, steps).unwrap_or_default().bytes()),
            Item::Note(line) => text.extend_from_slice(line.as_bytes()),
        }
    }

    /// An instruction that faults does not count as executed, but it is the one to look at.
    #[cold]
    fn stop(&self, id: StepId, steps: &Steps) -> Option<String> {
        let (step, analysis) = (steps.step(id), self.context.analysis);
        let last = step.runs.last().map(|&run| steps.run(run));
        let next = match last {
            Some(run) if run.kind == ExitKind::Interrupted => {
                let last = run.last();
                let address = last.at.address.wrapping_add(last.length.into());
                Target { address: run.end(), code: Some(CodeAddress { address, ..last.at }) }
            }
            Some(run) => run.target?,
            None => step.arrival?.to,
        };
        let Some(at) = next.code else {
            return Some(format!(
                "# stopped before: {:#x}, where no code is known\n",
                next.address
            ));
        };
        let text = disassembler(analysis).text(at, last.map_or(64, |run| run.block.bitness()));
        let source = lines_at(analysis.symbols, [at]).remove(0);
        let source = source.map_or(String::new(), |line| format!("  {}", short_line(&line)));
        let location = short(&analysis.symbols.location(at));
        Some(format!("# stopped before: {location}  {text}{source}\n"))
    }

    pub fn forget_steps(&mut self) {
        self.runs = RunTexts::default();
    }
}
