//! Source lines, from one unit's line program.

use std::sync::Arc;

use gimli::UnitRef;
use rustc_hash::FxHashMap;

use super::Query;
use crate::symbols::elf::Cursor;
use crate::symbols::names::printable_path;
use crate::symbols::ranges::positions_in;

/// A line of a source file.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SourceLine {
    /// The path at compile time, without `.` and `..`. A byte that is not UTF-8 reads `\xe9`.
    pub file: Arc<str>,
    /// Counted from 1.
    pub line: u32,
}

/// The file table of one unit. Paths are put together on first use.
pub struct Files<'u, 'a> {
    unit: UnitRef<'u, Cursor<'a>>,
    paths: FxHashMap<u64, Option<Arc<str>>>,
}

impl<'u, 'a> Files<'u, 'a> {
    pub fn new(unit: UnitRef<'u, Cursor<'a>>) -> Self {
        Files { unit, paths: FxHashMap::default() }
    }

    /// `None` for line 0, which marks code that belongs to no line.
    pub fn source_line(&mut self, file: u64, line: u64) -> Option<SourceLine> {
        let line = u32::try_from(line).ok().filter(|&line| line != 0)?;
        let file = self.paths.entry(file).or_insert_with(|| path(self.unit, file)).clone()?;
        Some(SourceLine { file, line })
    }
}

fn path(unit: UnitRef<Cursor>, index: u64) -> Option<Arc<str>> {
    let header = unit.line_program.as_ref()?.header();
    let file = header.file(index)?;
    let text = |value| Some(printable_path(&unit.attr_string(value).ok()?));
    // Directory 0 is the compiler's own, to which the others are relative.
    let base = header.directory(0).and_then(text).filter(|base| !base.is_empty());
    let base = base.or_else(|| Some(printable_path(&unit.comp_dir?)));
    let folder = file.directory(header).filter(|_| file.directory_index() != 0).and_then(text);
    Some(join([base, folder, Some(text(file.path_name())?)].iter().flatten()).into())
}

/// Joins paths and gives the result one spelling, however the compiler reached the file.
fn join(paths: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let mut is_absolute = false;
    let mut names: Vec<String> = Vec::new();
    for path in paths {
        if path.as_ref().starts_with('/') {
            is_absolute = true;
            names.clear();
        }
        for name in path.as_ref().split('/') {
            match name {
                "" | "." => {}
                ".." if is_absolute || names.last().is_some_and(|last| last != "..") => {
                    names.pop();
                }
                _ => names.push(name.to_owned()),
            }
        }
    }
    format!("{}{}", if is_absolute { "/" } else { "" }, names.join("/"))
}

/// The line of each address of the query.
pub fn find(files: &mut Files, query: &Query) -> Vec<Option<SourceLine>> {
    let mut lines = vec![None; query.addresses.len()];
    let Some(program) = files.unit.line_program.clone() else { return lines };
    let mut is_found = vec![false; lines.len()];
    let mut missing = lines.len();
    let mut rows = program.rows();
    // The row before: its address, file and line.
    let mut open: Option<(u64, u64, u64)> = None;
    let mut is_discarded = false;
    while missing != 0
        && let Ok(Some((_, row))) = rows.next_row()
    {
        match open {
            None => is_discarded = query.is_discarded(row.address()),
            Some((start, file, line)) if !is_discarded && start < row.address() => {
                for position in positions_in(query.addresses, &(start..row.address())) {
                    if !std::mem::replace(&mut is_found[position], true) {
                        lines[position] = files.source_line(file, line);
                        missing -= 1;
                    }
                }
            }
            Some(_) => {}
        }
        let line = row.line().map_or(0, u64::from);
        open = (!row.end_sequence()).then_some((row.address(), row.file_index(), line));
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::join;

    #[test]
    fn a_path_has_one_spelling() {
        assert_eq!(join(["/src/build", "../lib/./", "a.h"]), "/src/lib/a.h");
        assert_eq!(join(["/src", "/usr//include", "stdio.h"]), "/usr/include/stdio.h");
        assert_eq!(join(["./malloc", "../include", "list.h"]), "include/list.h");
        assert_eq!(join([".", "../../a.c"]), "../../a.c");
        assert_eq!(join(["/", "../a.c"]), "/a.c");
    }
}
