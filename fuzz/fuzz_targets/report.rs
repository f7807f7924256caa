//! The whole way from a file to a Callgrind report.

#![no_main]

use std::num::NonZeroUsize;

use ptprof_analysis::output::callgrind;
use ptprof_analysis::{Analysis, ProfileOptions};
use ptprof_decoder::{OpenOptions, Recording};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(recording) = Recording::from_bytes(bytes.to_vec(), &OpenOptions::default()) else {
        return;
    };
    let symbols = ptprof_fuzz::symbols(&recording);
    let mut analysis = Analysis::new(&recording, &symbols);
    (analysis.jobs, analysis.shares_code) = (NonZeroUsize::MIN, true);
    let profile = analysis.profile(&ProfileOptions { time: true, ..ProfileOptions::default() });
    callgrind::write(&analysis, &profile, &mut std::io::sink()).unwrap();
});
