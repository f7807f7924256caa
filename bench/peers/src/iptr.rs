//! iptr, as its own benchmark runs it: the cache on, filling a fuzzer's 64 KiB bitmap.

use std::io;

use anyhow::{Result, anyhow};
use iptr_decoder::DecodeOptions;
use iptr_edge_analyzer::control_flow_handler::fuzz_bitmap::FuzzBitmapControlFlowHandler;
use iptr_edge_analyzer::{EdgeAnalyzer, ReadMemory};

use crate::Trace;

impl ReadMemory for &Trace {
    type Error = io::Error;

    fn at_decode_begin(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn read_memory<T>(
        &mut self,
        address: u64,
        size: usize,
        callback: impl FnOnce(&[u8]) -> T,
    ) -> io::Result<T> {
        let mut rests = self
            .code
            .iter()
            .filter_map(|code| code.bytes.get(address.checked_sub(code.address)? as usize..));
        let rest = rests.find(|rest| !rest.is_empty());
        let rest = rest.ok_or_else(|| io::Error::other(format!("no code at {address:#x}")))?;
        Ok(callback(&rest[..size.min(rest.len())]))
    }
}

/// How many cells of the bitmap are set after all streams, which share one cache.
pub fn covered_edges(trace: &Trace) -> Result<usize> {
    let mut bitmap = vec![0; 1 << 16];
    let handler = FuzzBitmapControlFlowHandler::new(&mut bitmap[..], None);
    let mut analyzer = EdgeAnalyzer::new(handler, trace);
    for stream in &trace.streams {
        iptr_decoder::decode(stream, DecodeOptions::default(), &mut analyzer)
            .map_err(|error| anyhow!("iptr: {error:?}"))?;
    }
    drop(analyzer);
    Ok(bitmap.iter().filter(|&&count| count != 0).count())
}
