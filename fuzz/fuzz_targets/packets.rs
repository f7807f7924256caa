//! Packets, and the time that they give.

#![no_main]

use ptprof_decoder::{Errata, Packets, Timer, TraceConfig};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let config = TraceConfig {
        has_time: true,
        mtc_period: Some(bytes.len() as u8 & 15),
        tsc_ctc_ratio: (168, 2),
        max_nonturbo_ratio: 20,
        ..TraceConfig::default()
    };
    let mut timer = Timer::new(&config, 0);
    let errata = Errata { skd007: true, skz84: true, ..Errata::default() };
    for packet in Packets::at(bytes, 0).with_errata(errata).filter_map(|(_, packet)| packet.ok()) {
        assert!(!packet.to_string().is_empty());
        timer.observe(&packet);
        timer.now_ns();
    }
});
