//! Any trace on any code. The first byte picks the settings, and the second is the size of the code.

#![no_main]

use ptprof_decoder::DecodeOptions;
use ptprof_fuzz::support::{BASE, PerfFile, Settings, Trace, decode_flows};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let [choice, size, ref rest @ ..] = *bytes else { return };
    let Some((code, packets)) = rest.split_at_checked(size.into()) else { return };
    let settings = Settings {
        has_time: true,
        model: [None, Some(0x3d), Some(0x5e), Some(0x55)][usize::from(choice & 3)],
        filters: if choice & 4 != 0 { "filter 0/16@/code".into() } else { String::new() },
        ..Settings::default()
    };
    let mut trace = Trace::default();
    trace.psb().tsc(1).ip(Trace::FUP, BASE).raw(&[0x02, 0x23]).raw(packets);
    let mut file = PerfFile::new(&settings);
    file.embed("/code", code).map("/code", BASE, 0).thread_trace(0, &trace.bytes);
    if choice & 8 != 0 {
        file.at(1000).code(BASE + 1, &packets[..packets.len().min(4)]);
    }
    let (ticks, phrases) = (choice & 16 != 0, choice & 32 != 0);
    decode_flows(
        &file.open(),
        &DecodeOptions { ticks, phrases, slice_bytes: 0, ..DecodeOptions::default() },
        1,
    );
});
