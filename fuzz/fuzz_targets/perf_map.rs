//! The names of generated code.

#![no_main]

use ptprof_decoder::{Extension, NamesKind};
use ptprof_fuzz::support::{PID, PerfFile, Settings};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut file = PerfFile::new(&Settings::default());
    file.name("jit", false).code(0x1000, &[0x90; 64]);
    file.extension(Extension::Names { pid: PID, kind: NamesKind::PerfMap, bytes });
    ptprof_fuzz::query_symbols(&file.open());
});
