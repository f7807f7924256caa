//! ptprof's own records.

#![no_main]

use ptprof_decoder::Extension;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(Some(extension)) = Extension::parse(bytes) {
        extension.encode(&mut Vec::new());
    }
});
