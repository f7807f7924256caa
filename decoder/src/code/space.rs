//! Looks up the code at a run-time address and a time.

use std::ops::Range;

use super::history::{Content, Source};
use super::{Code, CodeAddress, MissingCode, Object, Validity};

/// The lowest address of the kernel's half of an address space.
const KERNEL_START: u64 = 1 << 63;

/// Addresses, and their source for a span of time.
#[derive(Clone)]
pub(super) struct Piece {
    pub range: Range<u64>,
    pub validity: Validity,
    pub source: Source,
}

/// The pieces of one address space.
///
/// Those that last to the end are disjoint, so a binary search finds them. Those that ended are in
/// a segment tree over addresses. The pieces of one node all span its addresses and so are disjoint
/// in time, which leaves one binary search for each level.
#[derive(Default)]
pub(super) struct Table {
    lasting: Vec<Piece>,
    ended: Vec<Piece>,
    /// Where the tree's leaves begin and end.
    bounds: Vec<u64>,
    /// Indexes into `ended`, in order of time. Node `n` has the children `2n` and `2n + 1`.
    nodes: Vec<Vec<u32>>,
}

impl Table {
    /// Takes pieces in the order of [`super::history::History::finish`].
    pub fn new(pieces: impl Iterator<Item = Piece>) -> Table {
        let (mut lasting, mut ended): (Vec<_>, Vec<_>) =
            pieces.partition(|piece| piece.validity.until_ns == u64::MAX);
        lasting.dedup_by(|next, last| {
            let joins = (last.range.end, last.validity, last.source)
                == (next.range.start, next.validity, next.source);
            if joins {
                last.range.end = next.range.end;
            }
            joins
        });
        ended.sort_by_key(|piece| piece.validity.until_ns);
        let mut bounds: Vec<u64> =
            ended.iter().flat_map(|piece| [piece.range.start, piece.range.end]).collect();
        bounds.sort_unstable();
        bounds.dedup();
        let mut nodes = vec![Vec::new(); 2 * bounds.len()];
        let leaf = |address| bounds.len() + bounds.partition_point(|&bound| bound < address);
        for (index, piece) in ended.iter().enumerate() {
            let (mut low, mut high) = (leaf(piece.range.start), leaf(piece.range.end));
            while low < high {
                if low % 2 == 1 {
                    nodes[low].push(index as u32);
                }
                if high % 2 == 1 {
                    nodes[high - 1].push(index as u32);
                }
                (low, high) = (low.div_ceil(2), high / 2);
            }
        }
        Table { lasting, ended, bounds, nodes }
    }

    pub fn has_versions(&self) -> bool {
        !self.ended.is_empty()
    }

    pub fn pieces(&self) -> impl Iterator<Item = &Piece> {
        self.lasting.iter().chain(&self.ended)
    }

    fn find(&self, address: u64, time_ns: u64) -> Option<&Piece> {
        let last =
            self.lasting.get(self.lasting.partition_point(|piece| piece.range.end <= address));
        let last = last.filter(|piece| piece.range.start <= address)?;
        if last.validity.contains(time_ns) {
            return Some(last);
        }
        let leaf = self.bounds.partition_point(|&bound| bound <= address).checked_sub(1)?;
        let parent = |&node: &usize| (node > 1).then_some(node / 2);
        std::iter::successors(Some(self.bounds.len() + leaf), parent).find_map(|node| {
            let node = &self.nodes[node];
            let is_over = |&index: &u32| self.ended[index as usize].validity.until_ns <= time_ns;
            let piece = &self.ended[*node.get(node.partition_point(is_over))? as usize];
            piece.validity.contains(time_ns).then_some(piece)
        })
    }
}

/// The code of one process between execs, and the kernel's.
#[derive(Clone, Copy)]
pub struct Space<'r> {
    pub(super) objects: &'r [Object],
    pub(super) user: &'r Table,
    pub(super) kernel: &'r Table,
    /// A forked child that changes nothing sees its parent's table as it was at the fork.
    pub(super) frozen_at_ns: Option<u64>,
}

impl<'r> Space<'r> {
    /// The code at `address` at that time, and for how long the answer holds.
    pub fn code_at(&self, address: u64, time_ns: u64) -> (Result<Code<'r>, MissingCode>, Validity) {
        if let Some(piece) = self.user.find(address, self.frozen_at_ns.unwrap_or(time_ns)) {
            let is_frozen = self.frozen_at_ns.is_some();
            return (
                self.read(piece, address),
                if is_frozen { Validity::ALWAYS } else { piece.validity },
            );
        }
        match self.kernel.find(address, time_ns) {
            Some(piece) => (self.read(piece, address), piece.validity),
            None if address >= KERNEL_START => (Err(MissingCode::Kernel), Validity::ALWAYS),
            None => (Err(MissingCode::NoMapping), Validity::ALWAYS),
        }
    }

    /// Whether any address changed its content. If not, every answer is [`Validity::ALWAYS`].
    pub fn has_versions(&self) -> bool {
        self.frozen_at_ns.is_none() && self.user.has_versions() || self.kernel.has_versions()
    }

    /// Whether `address` is the entry point of the file that was first mapped there.
    pub(crate) fn is_entry_point(&self, address: u64) -> bool {
        self.code_at(address, 0).0.is_ok_and(|code| {
            let file = self.objects[code.at.object.0 as usize].file.as_ref();
            file.and_then(|file| file.image().ok()?.entry_point) == Some(code.at.address)
        })
    }

    fn read(&self, piece: &Piece, run_time_address: u64) -> Result<Code<'r>, MissingCode> {
        let (id, found) = match piece.source {
            Source { content: Content::Mapped, file: Some(view) } => {
                let object = &self.objects[view.object.0 as usize];
                let file = object.file.as_ref().expect("a mapped object has a file");
                let unavailable =
                    |&reason| MissingCode::Object { path: object.path.clone(), reason };
                let offset = run_time_address.wrapping_sub(view.base);
                (view.object, file.image().map_err(unavailable)?.code_at_offset(offset))
            }
            Source { content: Content::Layer { object, bias }, .. } => {
                let address = run_time_address.wrapping_sub(bias);
                (
                    object,
                    self.objects[object.0 as usize].code_at(address).map(|code| (address, code)),
                )
            }
            Source { content: Content::Mapped, file: None } => return Err(MissingCode::Generated),
            Source { content: Content::ChangedUnseen, .. } => {
                return Err(MissingCode::ChangedUnseen);
            }
            Source { content: Content::Ambiguous, .. } => return Err(MissingCode::Ambiguous),
        };
        let (address, bytes) = found.ok_or(MissingCode::NoMapping)?;
        let length = (piece.range.end - run_time_address).min(bytes.len() as u64);
        Ok(Code {
            at: CodeAddress { object: id, address },
            bytes: &bytes[..length as usize],
            bitness: self.objects[id.0 as usize].bitness(),
        })
    }
}
