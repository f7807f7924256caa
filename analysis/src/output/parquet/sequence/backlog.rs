//! Raw rows that wait to be encoded, and their sorting into row groups by thread.
//!
//! Each thread has its own clock. A row group of several threads therefore spans a wide range of
//! clocks, and a reader cannot skip it. So a thread with enough rows gets a group of its own.

use std::io;
use std::ops::Range;

use ptprof_decoder::ThreadId;

use crate::output::parquet::encode::{Encoded, RowGroup};

/// Threads with fewer rows than this share a group: a group's metadata costs about 500 bytes.
const ROWS_FOR_OWN_GROUP: usize = 4096;

/// Rows of one thread that follow each other without a break.
pub struct Span {
    pub thread: ThreadId,
    /// The thread's clock where they begin.
    pub clock: u64,
    rows: Range<usize>,
}

pub struct Backlog<T> {
    /// Push onto this, after [`Self::begin_span`].
    pub rows: Vec<T>,
    spans: Vec<Span>,
    group: RowGroup,
    encoded: Vec<io::Result<Encoded>>,
}

impl<T> Backlog<T> {
    pub fn new() -> Self {
        Self {
            rows: Vec::new(),
            spans: Vec::new(),
            group: RowGroup::default(),
            encoded: Vec::new(),
        }
    }

    /// The rows from here on are this thread's, from this clock.
    pub fn begin_span(&mut self, thread: ThreadId, clock: u64) {
        self.end_span();
        self.spans.push(Span { thread, clock, rows: self.rows.len()..self.rows.len() });
    }

    fn end_span(&mut self) {
        if let Some(span) = self.spans.last_mut() {
            span.rows.end = self.rows.len();
        }
        self.spans.pop_if(|span| span.rows.is_empty());
    }

    /// Encodes all rows, with `add` called for each span. A new span must begin after this.
    pub fn encode(&mut self, mut add: impl FnMut(&mut RowGroup, &Span, &[T])) {
        self.end_span();
        self.spans.sort_by_key(|span| span.thread);
        let is_large = |spans: &&[Span]| {
            spans.iter().map(|span| span.rows.len()).sum::<usize>() >= ROWS_FOR_OWN_GROUP
        };
        let (large, small): (Vec<_>, Vec<_>) =
            self.spans.chunk_by(|a, b| a.thread == b.thread).partition(is_large);
        for threads in large.chunks(1).chain([&small[..]]) {
            for span in threads.iter().copied().flatten() {
                add(&mut self.group, span, &self.rows[span.rows.clone()]);
            }
            self.encoded.push(self.group.finish());
        }
        self.rows.clear();
        self.spans.clear();
    }

    /// Takes the row groups that have been encoded.
    pub fn take(&mut self) -> Vec<io::Result<Encoded>> {
        std::mem::take(&mut self.encoded)
    }
}
