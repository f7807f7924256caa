//! Symbols, DWARF, exception tables, XRay sleds and stack maps.

#![no_main]

use ptprof_fuzz::support::{BASE, PerfFile, Settings};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let recording =
        PerfFile::new(&Settings::default()).embed("/elf", bytes).map("/elf", BASE, 0).open();
    recording.mappings();
    ptprof_fuzz::query_symbols(&recording);
});
