//! Any trace on any code. The first byte picks the settings, and the second is the size of the code.

#![no_main]

use ptprof_decoder::{DecodeOptions, GapReason, Phrasing};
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
    // Phrases are learnt from the first half, and meet their surprises in the whole.
    for packets in [&packets[..packets.len() / 2], packets] {
        trace.psb().tsc(1).ip(Trace::FUP, BASE).raw(&[0x02, 0x23]).raw(packets);
    }
    let mut file = PerfFile::new(&settings);
    file.embed("/code", code).map("/code", BASE, 0).thread_trace(0, &trace.bytes);
    if choice & 8 != 0 {
        file.at(1000).code(BASE + 1, &packets[..packets.len().min(4)]);
    }
    let (recording, ticks) = (file.open(), choice & 16 != 0);
    let decode = |phrasing| {
        let (slice_bytes, batch_bytes) = (0, 1);
        let options =
            DecodeOptions { ticks, phrasing, slice_bytes, batch_bytes, ..Default::default() };
        decode_flows(&recording, &options, 1).remove(0)
    };
    let plain = decode(Phrasing::None);
    // Where a loop is given up depends on how it is taken.
    if !plain.has_gap(GapReason::EndlessLoop) && !plain.has_gap(GapReason::TooMuchWork) {
        plain.assert_same(&decode(if choice & 32 != 0 { Phrasing::Framed } else { Phrasing::Any }));
    }
});
