//! Turns items into text.

use ptprof_decoder::Steps;

use super::Context;
use super::calls::CallTexts;
use super::collect::Item;
use super::runs::RunTexts;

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
                Item::Note(_) => {}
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
            Item::Note(line) => text.extend_from_slice(line.as_bytes()),
        }
    }

    pub fn forget_steps(&mut self) {
        self.runs = RunTexts::default();
    }
}
