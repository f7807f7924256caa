//! Names from text: the perf maps of JIT compilers, and the kernel's kallsyms.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::elf::span;
use super::table::{Builder, Origin, Rank, Table};
use super::{Role, cold, roles};

/// How many of the names that one address has had are shown.
const MAX_NAMES: usize = 3;

/// Reads lines of `START SIZE NAME`. Later lines cover earlier ones; other lines are skipped.
pub fn perf_map(text: &[u8]) -> Table {
    let mut builder = Builder::default();
    // A map has no times, so code that took the place of other code goes by both names.
    let mut names_at: FxHashMap<u64, Vec<&[u8]>> = FxHashMap::default();
    for (range, name) in lines(text).filter_map(perf_map_line) {
        let names = names_at.entry(range.start).or_default();
        names.retain(|&earlier| earlier != name);
        if names.len() == MAX_NAMES {
            names.remove(0);
        }
        names.push(name);
        builder.add(range, Rank::Symbol, &names.join(&b" | "[..]), Origin::Function);
    }
    builder.finish(&[])
}

fn perf_map_line(line: &[u8]) -> Option<(Range<u64>, &[u8])> {
    let (start, rest) = field(line)?;
    let (size, name) = field(rest)?;
    Some((span(hex(start)?, hex(size)?), name)).filter(|(range, _)| !range.is_empty())
}

/// Reads lines of `ADDRESS TYPE NAME [MODULE]`. A symbol reaches to the next one.
pub fn kallsyms(text: &[u8]) -> Table {
    let symbol = |line| {
        let (address, rest) = field(line)?;
        let (kind, rest) = field(rest)?;
        let name = field(rest).map_or(rest, |(name, _module)| name);
        // Without the right to see them, all addresses read as zero.
        Some((hex(address).filter(|&address| address != 0)?, kind[0], name))
    };
    let mut symbols: Vec<_> = lines(text).filter_map(symbol).collect();
    symbols.sort_by_key(|&(address, kind, name)| {
        let underscores = name.iter().take_while(|&&byte| byte == b'_').count();
        (address, roles::of_symbol(name).is_none(), underscores, kind.is_ascii_lowercase())
    });
    symbols.dedup_by_key(|&mut (address, ..)| address);

    let mut builder = Builder::default();
    let mut part_named = FxHashMap::default();
    let mut cold_parts = Vec::new();
    for (index, &(address, kind, name)) in symbols.iter().enumerate() {
        if b"tTwW".contains(&kind) {
            let end = symbols.get(index + 1).map_or(u64::MAX, |next| next.0);
            let part = builder.add(address..end, Rank::Symbol, name, Origin::Function);
            builder.parts[part].role = roles::of_symbol(name).unwrap_or(Role::Plain);
            // Static functions of one name cannot be told apart.
            part_named.entry(name).and_modify(|it| *it = None).or_insert(Some(part));
            cold_parts.extend(cold::split_name(name).map(|(parent, _)| (part, parent)));
        }
    }
    for (part, parent) in cold_parts {
        let parent = part_named.get(parent).copied().flatten();
        builder.parts[part].origin = Origin::Cold { parent };
    }
    builder.finish(&[])
}

fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    // .NET and others that write through a text class may begin with a byte order mark.
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    text.split(|byte| b"\n\r\0".contains(byte)).map(<[u8]>::trim_ascii)
}

/// Splits at the first run of white space.
fn field(text: &[u8]) -> Option<(&[u8], &[u8])> {
    let (field, rest) = text.split_at(text.iter().position(u8::is_ascii_whitespace)?);
    Some((field, rest.trim_ascii_start()))
}

fn hex(text: &[u8]) -> Option<u64> {
    let digits = text.strip_prefix(b"0x").or(text.strip_prefix(b"0X")).unwrap_or(text);
    u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name_at(table: &Table, address: u64) -> &str {
        str::from_utf8(table.symbol(table.piece_at(address).1)).unwrap()
    }

    #[test]
    fn reads_the_maps_of_each_runtime() {
        let table = perf_map(
            b"1000 20 JS:*fib /app/my file.js:1:13\n\
              0x0000000000002000 0x0000000000000010 int java.lang.String.hashCode()\r\n\
              00003000 A0 void [App] Program::Main(string[])[OptimizedTier1]\n\
              not a line\n\
              0x4000\t$8 bad size\n\
              0x5000\t8   py::f:<string>",
        );
        assert_eq!(name_at(&table, 0x101f), "JS:*fib /app/my file.js:1:13");
        assert_eq!(name_at(&table, 0x1020), "");
        assert_eq!(name_at(&table, 0x2000), "int java.lang.String.hashCode()");
        assert_eq!(name_at(&table, 0x309f), "void [App] Program::Main(string[])[OptimizedTier1]");
        assert_eq!(name_at(&table, 0x4000), "");
        assert_eq!(name_at(&table, 0x5007), "py::f:<string>");
    }

    #[test]
    fn reused_addresses_keep_their_names() {
        let table = perf_map(b"10 20 old\n10 8 new\n10 8 new\n44 4 stale\n40 10 fresh\n");
        assert_eq!(name_at(&table, 0x10), "old | new");
        assert_eq!(name_at(&table, 0x20), "old");
        assert_eq!(name_at(&table, 0x45), "fresh");
    }

    #[test]
    fn kernel_symbols_reach_to_the_next() {
        let table = kallsyms(
            b"0000000000000000 T hidden\nffffffff81000000 T _stext\nffffffff81000000 T startup\n\
              ffffffff81000040 t startup.cold\nffffffff81000080 D data\n\
              ffffffffc0000000 t probe\t[module]\n",
        );
        assert_eq!(name_at(&table, 0), "");
        assert_eq!(name_at(&table, 0xffff_ffff_8100_003f), "startup");
        assert_eq!(name_at(&table, 0xffff_ffff_8100_0080), "");
        assert_eq!(name_at(&table, 0xffff_ffff_c000_0010), "probe");
        let cold = &table.parts[table.piece_at(0xffff_ffff_8100_0040).1];
        assert!(matches!(cold.origin, Origin::Cold { parent: Some(0) }));
    }
}
