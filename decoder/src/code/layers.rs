//! Sorts saved code into versions, so that an address in one version has one content.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::range_map::RangeMap;

/// Bytes and the address of the first.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Saved<'a> {
    pub address: u64,
    pub bytes: &'a [u8],
}

impl<'a> Saved<'a> {
    pub fn range(self) -> Range<u64> {
        self.address..self.address + self.bytes.len() as u64
    }

    /// The bytes of `range`, which must lie inside.
    pub fn part(self, range: &Range<u64>) -> &'a [u8] {
        &self.bytes[(range.start - self.address) as usize..(range.end - self.address) as usize]
    }
}

/// The versions of one process's generated code, or of the patches to one file.
#[derive(Default)]
pub(super) struct Layers<'a> {
    versions: Vec<Vec<Saved<'a>>>,
    /// The highest version that holds each address.
    top: RangeMap<(usize, Saved<'a>)>,
    /// Code that flips between a few contents keeps to as many versions.
    known: FxHashMap<Saved<'a>, usize>,
}

impl<'a> Layers<'a> {
    /// Puts `code` above every version that has other bytes in its range, and tells which that is.
    pub fn add(&mut self, code: Saved<'a>) -> usize {
        *self.known.entry(code).or_insert_with(|| {
            let lowest_fit = |(range, below): (_, Option<(usize, Saved)>)| {
                below.map(|(version, old)| {
                    version + usize::from(old.part(&range) != code.part(&range))
                })
            };
            let parts = self.top.cover(code.range()).into_iter();
            let version = parts.filter_map(lowest_fit).max().unwrap_or(0);
            self.top.insert(code.range(), (version, code));
            self.versions.resize_with(self.versions.len().max(version + 1), Vec::new);
            self.versions[version].push(code);
            version
        })
    }

    /// Each version's code, joined into disjoint pieces by rising address.
    pub fn into_pieces(self) -> impl Iterator<Item = Vec<(u64, Vec<u8>)>> {
        self.versions.into_iter().map(|mut saved| {
            saved.sort_by_key(|code| code.address);
            let mut pieces: Vec<(u64, Vec<u8>)> = Vec::new();
            for code in saved {
                match pieces.last_mut() {
                    Some((start, bytes)) if code.address - *start <= bytes.len() as u64 => {
                        let shared = bytes.len() - (code.address - *start) as usize;
                        bytes.extend_from_slice(code.bytes.get(shared..).unwrap_or_default());
                    }
                    _ => pieces.push((code.address, code.bytes.to_vec())),
                }
            }
            pieces
        })
    }
}
