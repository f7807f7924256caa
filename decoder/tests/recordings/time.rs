//! Time from timing packets.

use ptprof_decoder::Packet::{Cbr, Cyc, Mtc, Psb, Tma, Tsc};
use ptprof_decoder::{Packet, Timer, TraceConfig, TscConversion};

/// A TSC tick is a nanosecond, a crystal tick 100 of them, and a cycle at ratio 24 one.
fn config(mtc_period: u8) -> TraceConfig {
    TraceConfig {
        has_time: true,
        tsc_conversion: TscConversion { shift: 0, mult: 1, zero: 0 },
        mtc_period: Some(mtc_period),
        tsc_ctc_ratio: (200, 2),
        max_nonturbo_ratio: 24,
        ..TraceConfig::default()
    }
}

fn time_after(config: &TraceConfig, reference_tsc: u64, packets: &[Packet]) -> Option<u64> {
    let mut timer = Timer::new(config, reference_tsc);
    for packet in packets {
        timer.observe(packet);
    }
    timer.now_ns()
}

#[test]
fn a_tsc_takes_the_top_byte_nearest_the_reference() {
    let time = |reference, low| time_after(&config(3), reference, &[Tsc(low)]).unwrap();
    assert_eq!(time(5 << 56 | 100, 90), 5 << 56 | 90);
    assert_eq!(time(5 << 56 | 100, (1 << 56) - 1), (5 << 56) - 1);
    assert_eq!(time((5 << 56) - 1, 7), 5 << 56 | 7);
    assert_eq!(time(0, (1 << 56) - 1), (1 << 56) - 1);
}

#[test]
fn the_zero_may_be_negative_and_the_product_wide() {
    let conversion = TscConversion { shift: 31, mult: 1 << 30, zero: 10_u64.wrapping_neg() };
    assert_eq!(conversion.to_ns(1 << 60), (1 << 59) - 10);
}

#[test]
fn mtcs_count_crystal_periods_from_the_tma() {
    // The TMA lies 3 crystal ticks and 20 TSC ticks into the period 0x42, which began at 9680.
    let start = [Tsc(10_000), Tma { ctc: 0x42 << 3 | 3, fast_counter: 20 }];
    let time = |mtcs: &[Packet]| time_after(&config(3), 0, &[&start, mtcs].concat()).unwrap();
    assert_eq!(time(&[Mtc(0x43)]), 9680 + 800);
    assert_eq!(time(&[Mtc(0xff), Mtc(0x01)]), 9680 + 800 * (0x101 - 0x42));
    assert_eq!(time(&[Mtc(0x43), Mtc(0x43)]), 9680 + 800 * 257);
    assert_eq!(time(&[Tsc(20_000), Mtc(0x60)]), 20_000, "a TMA must follow the latest TSC");
}

#[test]
fn with_a_long_period_the_first_mtc_gives_the_bits_that_the_tma_lacks() {
    let packets = [Tsc(1 << 20), Tma { ctc: 5 << 12, fast_counter: 0 }, Mtc(0xa6), Mtc(0xa8)];
    assert_eq!(time_after(&config(12), 0, &packets), Some((1 << 20) + 3 * 409_600));
}

#[test]
fn cycles_run_at_the_core_ratio_and_stop_short_of_the_next_mtc() {
    let start = [Tsc(10_000), Tma { ctc: 0, fast_counter: 0 }, Cbr(48)];
    let time = |later: &[Packet]| time_after(&config(3), 0, &[&start, later].concat()).unwrap();
    assert_eq!(time(&[Cyc(101), Cyc(99)]), 10_100);
    assert_eq!(time(&[Cyc(200), Cbr(12), Cyc(50)]), 10_200);
    assert_eq!(time(&[Cyc(5000)]), 10_799);
    assert_eq!(time(&[Cyc(5000), Mtc(1), Cyc(20)]), 10_810);
}

#[test]
fn time_slips_back_only_at_a_psb() {
    assert_eq!(time_after(&config(3), 0, &[Tsc(10_000), Tsc(9990)]), Some(10_000));
    assert_eq!(
        time_after(&config(3), 0, &[Tsc(10_000), Cbr(1), Psb, Cyc(9), Tsc(9990), Cyc(9)]),
        Some(9990)
    );
}
