//! From code to source: lines and inlining for addresses of any objects, and the files' text.

use std::ffi::OsString;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::Arc;

use ptprof_decoder::{CodeAddress, ObjectId};

use crate::symbols::{InlineFrame, SourceLine, Symbols, path_bytes};

/// The line of each address. They may come in any order.
pub(crate) fn lines_at(
    symbols: &Symbols<'_>,
    addresses: impl IntoIterator<Item = CodeAddress>,
) -> Vec<Option<SourceLine>> {
    by_object(addresses, |object, addresses| symbols.lines(object, addresses))
}

/// The function and the inlined functions at each address, outermost first.
pub(crate) fn frames_at(
    symbols: &Symbols<'_>,
    addresses: impl IntoIterator<Item = CodeAddress>,
) -> Vec<Vec<InlineFrame>> {
    by_object(addresses, |object, addresses| symbols.inline_frames(object, addresses))
}

/// The name of the last of an address's frames, if that one is inlined.
pub(crate) fn innermost_inlined(frames: &[InlineFrame]) -> Option<Arc<str>> {
    Some(frames.get(1..)?.last()?.function.clone())
}

/// DWARF is read afresh for each question, so each object is asked once.
fn by_object<T: Clone + Default>(
    addresses: impl IntoIterator<Item = CodeAddress>,
    look_up: impl Fn(ObjectId, &[u64]) -> Vec<T>,
) -> Vec<T> {
    let mut sorted: Vec<_> = addresses.into_iter().zip(0usize..).collect();
    sorted.sort();
    let mut answers = vec![T::default(); sorted.len()];
    for asked in sorted.chunk_by(|a, b| a.0.object == b.0.object) {
        let addresses: Vec<_> = asked.iter().map(|(at, _)| at.address).collect();
        for ((_, position), answer) in asked.iter().zip(look_up(asked[0].0.object, &addresses)) {
            answers[*position] = answer;
        }
    }
    answers
}

/// A source file's name without its folder.
pub(crate) fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// `file.c:12`.
pub(crate) fn short_line(line: &SourceLine) -> String {
    short_file_line(&line.file, line.line)
}

pub(crate) fn short_file_line(path: &str, line: u32) -> String {
    format!("{}:{line}", file_name(path))
}

/// Finds source files on this machine.
#[derive(Clone, Debug, Default)]
pub struct SourceFinder {
    /// A folder that mirrors the root of the machine that compiled them. It is tried first.
    pub symfs: Option<PathBuf>,
}

impl SourceFinder {
    /// Generated sources reach tens of megabytes. Anything larger is no source.
    const MAX_BYTES: u64 = 256 << 20;

    /// The path comes from a binary and is untrusted, so only a regular file will do. Those under
    /// `/proc`, some of which block, have no size.
    pub(crate) fn find(&self, path: &str) -> Option<PathBuf> {
        let real = |path| PathBuf::from(OsString::from_vec(path_bytes(path)));
        let mirrored = self.symfs.iter().map(|root| root.join(real(path.trim_start_matches('/'))));
        mirrored.chain([real(path)]).find(|path| {
            let found = std::fs::metadata(path);
            found.is_ok_and(|file| file.is_file() && (1..=Self::MAX_BYTES).contains(&file.len()))
        })
    }

    /// The file's lines. Bytes that are not UTF-8 show as U+FFFD.
    pub(crate) fn read(&self, path: &str) -> Option<Vec<String>> {
        let mut bytes = Vec::new();
        let file = std::fs::File::open(self.find(path)?).ok()?;
        file.take(Self::MAX_BYTES).read_to_end(&mut bytes).ok()?;
        // Compilers count a lone CR as the end of a line too.
        let text = String::from_utf8_lossy(&bytes).replace("\r\n", "\n").replace('\r', "\n");
        Some(text.lines().map(str::to_owned).collect())
    }
}
