//! Builds an ELF file's function table from its symbols, unwind entries and PLT.

use std::ops::Range;
use std::sync::OnceLock;

use object::elf::{
    SHT_DYNSYM, SHT_SYMTAB, STB_LOCAL, STB_WEAK, STT_FILE, STT_GNU_IFUNC, STT_NOTYPE,
};
use rustc_hash::FxHashMap;

use super::eh_frame::Fde;
use super::plt::{self, Target};
use super::{Elf, Symbol, go, span};
use crate::symbols::ranges::find;
use crate::symbols::table::{Builder, Evidence, Origin, PartId, Rank, Suspicion, Table};
use crate::symbols::{Role, cold, roles};

struct Alias<'a> {
    symbol: Symbol<'a>,
    /// Counts `STT_FILE` symbols, to tell apart static functions of one name.
    source_file: u32,
    is_old_version: bool,
    part: Option<PartId>,
}

impl Alias<'_> {
    /// The least is the name that a programmer would write: `malloc`, not `__libc_malloc`.
    fn preference(&self) -> impl Ord {
        let Symbol { name, kind, binding, .. } = self.symbol;
        let underscores = name.iter().take_while(|&&byte| byte == b'_').count();
        // An IFUNC symbol's address is that of its resolver, which is not what the name means.
        let kind = (kind == STT_NOTYPE, kind == STT_GNU_IFUNC);
        let is_local = binding == STB_LOCAL;
        (kind, is_local, underscores, self.is_old_version, binding == STB_WEAK, name.len(), name)
    }
}

/// `debug` is the separate debug file, whose symbols add to those of `elf`.
pub fn table(elf: &Elf, debug: Option<&Elf>, fdes: &[Fde]) -> Table {
    let code = elf.code_ranges();
    let regions: Vec<_> = code.iter().map(|range| (range.clone(), ())).collect();
    let mut aliases = aliases(elf, debug, &regions);
    let mut unwound: Vec<_> = fdes.iter().map(|fde| (fde.range.clone(), ())).collect();
    unwound.sort_by_key(|(range, _)| range.start);

    let mut builder = Builder::default();
    let mut named = add_symbols(&mut builder, &mut aliases, &unwound, &regions);
    link_cold_parts(&mut builder, &aliases, &named);
    named.dedup_by(|inner, outer| inner.0.end <= outer.0.end);
    add_unwind_entries(&mut builder, fdes, &named, &regions);
    add_stubs(&mut builder, elf, &aliases);
    builder.finish(&code)
}

/// The symbols that name code, sorted by address.
fn aliases<'a>(
    elf: &Elf<'a>,
    debug: Option<&Elf<'a>>,
    code: &[(Range<u64>, ())],
) -> Vec<Alias<'a>> {
    let mut aliases = Vec::new();
    let mut source_file = 0;
    let mut add = |mut symbol: Symbol<'a>| {
        if symbol.kind == STT_FILE {
            source_file += 1;
            return;
        }
        let version = memchr::memchr(b'@', symbol.name).unwrap_or(symbol.name.len());
        let (name, version) = symbol.name.split_at(version);
        // NASM's local labels, and markers such as `.annobin_init.c` and mold's `puts$plt`.
        let is_marker = symbol.kind == STT_NOTYPE
            && symbol.size == 0
            && name.iter().any(|byte| b".$".contains(byte));
        if !name.is_empty() && !is_marker && find(code, symbol.address).is_some() {
            symbol.name = name;
            let is_old_version = !version.is_empty() && !version.starts_with(b"@@");
            aliases.push(Alias { symbol, source_file, is_old_version, part: None });
        }
    };
    let full = debug.filter(|debug| debug.section(".symtab").is_some()).unwrap_or(elf);
    if full.section(".symtab").is_some() {
        full.for_each_symbol(SHT_SYMTAB, &mut add);
    } else {
        go::for_each_function(elf, &mut add);
    }
    elf.for_each_symbol(SHT_DYNSYM, &mut add);
    aliases.sort_by_key(|alias| alias.symbol.address);
    aliases
}

/// Adds one part for each address that has symbols, and returns them in order.
fn add_symbols(
    builder: &mut Builder,
    aliases: &mut [Alias],
    unwound: &[(Range<u64>, ())],
    code: &[(Range<u64>, ())],
) -> Vec<(Range<u64>, PartId)> {
    let mut named = Vec::new();
    let mut sized_end = 0;
    let mut groups = aliases.chunk_by_mut(|a, b| a.symbol.address == b.symbol.address).peekable();
    while let Some(group) = groups.next() {
        let Some(best) = group.iter().min_by_key(|it| (it.symbol.size == 0, it.preference()))
        else {
            continue;
        };
        let Symbol { name, address, kind, binding, .. } = best.symbol;
        let size = group.iter().map(|alias| alias.symbol.size).max().unwrap_or(0);
        let region_end = find(code, address).map_or(address, |(region, _)| region.end);
        let mut origin = Origin::Function;
        let end = if size != 0 {
            let end = span(address, size).end.min(region_end);
            sized_end = sized_end.max(end);
            end
        } else if address < sized_end {
            continue;
        } else if let Some((fde, _)) = find(unwound, address) {
            if fde.start != address && kind == STT_NOTYPE {
                continue;
            }
            fde.end
        } else {
            if kind == STT_NOTYPE && binding == STB_LOCAL {
                origin = Origin::Unsure;
            }
            let next_fde = unwound.get(unwound.partition_point(|(it, _)| it.start <= address));
            let next_symbol = groups.peek().map_or(u64::MAX, |next| next[0].symbol.address);
            region_end.min(next_symbol).min(next_fde.map_or(u64::MAX, |(it, _)| it.start))
        };
        let part = builder.add(address..end, Rank::Symbol, name, origin);
        let role = group.iter().find_map(|alias| roles::of_symbol(alias.symbol.name));
        builder.parts[part].role = role.unwrap_or(Role::Plain);
        group.iter_mut().for_each(|alias| alias.part = Some(part));
        named.push((address..end, part));
    }
    named
}

fn link_cold_parts(builder: &mut Builder, aliases: &[Alias], named: &[(Range<u64>, PartId)]) {
    let cold_parts: Vec<_> = aliases
        .iter()
        .filter_map(|alias| Some((alias, alias.part?, cold::split_name(alias.symbol.name)?)))
        .collect();
    if cold_parts.is_empty() {
        return;
    }
    // A parent is a static function of the same source file, or else the one that others see.
    let mut anywhere: FxHashMap<_, Option<&Alias>> =
        cold_parts.iter().map(|(_, _, (parent, _))| (*parent, None)).collect();
    let mut in_source_file = FxHashMap::default();
    for alias in aliases {
        if let Some(best) = anywhere.get_mut(alias.symbol.name) {
            let is_local = alias.symbol.binding == STB_LOCAL;
            if is_local {
                in_source_file.insert((alias.symbol.name, alias.source_file), alias);
            }
            // Linkers make hidden symbols local, and list them after the static ones.
            let visibility = |it: &Alias| (it.symbol.binding != STB_LOCAL, it.source_file);
            if best.is_none_or(|best| visibility(best) < visibility(alias)) {
                *best = Some(alias);
            }
        }
    }
    for (alias, part, (name, is_numbered)) in cold_parts {
        let parent = in_source_file.get(&(name, alias.source_file)).copied().or(anywhere[name]);
        let parent = parent.and_then(|parent| parent.part);
        if parent == Some(part) {
            continue;
        }
        builder.parts[part].origin = if is_numbered {
            // Symbols are the first parts, so `named` is indexed by part.
            let range = named[part].0.clone();
            maybe_cold(Suspicion { range, parent, evidence: Evidence::NumberedName })
        } else {
            Origin::Cold { parent }
        };
    }
}

/// Adds the functions that have no symbol. GCC writes a cold part's unwind entry right after
/// its parent's, and linkers put the cold code before the rest.
fn add_unwind_entries(
    builder: &mut Builder,
    fdes: &[Fde],
    named: &[(Range<u64>, PartId)],
    code: &[(Range<u64>, ())],
) {
    let mut previous: Option<(u64, PartId)> = None;
    for fde in fdes.iter().filter(|fde| find(code, fde.range.start).is_some()) {
        let range = fde.range.clone();
        let part = find(named, range.start).map(|&(_, part)| part).unwrap_or_else(|| {
            let suspect = |evidence| {
                let parent = previous.map(|(_, part)| part);
                maybe_cold(Suspicion { range: range.clone(), parent, evidence })
            };
            let origin = if fde.starts_mid_frame {
                suspect(Evidence::MidFrame)
            } else if previous.is_some_and(|(start, _)| range.start < start) {
                suspect(Evidence::OutOfOrder)
            } else {
                Origin::Function
            };
            builder.add(range.clone(), Rank::UnwindEntry, b"", origin)
        });
        previous = Some((range.start, part));
    }
}

fn maybe_cold(suspicion: Suspicion) -> Origin {
    Origin::MaybeCold { suspicion, verdict: OnceLock::new() }
}

fn add_stubs(builder: &mut Builder, elf: &Elf, aliases: &[Alias]) {
    for stub in plt::stubs(elf) {
        let name = match stub.target {
            Target::Symbol(name) => [name, b"@plt"].concat(),
            Target::Header => b".plt".to_vec(),
            Target::Ifunc(resolver) => {
                let first = aliases.partition_point(|alias| alias.symbol.address < resolver);
                let here = aliases[first..].iter().take_while(|it| it.symbol.address == resolver);
                here.filter(|alias| alias.symbol.kind == STT_GNU_IFUNC)
                    .min_by_key(|alias| alias.preference())
                    .map_or(Vec::new(), |alias| [alias.symbol.name, b"@plt"].concat())
            }
        };
        let mut ranges = stub.parts.into_iter();
        let Some(first) = ranges.next() else { continue };
        let part = builder.add(first, Rank::Stub, &name, Origin::Function);
        builder.parts[part].role = Role::Stub;
        ranges.for_each(|range| builder.claim(range, Rank::Stub, part));
    }
}
