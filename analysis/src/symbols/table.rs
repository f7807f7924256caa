//! Which function each address of one object belongs to, whatever the names came from.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::Role;
use super::ranges::flatten;

/// An index into [`Table::parts`].
pub type PartId = usize;

/// A function, or a piece of one that has a symbol or unwind entry of its own.
pub struct Part {
    pub entry: u64,
    pub role: Role,
    pub origin: Origin,
    name: Range<usize>,
}

pub enum Origin {
    /// Calls and tail calls arrive at its first byte.
    Function,
    /// An assembler label or an uncovered range: a jump to it is no sign of a call.
    Unsure,
    /// Split off another function, which may be unknown.
    Cold { parent: Option<PartId> },
    /// Only its code can tell whether it was split off. That is read if it ever runs.
    MaybeCold { suspicion: Suspicion, verdict: OnceLock<Verdict> },
}

#[derive(Clone)]
pub struct Suspicion {
    pub range: Range<u64>,
    pub parent: Option<PartId>,
    pub evidence: Evidence,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Evidence {
    /// It is named `parent.cold.N`, as are the functions that LLVM outlines and calls.
    NumberedName,
    /// Its unwind entry starts in mid-frame. `parent` is that of the entry before.
    MidFrame,
    /// Its unwind entry follows the parent's, but its code lies before.
    OutOfOrder,
}

#[derive(Clone, Copy)]
pub enum Verdict {
    Function(Role),
    Cold { parent: Option<PartId> },
}

/// Where claims overlap, the later variant wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    Uncovered,
    UnwindEntry,
    Symbol,
    Stub,
}

#[derive(Default)]
pub struct Builder {
    pub parts: Vec<Part>,
    names: Vec<u8>,
    claims: Vec<(Range<u64>, (Rank, PartId))>,
}

impl Builder {
    /// Adds a part. Within one rank, later parts cover earlier ones.
    pub fn add(&mut self, range: Range<u64>, rank: Rank, name: &[u8], origin: Origin) -> PartId {
        let id = self.add_unclaimed(range.start, name, origin);
        self.claim(range, rank, id);
        id
    }

    /// Gives a part one more range.
    pub fn claim(&mut self, range: Range<u64>, rank: Rank, part: PartId) {
        self.claims.push((range, (rank, part)));
    }

    fn add_unclaimed(&mut self, entry: u64, name: &[u8], origin: Origin) -> PartId {
        let start = self.names.len();
        self.names.extend_from_slice(name);
        self.parts.push(Part { entry, role: Role::Plain, origin, name: start..self.names.len() });
        self.parts.len() - 1
    }

    /// Fills the holes, each with a part of its own. They also end at the edges of `code`.
    pub fn finish(mut self, code: &[Range<u64>]) -> Table {
        let mut claims = std::mem::take(&mut self.claims);
        let regions = std::iter::once(0..u64::MAX).chain(code.iter().cloned());
        claims.extend(regions.enumerate().map(|(index, range)| (range, (Rank::Uncovered, index))));
        let mut pieces = Vec::new();
        let mut is_entered = vec![false; self.parts.len()];
        for (range, (rank, part)) in flatten(claims) {
            let part = match rank {
                Rank::Uncovered => self.add_unclaimed(range.start, b"", Origin::Unsure),
                _ => part,
            };
            if let Some(is_entered) = is_entered.get_mut(part) {
                *is_entered |= range.contains(&self.parts[part].entry);
            }
            pieces.push((range, part));
        }
        // An entry identifies its function, so a part whose entry was covered needs another.
        for (range, part) in &pieces {
            if let Some(is_entered @ false) = is_entered.get_mut(*part) {
                *is_entered = true;
                self.parts[*part].entry = range.start;
                self.parts[*part].origin = Origin::Unsure;
            }
        }
        Table { pieces, parts: self.parts, names: self.names, latest: AtomicUsize::new(0) }
    }
}

/// Disjoint pieces that tile the address space.
pub struct Table {
    pub pieces: Vec<(Range<u64>, PartId)>,
    pub parts: Vec<Part>,
    names: Vec<u8>,
    /// The piece that was asked for last, as addresses mostly come in order.
    latest: AtomicUsize,
}

impl Table {
    pub fn piece_at(&self, address: u64) -> (Range<u64>, PartId) {
        let mut index = self.latest.load(Relaxed);
        if !self.pieces[index].0.contains(&address) {
            index = self.pieces.partition_point(|(range, _)| range.start <= address) - 1;
            self.latest.store(index, Relaxed);
        }
        self.pieces[index].clone()
    }

    /// The part's symbol; empty if it has none.
    pub fn symbol(&self, part: PartId) -> &[u8] {
        &self.names[self.parts[part].name.clone()]
    }
}
