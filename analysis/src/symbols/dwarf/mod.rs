//! Lines and inlining for batches of addresses.
//!
//! A batch is split by compilation unit. Only the units that hold an address are read, each once
//! and in parallel, and nothing is built for the addresses that were not asked for.

mod inlines;
mod line_index;
mod lines;
mod sections;
mod split;
mod units;

use std::cmp::Reverse;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use gimli::{DebugLineOffset, Dwarf, SectionId};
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
    /// Outermost first.
    pub inlined: Vec<InlinedCall>,
}

/// The file that holds an object's DWARF.
pub struct Carrier<'a> {
    pub elf: &'a Elf<'a>,
    pub path: &'a Path,
    /// The path of the object itself.
    pub object: &'a Path,
}

impl Carrier<'_> {
    fn code_start(&self) -> u64 {
        self.elf.code_ranges().first().map_or(1, |range| range.start)
    }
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

/// Address ranges, each with the index of its unit or the offset of its line program.
type Holders = Vec<(Range<u64>, usize)>;

/// What is kept of one object's DWARF from batch to batch.
#[derive(Default)]
pub struct DebugInfo {
    sections: SectionCache,
    supplement: OnceLock<Option<LinkedFile>>,
    package: OnceLock<Option<LinkedFile>>,
    listed: OnceLock<Holders>,
    unlisted: OnceLock<Holders>,
    line_programs: OnceLock<Option<Holders>>,
}

pub fn is_present(elf: &Elf) -> bool {
    sections::find(elf, ".debug_info").is_some()
}

impl DebugInfo {
    /// The line of each address. They may come in any order.
    pub fn lines(
        &self,
        carrier: &Carrier,
        finder: &Finder,
        addresses: &[u64],
    ) -> Vec<Option<SourceLine>> {
        self.lines_without_units(carrier, addresses).unwrap_or_else(|| {
            let sources = self.look_up(carrier, finder, addresses, false);
            sources.into_iter().map(|source| source.line).collect()
        })
    }

    /// The line and the inlined calls of each address. They may come in any order.
    pub fn sources(&self, carrier: &Carrier, finder: &Finder, addresses: &[u64]) -> Vec<Source> {
        self.look_up(carrier, finder, addresses, true)
    }

    /// `None` if the units are needed, or if reading them takes no inflating.
    fn lines_without_units(
        &self,
        carrier: &Carrier,
        addresses: &[u64],
    ) -> Option<Vec<Option<SourceLine>>> {
        sections::find(carrier.elf, ".debug_info").filter(|it| sections::is_compressed(it))?;
        let is_wanted = |id| matches!(id, SectionId::DebugLine | SectionId::DebugLineStr);
        let sections = self.sections.load_only(carrier.elf, "", is_wanted);
        let dwarf = Dwarf::load(|id| sections.get(id)).ok()?;
        let code_start = carrier.code_start();
        let index = || {
            let debug_line = sections.get(SectionId::DebugLine).ok()?.slice();
            Some(disjoint(line_index::sequences(debug_line)?, code_start))
        };
        let programs = get_or_compute(&self.line_programs, index).as_ref()?;
        let program_of = |address| Some(find(programs, address)?.1);
        search_each_holder(addresses, code_start, program_of, |offset, query| {
            let address_size = carrier.elf.address_size();
            let program =
                dwarf.debug_line.program(DebugLineOffset(offset), address_size, None, None);
            Some(lines::find(&mut Files::of_program(&dwarf, &program.ok()?)?, query))
        })
    }

    fn look_up(
        &self,
        carrier: &Carrier,
        finder: &Finder,
        addresses: &[u64],
        wants_inlining: bool,
    ) -> Vec<Source> {
        let nothing = || vec![Source::default(); addresses.len()];
        if addresses.is_empty() || !is_present(carrier.elf) {
            return nothing();
        }
        let sections = self.sections.load(carrier.elf, "");
        let Ok(mut dwarf) = Dwarf::load(|id| sections.get(id)) else { return nothing() };
        let find_supplement = || finder.supplement(carrier.elf, carrier.path).map(LinkedFile::new);
        if let Some(supplement) = self.supplement.get_or_init(find_supplement) {
            let sections = supplement.sections("");
            dwarf.sup = Dwarf::load(|id| sections.get(id)).ok().map(Arc::new);
        }
        let units = Units::new(&dwarf);
        let split = wants_inlining.then(|| SplitFiles::new(finder, carrier.object, &self.package));
        let code_start = carrier.code_start();

        let listed = self.listed.get_or_init(|| disjoint(listed_ranges(&units), code_start));
        let unlisted = addresses.iter().any(|&it| find(listed, it).is_none()).then(|| {
            get_or_compute(&self.unlisted, || disjoint(unlisted_ranges(&units, listed), code_start))
        });
        let unit_of = |address| Some(find(listed, address).or_else(|| find(unlisted?, address))?.1);
        let search = |index, query: &Query| {
            let unit = units.parse(index)?;
            let unit = unit.unit_ref(&dwarf);
            let mut files = Files::of_unit(unit);
            let lines = lines::find(&mut files, query);
            let inlined = split.as_ref().map(|split| {
                // Without its other half, a skeleton may still hold a copy of the inlining.
                let found = split.inlined_calls(unit, &mut files, query);
                found.unwrap_or_else(|| inlines::find(&units, unit, &mut files, query))
            });
            let mut inlined = inlined.into_iter().flatten();
            let source = |line| Source { line, inlined: inlined.next().unwrap_or_default() };
            Some(lines.into_iter().map(source).collect())
        };
        // A damaged unit has no answers, and the others still do.
        let search = |index, query: &Query| Some(search(index, query).unwrap_or_default());
        search_each_holder(addresses, code_start, unit_of, search).unwrap_or_else(nothing)
    }
}

/// Splits `addresses` by the unit or line program that holds them, searches those in parallel and
/// puts the answers back in order. `None` if a search gives that.
fn search_each_holder<T: Clone + Default + Send>(
    addresses: &[u64],
    code_start: u64,
    holder_of: impl Fn(u64) -> Option<usize>,
    search: impl Fn(usize, &Query) -> Option<Vec<T>> + Sync,
) -> Option<Vec<T>> {
    let place = |(position, &address)| Some((holder_of(address)?, address, position));
    let mut placed: Vec<_> = addresses.iter().enumerate().filter_map(place).collect();
    placed.sort();
    let groups: Vec<_> = placed.chunk_by(|a, b| a.0 == b.0).collect();
    let search_group = |group: &&[(usize, u64, usize)]| {
        let addresses: Vec<u64> = group.iter().map(|&(_, address, _)| address).collect();
        search(group[0].0, &Query { addresses: &addresses, code_start })
    };
    let found: Vec<_> = groups.par_iter().map(search_group).collect::<Option<_>>()?;
    let mut answers = vec![T::default(); addresses.len()];
    for (group, found) in groups.iter().zip(found) {
        for (&(_, _, position), answer) in group.iter().zip(found) {
            answers[position] = answer;
        }
    }
    Some(answers)
}

/// `get_or_init` for work that is done in parallel. While this thread waits for the pool it may
/// run another batch, which must not find the cell locked.
fn get_or_compute<T>(cell: &OnceLock<T>, compute: impl FnOnce() -> T) -> &T {
    cell.get().unwrap_or_else(|| {
        let value = compute();
        cell.get_or_init(|| value)
    })
}

/// Drops the ranges of discarded code, and settles overlaps.
fn disjoint(mut ranges: Holders, code_start: u64) -> Holders {
    ranges.retain(|(range, _)| range.start >= code_start);
    // Units claim the same code if each had a copy of it. The linker kept the first.
    let claims = ranges.into_iter().map(|(range, holder)| (range, Reverse(holder)));
    flatten(claims.collect()).into_iter().map(|(range, holder)| (range, holder.0)).collect()
}

/// The ranges in `.debug_aranges`.
fn listed_ranges(units: &Units) -> Holders {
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
fn unlisted_ranges(units: &Units, listed: &Holders) -> Holders {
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
