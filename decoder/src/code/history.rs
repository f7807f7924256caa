//! Replays the changes to one address space, and gives what lay where and for how long.
//!
//! There is no record of unmapping, so an address keeps its content until another replaces it.
//! The first content holds from the start of time: only real changes need exact times.

use std::ops::Range;

use super::layers::Saved;
use super::{ObjectId, Validity};
use crate::range_map::RangeMap;

/// A mapping of a file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct FileView {
    pub object: ObjectId,
    /// The run-time address of the file's offset 0.
    pub base: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Content {
    /// The mapped file's, or unknown in anonymous memory.
    Mapped,
    /// Saved bytes, found in `object` at the run-time address less `bias`.
    Layer {
        object: ObjectId,
        bias: u64,
    },
    ChangedUnseen,
    Ambiguous,
}

/// Where the bytes of a range come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Source {
    pub file: Option<FileView>,
    pub content: Content,
}

impl Source {
    pub const ANONYMOUS: Source = Source { file: None, content: Content::Mapped };

    fn is_generated(self) -> bool {
        self.file.is_none() && matches!(self.content, Content::Layer { .. })
    }
}

/// What lies at some addresses, from some time on.
#[derive(Clone, Copy)]
pub(super) struct Resident<'a> {
    pub source: Source,
    /// The bytes of a layer, at run-time addresses.
    pub saved: Option<Saved<'a>>,
    from_ns: u64,
    /// The time of the record, or `None` for content that a forked child only presumes to have.
    recorded_ns: Option<u64>,
}

impl Resident<'_> {
    /// Whether a record of this space, or of its parent before the fork, put it there.
    pub fn is_certain(&self) -> bool {
        self.recorded_ns.is_some()
    }
}

/// A rectangle of addresses and time. Those of one space are disjoint.
#[derive(Clone)]
pub(super) struct Stay<'a> {
    pub range: Range<u64>,
    pub validity: Validity,
    pub resident: Resident<'a>,
}

#[derive(Default)]
pub(super) struct History<'a> {
    pub current: RangeMap<Resident<'a>>,
    ended: Vec<Stay<'a>>,
    /// Spares walking over all generated code each time that its memory is mapped again.
    is_anonymous: RangeMap<bool>,
    /// How many ranges were visited, which the caller keeps under a limit.
    pub work: usize,
}

impl<'a> History<'a> {
    /// The space of a child that was forked at `time_ns` from the one that `parent` describes.
    pub fn forked(parent: &[Stay<'a>], time_ns: u64) -> Self {
        let mut child = History { work: parent.len(), ..History::default() };
        for stay in parent.iter().filter(|stay| stay.validity.contains(time_ns)) {
            let recorded_ns = stay.resident.recorded_ns.filter(|&recorded| recorded <= time_ns);
            let resident = Resident { from_ns: 0, recorded_ns, ..stay.resident };
            child.current.insert(stay.range.clone(), resident);
        }
        child
    }

    /// Maps a file or, with `None`, anonymous memory.
    pub fn map(&mut self, range: Range<u64>, file: Option<FileView>, time_ns: Option<u64>) {
        let source = Source { file, content: Content::Mapped };
        for (part, was_anonymous) in self.is_anonymous.cover(range.clone()) {
            if file.is_some() || was_anonymous != Some(true) {
                self.place(part, source, None, time_ns);
            }
        }
        self.is_anonymous.insert(range, file.is_none());
    }

    /// Puts new content in `range`. Without a time, it cannot be told from what was there before.
    pub fn place(
        &mut self,
        range: Range<u64>,
        source: Source,
        saved: Option<Saved<'a>>,
        time_ns: Option<u64>,
    ) {
        for (part, old) in self.current.cover(range) {
            self.work += 1;
            let mut new = Resident { source, saved, from_ns: 0, recorded_ns: time_ns.or(Some(0)) };
            match (old.filter(Resident::is_certain), time_ns) {
                (None, _) => {}
                (Some(old), _) if old.source == source => continue,
                // The kernel reports a whole anonymous area anew whenever it grows or its
                // protection changes, and the code in it stays.
                (Some(old), _) if source == Source::ANONYMOUS && old.source.is_generated() => {
                    continue;
                }
                (Some(old), _) if old.source == Source::ANONYMOUS && source.is_generated() => {
                    new.from_ns = old.from_ns;
                }
                (Some(old), Some(time_ns)) => {
                    new.from_ns = time_ns.max(old.from_ns);
                    if old.from_ns < time_ns {
                        let validity = Validity { from_ns: old.from_ns, until_ns: time_ns };
                        self.ended.push(Stay { range: part.clone(), validity, resident: old });
                    }
                }
                (Some(old), None) => {
                    let source = Source { content: Content::Ambiguous, ..source };
                    new = Resident { source, saved: None, ..old };
                }
            }
            self.current.insert(part, new);
        }
    }

    /// The stays that ended, in order of time, and then those that last, in order of address.
    pub fn finish(mut self) -> Vec<Stay<'a>> {
        self.ended.extend(self.current.iter().map(|(range, resident)| {
            let validity = Validity { from_ns: resident.from_ns, until_ns: u64::MAX };
            Stay { range, validity, resident }
        }));
        self.ended
    }
}
