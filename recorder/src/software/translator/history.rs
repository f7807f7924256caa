//! What the recording already says about the code of one address space.

use std::collections::BTreeMap;
use std::ops::Range;

use ptprof_decoder::range_map::RangeMap;

use crate::os::PAGE_SIZE;
use crate::procfs::Mapping;

/// Device, inode, and address less file offset; zeros for anonymous memory.
type Backing = (u64, u64, u64);

fn backing(mapping: &Mapping) -> Backing {
    match mapping.inode {
        0 => (0, 0, 0),
        inode => (mapping.dev, inode, mapping.start.wrapping_sub(mapping.offset)),
    }
}

/// A range for which the recording has a mapping.
#[derive(Clone, Copy)]
pub struct Announced {
    /// `None` once it has been unmapped.
    backing: Option<Backing>,
    /// The recording holds the mapped file.
    pub has_object: bool,
    /// Another mapping was there before.
    pub is_reused: bool,
}

/// The bytes of a page that were last saved, each above a set bit 8; 0 for the others.
type SavedPage = Box<[u16; PAGE_SIZE as usize]>;

/// How some code compares with the recording.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Novelty {
    Known,
    /// Some of it has never been saved.
    New,
    /// It replaces saved bytes.
    Changed,
}

/// The mappings and bytes that the recording has for one address space.
pub struct History {
    announced: RangeMap<Announced>,
    /// Pages that the recording has bytes for. `None` if only a parent process knows which.
    saved: BTreeMap<u64, Option<SavedPage>>,
}

impl History {
    pub fn new() -> Self {
        History { announced: RangeMap::default(), saved: BTreeMap::new() }
    }

    /// That of a child, which inherits the mappings and bytes in the recording too.
    pub fn fork(&self) -> Self {
        let saved = self.saved.keys().map(|&page| (page, None)).collect();
        History { announced: self.announced.clone(), saved }
    }

    pub fn announced(&self, address: u64) -> Option<Announced> {
        self.announced.get(address)
    }

    /// Whether saved bytes hide some of this page of the mapped file.
    pub fn has_saved(&self, page: u64) -> bool {
        self.saved.contains_key(&page)
    }

    /// The parts of a mapping that the recording lacks, each with whether it replaces another.
    pub fn unannounced(&self, mapping: &Mapping) -> Vec<(Mapping, bool)> {
        let pieces = self.announced.cover(mapping.range()).into_iter();
        let news =
            pieces.filter(|(_, old)| old.and_then(|old| old.backing) != Some(backing(mapping)));
        let mut parts: Vec<(Mapping, bool)> = Vec::new();
        for (range, old) in news {
            match parts.last_mut() {
                Some((part, is_reused)) if part.range().end == range.start => {
                    part.length = range.end - part.start;
                    *is_reused |= old.is_some();
                }
                _ => {
                    let (start, length) = (range.start, range.end - range.start);
                    let offset = mapping.offset + (start - mapping.start);
                    let part = Mapping { start, length, offset, ..mapping.clone() };
                    parts.push((part, old.is_some()));
                }
            }
        }
        parts
    }

    /// The recording has got this mapping, which ends the bytes saved under it.
    pub fn announce(&mut self, mapping: &Mapping, has_object: bool, is_reused: bool) {
        let announced = Announced { backing: Some(backing(mapping)), has_object, is_reused };
        self.announced.insert(mapping.range(), announced);
        while let Some((&page, _)) = self.saved.range(mapping.range()).next() {
            self.saved.remove(&page);
        }
    }

    /// Whatever is mapped here next is new, even the same file, which may have been rewritten.
    pub fn unmap(&mut self, range: Range<u64>) {
        for (range, announced) in self.announced.cover(range) {
            if let Some(announced) = announced {
                self.announced.insert(range, Announced { backing: None, ..announced });
            }
        }
    }

    /// Notes that `bytes` are at `address`. Unless they were known, the caller must save them.
    pub fn save(&mut self, mut address: u64, mut bytes: &[u8]) -> Novelty {
        let mut novelty = Novelty::Known;
        while !bytes.is_empty() {
            let page = self.saved.entry(address & !(PAGE_SIZE - 1)).or_default();
            let page = page.get_or_insert_with(|| Box::new([0; PAGE_SIZE as usize]));
            let slots = &mut page[(address % PAGE_SIZE) as usize..];
            let length = slots.len().min(bytes.len());
            for (slot, &byte) in slots.iter_mut().zip(bytes) {
                let new = 0x100 | u16::from(byte);
                novelty = novelty.max(match std::mem::replace(slot, new) {
                    0 => Novelty::New,
                    old if old == new => Novelty::Known,
                    _ => Novelty::Changed,
                });
            }
            address += length as u64;
            bytes = &bytes[length..];
        }
        novelty
    }
}
