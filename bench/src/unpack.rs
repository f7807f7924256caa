//! Takes a recording of one process apart into what a bare decoder needs: code and packets.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::Result;
use ptprof_decoder::{OpenOptions, Recording};

/// The pieces of executable memory, by run-time address.
pub fn code(recording: &Recording) -> BTreeMap<u64, &[u8]> {
    let mut pieces = BTreeMap::new();
    for mapping in recording.mappings() {
        let object = &recording.objects()[mapping.object.0 as usize];
        // A mapping begins at a page boundary, which may be before its first code.
        let first = (mapping.start..mapping.end).take(4096).find_map(|address| {
            Some((address, object.code_at(address.wrapping_sub(mapping.bias))?))
        });
        if let Some((address, bytes)) = first {
            pieces.insert(address, &bytes[..bytes.len().min((mapping.end - address) as usize)]);
        }
    }
    pieces
}

/// Writes `ADDRESS.code` for each piece of code and `N.pt` for each stream.
pub fn write(recording: &Path, folder: &Path) -> Result<()> {
    let recording = Recording::open(recording, &OpenOptions::default())?;
    fs::create_dir(folder)?;
    for (address, bytes) in code(&recording) {
        fs::write(folder.join(format!("{address:x}.code")), bytes)?;
    }
    let streams = recording.streams().iter().filter(|stream| !stream.buffers.is_empty());
    for (index, stream) in streams.enumerate() {
        let mut file = File::create(folder.join(format!("{index}.pt")))?;
        stream.buffers.iter().try_for_each(|buffer| file.write_all(recording.bytes(buffer)))?;
    }
    Ok(())
}
