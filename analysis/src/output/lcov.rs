//! Line, function and branch coverage in LCOV's format, for `genhtml` and coverage services.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::sync::Arc;

use ptprof_decoder::ObjectId;
use rustc_hash::FxHashMap;

use super::incompleteness;
use crate::listing::{Listed, Lister, line_counts};
use crate::source::{SourceFinder, frames_at, lines_at};
use crate::symbols::{FunctionRef, InlineFrame, SourceLine, path_bytes};
use crate::{Analysis, Profile};

/// The coverage of every source file on this machine that belongs to an object that ran.
#[derive(Debug, Default)]
pub struct Coverage {
    files: BTreeMap<Arc<str>, FileCoverage>,
    incomplete: Option<String>,
    /// Source files that had code run but are not on this machine, so that `genhtml` would fail.
    pub missing_files: BTreeSet<Arc<str>>,
}

#[derive(Debug, Default)]
struct FileCoverage {
    lines: BTreeMap<u32, u64>,
    /// By name, its first line and its calls.
    functions: BTreeMap<Arc<str>, (u32, u64)>,
    /// By line and place among that line's branches, the executions and how many jumped.
    branches: BTreeMap<(u32, u32), (u64, u64)>,
}

impl Coverage {
    /// Adds the code that never ran to a profile with frames.
    pub fn new(analysis: &Analysis<'_>, profile: &Profile, sources: &SourceFinder) -> Self {
        let symbols = analysis.symbols;
        let incomplete = incompleteness(analysis.recording, &profile.gaps);
        let mut coverage = Self { incomplete, ..Self::default() };
        let mut found_files: FxHashMap<Arc<str>, bool> = FxHashMap::default();
        let mut is_found = |file: &Arc<str>| {
            *found_files.entry(file.clone()).or_insert_with(|| sources.find(file).is_some())
        };

        let mut objects: BTreeSet<ObjectId> = BTreeSet::new();
        let executed = profile.instructions.iter().map(|instruction| instruction.at);
        for (at, line) in executed.clone().zip(lines_at(symbols, executed)) {
            match line {
                Some(line) if is_found(&line.file) => {
                    _ = objects.insert(symbols.base_object(at.object))
                }
                Some(line) => _ = coverage.missing_files.insert(line.file),
                None => {}
            }
        }

        let lister = Lister::new(analysis, profile);
        for object in objects {
            // A piece of a large program at a time, to bound the memory.
            for functions in symbols.functions(object).chunks(20_000) {
                let listings: Vec<_> = functions.iter().map(|&it| lister.list(it)).collect();
                let frames = frames_at(symbols, listings.iter().flatten().map(|listed| listed.at));
                let mut frames = &frames[..];
                for (&function, listing) in functions.iter().zip(&listings) {
                    let frames = frames.split_off(..listing.len()).unwrap_or_default();
                    coverage.add_function(calls(profile, function, listing), listing, frames);
                }
            }
        }
        coverage.files.retain(|file, _| is_found(file));
        coverage
    }

    /// Whether no source file was found.
    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    fn file(&mut self, line: &SourceLine) -> &mut FileCoverage {
        self.files.entry(line.file.clone()).or_default()
    }

    /// Each inlined copy of a line adds its own count. A copy of a function counts as called as
    /// often as the first of its instructions that ran.
    fn add_function(&mut self, calls: u64, listing: &[Listed], frames: &[Vec<InlineFrame>]) {
        let code = listing.iter().zip(frames).filter(|(listed, _)| !listed.is_padding);
        let mut branches_so_far: FxHashMap<&[InlineFrame], u32> = FxHashMap::default();
        // By the calls that lead to a copy of a function, and its name: its first line and count.
        let mut copies: FxHashMap<_, (&SourceLine, u64)> = FxHashMap::default();
        for (listed, frames) in code.clone() {
            for (depth, frame) in frames.iter().enumerate() {
                let Some(line) = &frame.line else { continue };
                if let Some(taken) = listed.taken.filter(|_| depth + 1 == frames.len()) {
                    let branches = branches_so_far.entry(frames).or_default();
                    let sum = self.file(line).branches.entry((line.line, *branches)).or_default();
                    *sum = (sum.0 + listed.executions, sum.1 + taken);
                    *branches += 1;
                }
                let copy = copies.entry((&frames[..depth], &frame.function)).or_insert((line, 0));
                if copy.1 == 0 {
                    copy.1 = if depth == 0 { calls } else { listed.executions };
                }
            }
        }
        for (frames, count) in line_counts(code) {
            if let Some(line) = frames.last().and_then(|frame| frame.line.as_ref()) {
                *self.file(line).lines.entry(line.line).or_default() += count;
            }
        }
        for ((_, name), (line, count)) in copies {
            let sum = self.file(line).functions.entry(name.clone()).or_insert((line.line, 0));
            *sum = (sum.0.min(line.line), sum.1 + count);
        }
    }

    /// Writes a tracefile.
    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        if let Some(reason) = &self.incomplete {
            writeln!(out, "# incomplete: {reason}")?;
        }
        for (path, file) in &self.files {
            // `genhtml` shows the name of a test, and no comment.
            let test = if self.incomplete.is_some() { "incomplete_trace" } else { "" };
            write!(out, "TN:{test}\nSF:")?;
            out.write_all(&path_bytes(path))?;
            writeln!(out)?;
            file.write(out)?;
        }
        Ok(())
    }
}

/// A function that was running when the trace began has run, though it was not seen to be called.
fn calls(profile: &Profile, function: FunctionRef, listing: &[Listed]) -> u64 {
    let calls = profile.function_id(function).map_or(0, |id| profile.functions[id as usize].calls);
    calls.max(listing.iter().any(|listed| listed.executions > 0).into())
}

impl FileCoverage {
    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        // A comma would end the name.
        let field = |name: &str| name.replace(',', ";");
        for (name, (line, _)) in &self.functions {
            writeln!(out, "FN:{line},{}", field(name))?;
        }
        for (name, (_, calls)) in &self.functions {
            writeln!(out, "FNDA:{calls},{}", field(name))?;
        }
        let hit = self.functions.values().filter(|(_, calls)| *calls > 0).count();
        writeln!(out, "FNF:{}\nFNH:{hit}", self.functions.len())?;

        let mut hit = 0;
        for ((line, block), &(executions, taken)) in &self.branches {
            for (side, count) in [taken, executions - taken].into_iter().enumerate() {
                hit += usize::from(count > 0);
                match executions {
                    0 => writeln!(out, "BRDA:{line},{block},{side},-")?,
                    _ => writeln!(out, "BRDA:{line},{block},{side},{count}")?,
                }
            }
        }
        writeln!(out, "BRF:{}\nBRH:{hit}", 2 * self.branches.len())?;

        self.lines.iter().try_for_each(|(line, count)| writeln!(out, "DA:{line},{count}"))?;
        let hit = self.lines.values().filter(|count| **count > 0).count();
        writeln!(out, "LF:{}\nLH:{hit}\nend_of_record", self.lines.len())
    }
}
