//! The two stages that batches take in order: mending the cuts between them, and writing.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::num::NonZeroU64;
use std::ops::ControlFlow;

use ptprof_decoder::ThreadId;
use rustc_hash::{FxHashMap, FxHashSet};

use super::calls::{Call, Shape};
use super::collect::{Item, Stretch, push_call};
use super::{Context, thread_line};
use crate::{Analysis, ThreadGap};

/// Makes the items read as if the trace had not been cut into batches.
pub(super) struct Joiner {
    /// The thread of the latest item.
    thread: Option<ThreadId>,
    /// A call that a thread made last, and that may turn out to make none itself.
    held: FxHashMap<ThreadId, Call>,
    /// The threads that may have more to show.
    awaited: FxHashSet<ThreadId>,
    gaps: Vec<ThreadGap>,
}

impl Joiner {
    pub fn new(context: &Context<'_, '_>) -> Self {
        let Analysis { recording, scope, .. } = context.analysis;
        let turns = recording.streams().iter().flat_map(|stream| &stream.turns);
        let mut awaited: FxHashSet<_> = turns.map(|turn| turn.thread).collect();
        awaited.retain(|thread| scope.threads.as_ref().is_none_or(|only| only.contains(thread)));
        Self { thread: None, held: FxHashMap::default(), awaited, gaps: Vec::new() }
    }

    /// Breaks once no thread has more to show.
    pub fn join(
        &mut self,
        stretches: &mut [Stretch],
        context: &Context<'_, '_>,
    ) -> ControlFlow<()> {
        for Stretch { thread, items, gaps, is_final } in stretches {
            self.gaps.append(gaps);
            if let Some(open) = self.held.remove(thread) {
                let mut joined = vec![Item::Call(open)];
                if let Some(&Item::Call(first)) = items.first() {
                    push_call(&mut joined, first);
                    items.splice(..1, joined);
                } else {
                    items.splice(..0, joined);
                }
            }
            if *is_final {
                self.awaited.remove(thread);
            } else if let Some(&Item::Call(open @ Call { shape: Shape::Open, .. })) = items.last() {
                items.pop();
                self.held.insert(*thread, open);
            }
            let is_shown_now = !items.is_empty() && context.options.last.is_none();
            if is_shown_now && self.thread.replace(*thread) != Some(*thread) {
                items.insert(0, Item::Note(thread_line(context.analysis, *thread).into()));
            }
        }
        if self.awaited.is_empty() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    pub fn into_gaps(mut self) -> Vec<ThreadGap> {
        self.gaps.sort_by_cached_key(ThreadGap::order);
        self.gaps
    }
}

/// The last lines of one thread.
#[derive(Default)]
struct Tail {
    text: VecDeque<u8>,
    /// The lines that are not comments.
    items: u64,
    /// Grows with each stretch of any thread.
    last_seen: u64,
}

/// Writes text as it comes, or keeps each thread's last lines until the end.
pub(super) struct Sink<'o> {
    out: &'o mut (dyn Write + Send),
    result: io::Result<()>,
    tail_items: u64,
    tails: FxHashMap<ThreadId, Tail>,
    stretches_kept: u64,
}

impl<'o> Sink<'o> {
    pub fn new(last: Option<NonZeroU64>, out: &'o mut (dyn Write + Send)) -> Self {
        let tail_items = last.map_or(0, NonZeroU64::get);
        Self { out, result: Ok(()), tail_items, tails: FxHashMap::default(), stretches_kept: 0 }
    }

    /// Breaks after an error, which [`Self::finish`] returns.
    pub fn write(&mut self, text: &[u8]) -> ControlFlow<()> {
        if self.result.is_ok() {
            self.result = self.out.write_all(text);
        }
        if self.result.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    }

    pub fn keep(&mut self, thread: ThreadId, text: &[u8]) {
        if text.is_empty() {
            return;
        }
        self.stretches_kept += 1;
        let tail = self.tails.entry(thread).or_default();
        let lines = text.split_inclusive(|&byte| byte == b'\n');
        tail.items += lines.filter(|line| line[0] != b'#').count() as u64;
        tail.last_seen = self.stretches_kept;
        tail.text.extend(text);
        while tail.items > self.tail_items {
            tail.items -= u64::from(tail.text[0] != b'#');
            let end = tail.text.iter().position(|&byte| byte == b'\n');
            tail.text.drain(..=end.expect("lines are whole"));
        }
    }

    /// Writes what was kept. The thread that ran last comes last.
    pub fn finish(self, analysis: &Analysis<'_>) -> io::Result<()> {
        self.result?;
        let mut tails: Vec<_> = self.tails.into_iter().collect();
        tails.sort_by_key(|(_, tail)| tail.last_seen);
        for (thread, mut tail) in tails {
            self.out.write_all(thread_line(analysis, thread).as_bytes())?;
            self.out.write_all(tail.text.make_contiguous())?;
        }
        Ok(())
    }
}
