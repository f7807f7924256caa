//! Lines and inlining for batches of addresses.
//!
//! A batch is split by compilation unit. Only the units that hold an address are read, each once
//! and in parallel, and nothing is built for the addresses that were not asked for.

mod inlines;
mod lines;
mod sections;
mod split;
mod units;

use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use gimli::Dwarf;
use rayon::prelude::*;

pub use self::inlines::InlinedCall;
use self::lines::Files;
pub use self::lines::SourceLine;
use self::sections::{SectionCache, Sections};
use self::split::SplitFiles;
use self::units::{Bounds, Units};
use super::debug_files::{DebugFile, Finder};
use super::elf::Elf;
use super::ranges::{find, flatten};

/// What DWARF says about one address.
#[derive(Clone, Default)]
pub struct Source {
    pub line: Option<SourceLine>,
    /// Outermost first. Empty unless asked for.
    pub inlined: Vec<InlinedCall>,
}

/// The file that holds an object's DWARF.
pub struct Carrier<'a> {
    pub elf: &'a Elf<'a>,
    pub path: &'a Path,
    /// The path of the object itself.
    pub object: &'a Path,
}

/// The addresses that lie in one unit, in order.
struct Query<'q> {
    addresses: &'q [u64],
    code_start: u64,
}

impl Query<'_> {
    /// Linkers move the DWARF of discarded functions to address 0, where a large one would
    /// overlap the real code of a position-independent file.
    fn is_discarded(&self, start: u64) -> bool {
        start < self.code_start
    }
}

/// A further file that DWARF refers to.
struct LinkedFile {
    file: DebugFile,
    cache: SectionCache,
}

impl LinkedFile {
    fn new(file: DebugFile) -> Self {
        LinkedFile { file, cache: SectionCache::default() }
    }

    fn sections(&self, suffix: &str) -> Sections<'_> {
        self.cache.load(&Elf::parse(&self.file.bytes), suffix)
    }
}

/// Disjoint address ranges, each with the index of its unit.
type UnitMap = Vec<(Range<u64>, usize)>;

/// What is kept of one object's DWARF from batch to batch.
#[derive(Default)]
pub struct DebugInfo {
    sections: SectionCache,
    supplement: OnceLock<Option<LinkedFile>>,
    package: OnceLock<Option<LinkedFile>>,
    listed: OnceLock<UnitMap>,
    unlisted: OnceLock<UnitMap>,
}

pub fn is_present(elf: &Elf) -> bool {
    sections::find(elf, ".debug_info").is_some()
}

impl DebugInfo {
    /// Looks up `addresses`, which may come in any order.
    pub fn look_up(
        &self,
        carrier: &Carrier,
        finder: &Finder,
        addresses: &[u64],
        wants_inlining: bool,
    ) -> Vec<Source> {
        let mut sources = vec![Source::default(); addresses.len()];
        if addresses.is_empty() || !is_present(carrier.elf) {
            return sources;
        }
        let sections = self.sections.load(carrier.elf, "");
        let Ok(mut dwarf) = Dwarf::load(|id| sections.get(id)) else { return sources };
        let find_supplement = || finder.supplement(carrier.elf, carrier.path).map(LinkedFile::new);
        if let Some(supplement) = self.supplement.get_or_init(find_supplement) {
            let sections = supplement.sections("");
            dwarf.sup = Dwarf::load(|id| sections.get(id)).ok().map(Arc::new);
        }
        let units = Units::new(&dwarf);
        let split = wants_inlining.then(|| SplitFiles::new(finder, carrier.object, &self.package));
        let code_start = carrier.elf.code_ranges().first().map_or(1, |range| range.start);

        let placed = self.place(&units, addresses, code_start);
        let search = |group: &[(usize, u64, usize)]| {
            let unit = units.parse(group[0].0)?;
            let unit = unit.unit_ref(&dwarf);
            let addresses: Vec<u64> = group.iter().map(|&(_, address, _)| address).collect();
            let query = Query { addresses: &addresses, code_start };
            let mut files = Files::new(unit);
            let lines = lines::find(&mut files, &query);
            let inlined = split.as_ref().map(|split| {
                // Without its other half, a skeleton may still hold a copy of the inlining.
                let found = split.inlined_calls(unit, &mut files, &query);
                found.unwrap_or_else(|| inlines::find(&units, unit, &mut files, &query))
            });
            Some((lines, inlined.unwrap_or_default()))
        };
        let groups: Vec<_> = placed.chunk_by(|a, b| a.0 == b.0).collect();
        let found: Vec<_> = groups.par_iter().map(|group| search(group)).collect();
        for (group, found) in groups.iter().zip(found) {
            let (lines, inlined) = found.unwrap_or_default();
            let mut inlined = inlined.into_iter();
            for (&(_, _, position), line) in group.iter().zip(lines) {
                sources[position] = Source { line, inlined: inlined.next().unwrap_or_default() };
            }
        }
        sources
    }

    /// The unit, value and position of each address that has a unit, sorted.
    fn place(&self, units: &Units, addresses: &[u64], code_start: u64) -> Vec<(usize, u64, usize)> {
        let keep = |mut ranges: UnitMap| {
            ranges.retain(|(range, _)| range.start >= code_start);
            // Units claim the same code if each had a copy of it. The linker kept the first.
            let claims = ranges.into_iter().map(|(range, unit)| (range, std::cmp::Reverse(unit)));
            flatten(claims.collect()).into_iter().map(|(range, unit)| (range, unit.0)).collect()
        };
        let listed = self.listed.get_or_init(|| keep(listed_ranges(units)));
        if self.unlisted.get().is_none() && addresses.iter().any(|&it| find(listed, it).is_none()) {
            // Not `get_or_init`: while this thread waits for the pool, it may run another batch.
            let _ = self.unlisted.set(keep(unlisted_ranges(units, listed)));
        }
        let place = |(position, &address)| {
            let (_, unit) =
                find(listed, address).or_else(|| find(self.unlisted.get()?, address))?;
            Some((*unit, address, position))
        };
        let mut placed: Vec<_> = addresses.iter().enumerate().filter_map(place).collect();
        placed.sort();
        placed
    }
}

/// The ranges in `.debug_aranges`.
fn listed_ranges(units: &Units) -> UnitMap {
    let mut ranges = Vec::new();
    let mut headers = units.dwarf.debug_aranges.headers();
    while let Ok(Some(header)) = headers.next() {
        let Some(unit) = units.index_at(header.debug_info_offset()) else { continue };
        let mut entries = header.entries();
        while let Ok(Some(entry)) = entries.next() {
            ranges.push((entry.range().begin..entry.range().end, unit));
        }
    }
    ranges
}

/// The ranges of the other units, from their root entries. Clang writes no `.debug_aranges`.
fn unlisted_ranges(units: &Units, listed: &UnitMap) -> UnitMap {
    let mut is_listed = vec![false; units.count()];
    listed.iter().for_each(|&(_, unit)| is_listed[unit] = true);
    let ranges_of = |index| {
        let unit = units.parse(index)?;
        let mut entries = unit.entries();
        let mut attributes = entries.next_dfs().ok()??.1.attrs();
        let mut bounds = Bounds::default();
        while let Ok(Some(attribute)) = attributes.next() {
            bounds.note(&attribute);
        }
        let mut ranges = Vec::new();
        bounds.for_each_range(unit.unit_ref(units.dwarf), |range| ranges.push((range, index)));
        Some(ranges)
    };
    let unlisted = (0..units.count()).into_par_iter().filter(|&index| !is_listed[index]);
    unlisted.filter_map(ranges_of).flatten_iter().collect()
}
