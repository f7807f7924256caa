//! The `jit-PID.dump` files in which JIT compilers log the code that they generate.

use std::io::Write;
use std::path::Path;

use rustc_hash::FxHashMap;

use crate::perf::fields::Fields;

const MAGIC: u32 = 0x4a69_5444;
const HEADER_SIZE: usize = 40;
const RECORD_HEADER_SIZE: usize = 16;
const CODE_LOAD: u32 = 0;
const CODE_MOVE: u32 = 1;

/// A function that was placed, or moved, at some address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Load<'a> {
    /// The process, in its own PID namespace.
    pub pid: u32,
    /// The run-time address.
    pub address: u64,
    /// A TSC value if [`has_tsc_times`], else nanoseconds of `CLOCK_MONOTONIC`.
    pub time: u64,
    /// The function's name.
    pub name: &'a [u8],
    /// Its machine code.
    pub code: &'a [u8],
}

impl Load<'_> {
    /// Appends the function's line of a perf map.
    pub fn write_name(&self, out: &mut Vec<u8>) {
        write!(out, "{:x} {:x} ", self.address, self.code.len()).expect("a Vec takes any write");
        out.extend(self.name.iter().map(|&byte| if byte == b'\n' { b' ' } else { byte }));
        out.push(b'\n');
    }
}

/// Whether `path` is named as a jitdump. A runtime maps the file to announce it.
pub fn is_jitdump(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    name.starts_with(b"jit-") && name.ends_with(b".dump")
}

/// Whether the times in the file are TSC values.
pub fn has_tsc_times(file: &[u8]) -> bool {
    file.get(32).is_some_and(|flags| flags & 1 != 0)
}

/// The functions in a jitdump, in order, up to the first record that is cut short.
pub fn loads(file: &[u8]) -> impl Iterator<Item = Load<'_>> {
    let mut rest = Fields(records(file).unwrap_or_default());
    let mut by_index = FxHashMap::default();
    let next_record = move || {
        let (kind, size, time) = (rest.u32()?, rest.u32()? as usize, rest.u64()?);
        Some((kind, time, Fields(rest.bytes(size.checked_sub(RECORD_HEADER_SIZE)?)?)))
    };
    std::iter::from_fn(next_record).fuse().filter_map(move |(kind, time, mut body)| {
        let (pid, _tid, _vma, address) = (body.u32()?, body.u32()?, body.u64()?, body.u64()?);
        match kind {
            CODE_LOAD => {
                let (size, index) = (usize::try_from(body.u64()?).ok()?, body.u64()?);
                let name = body.string();
                let load = Load { pid, address, time, name, code: body.bytes(size)? };
                by_index.insert(index, load);
                Some(load)
            }
            CODE_MOVE => {
                let (address, _size, index) = (body.u64()?, body.u64()?, body.u64()?);
                by_index.get(&index).map(|&load| Load { address, time, ..load })
            }
            _ => None,
        }
    })
}

fn records(file: &[u8]) -> Option<&[u8]> {
    let mut header = Fields(file);
    let (magic, _version, size) = (header.u32()?, header.u32()?, header.u32()? as usize);
    file.get(size..).filter(|_| magic == MAGIC && size >= HEADER_SIZE)
}
