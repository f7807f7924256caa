//! The perf.data container, its side-band and the schedule.

#![no_main]

use ptprof_decoder::{OpenOptions, Recording};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(recording) = Recording::from_bytes(bytes.to_vec(), &OpenOptions::default()) else {
        return;
    };
    recording.mappings();
    let mut reached = vec![0; recording.streams().len()];
    for slice in recording.slices(0) {
        assert_eq!(reached[slice.stream], slice.range.start, "slices tile their stream in order");
        assert!(slice.sync <= slice.range.start && slice.range.start <= slice.range.end);
        reached[slice.stream] = slice.range.end;
    }
});
