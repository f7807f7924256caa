//! Source lines, from one line program.

use std::sync::Arc;

use gimli::{AttributeValue, Dwarf, IncompleteLineProgram, UnitRef};
use rustc_hash::FxHashMap;

use super::Query;
use crate::symbols::elf::Cursor;
use crate::symbols::names::printable_path;

/// A line of a source file.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SourceLine {
    /// The path at compile time, without `.` and `..`. A byte that is not UTF-8 reads `\xe9`.
    pub file: Arc<str>,
    /// Counted from 1.
    pub line: u32,
}

/// A line program with its file table. Paths are put together on first use.
pub struct Files<'u, 'a> {
    dwarf: &'u Dwarf<Cursor<'a>>,
    program: Option<&'u IncompleteLineProgram<Cursor<'a>>>,
    compiler_folder: Option<Cursor<'a>>,
    paths: FxHashMap<u64, Option<Arc<str>>>,
}

impl<'u, 'a> Files<'u, 'a> {
    pub fn of_unit(UnitRef { dwarf, unit }: UnitRef<'u, Cursor<'a>>) -> Self {
        let program = unit.line_program.as_ref();
        Files { dwarf, program, compiler_folder: unit.comp_dir, paths: FxHashMap::default() }
    }

    /// `None` if the program does not name the compiler's folder, so that it needs its unit.
    pub fn of_program(
        dwarf: &'u Dwarf<Cursor<'a>>,
        program: &'u IncompleteLineProgram<Cursor<'a>>,
    ) -> Option<Self> {
        let folder = string(dwarf, program.header().directory(0)?);
        let compiler_folder = Some(folder.filter(|folder| !folder.is_empty())?);
        Some(Files { dwarf, program: Some(program), compiler_folder, paths: FxHashMap::default() })
    }

    /// `None` for line 0, which marks code that belongs to no line.
    pub fn source_line(&mut self, file: u64, line: u64) -> Option<SourceLine> {
        let line = u32::try_from(line).ok().filter(|&line| line != 0)?;
        if !self.paths.contains_key(&file) {
            self.paths.insert(file, self.path(file));
        }
        Some(SourceLine { file: self.paths[&file].clone()?, line })
    }

    fn path(&self, index: u64) -> Option<Arc<str>> {
        let header = self.program?.header();
        let file = header.file(index)?;
        let text = |value| Some(printable_path(&string(self.dwarf, value)?));
        // Directory 0 is the compiler's own, to which the others are relative.
        let base = header.directory(0).and_then(text).filter(|base| !base.is_empty());
        let base = base.or_else(|| Some(printable_path(&self.compiler_folder?)));
        let folder = file.directory(header).filter(|_| file.directory_index() != 0).and_then(text);
        Some(join([base, folder, Some(text(file.path_name())?)].iter().flatten()).into())
    }
}

/// The text of a file or folder in a line program's header.
fn string<'a>(dwarf: &Dwarf<Cursor<'a>>, value: AttributeValue<Cursor<'a>>) -> Option<Cursor<'a>> {
    match value {
        AttributeValue::DebugLineStrRef(offset) => dwarf.line_string(offset).ok(),
        _ => value.string_value_sup(&dwarf.debug_str, dwarf.sup().map(|sup| &sup.debug_str)),
    }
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
    let Some(program) = files.program.cloned() else { return lines };
    let mut is_found = vec![false; lines.len()];
    let mut missing = lines.len();
    let mut rows = program.rows();
    // The row before: its file and line.
    let mut open: Option<(u64, u64)> = None;
    let mut is_discarded = false;
    // The position of the first address that the rows of this sequence have not passed.
    let mut next = 0;
    while missing != 0
        && let Ok(Some((_, row))) = rows.next_row()
    {
        match open {
            None => {
                is_discarded = query.is_discarded(row.address());
                next = query.addresses.partition_point(|&address| address < row.address());
            }
            Some((file, line)) if !is_discarded => {
                while query.addresses.get(next).is_some_and(|&address| address < row.address()) {
                    if !std::mem::replace(&mut is_found[next], true) {
                        lines[next] = files.source_line(file, line);
                        missing -= 1;
                    }
                    next += 1;
                }
            }
            Some(_) => {}
        }
        let line = row.line().map_or(0, u64::from);
        open = (!row.end_sequence()).then_some((row.file_index(), line));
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
