//! Damaged recordings give an error or a flow: never a panic or a hang.

use ptprof_decoder::{DecodeOptions, GapReason, OpenOptions, Recording};

use crate::random::{Seed, random_execution};
use crate::support::{
    BASE, Flow, Op, PID, PerfFile, Program, Random, Settings, Trace, decode_flows, elf,
};

fn damage(bytes: &mut Vec<u8>, random: &mut Random) {
    let at = random.below(bytes.len());
    match random.below(8) {
        0 => bytes.truncate(at.max(1)),
        1 | 2 => bytes[at] ^= 1 << random.below(8),
        3 | 4 => bytes[at] = random.word() as u8,
        5 => bytes[at & !7..].iter_mut().take(8).for_each(|byte| *byte = 0xff),
        6 => bytes[at & !7..].iter_mut().take(8).for_each(|byte| *byte = 0),
        _ => {
            let (from, length) = (random.below(bytes.len()), random.below(40));
            let length = length.min(bytes.len() - at.max(from));
            bytes.copy_within(from..from + length, at);
        }
    }
}

#[test]
fn damaged_recordings_are_refused_or_decoded() {
    let (mut refused, mut with_gaps) = (0, 0);
    for seed in (0..600).map(Seed) {
        let random = &mut Random::new(seed.0);
        let mut file = random_execution(seed.0 % 50, false).file;
        file.at(500).fork(PID, PID + 1).fork(PID + 2, PID + 2).code(BASE + 9, &[0x90, 0xc3]);
        file.embed("/new", &elf(&[0x90, 0xc3], 0x1000, [1; 20]))
            .at(9000)
            .name("new", true)
            .map("/new", BASE, 0x100);
        let mut bytes = if random.one_in(2) { file.bytes() } else { file.piped_bytes() };
        for _ in 0..1 << random.below(6) {
            damage(&mut bytes, random);
        }
        match Recording::from_bytes(bytes, &OpenOptions::default()) {
            Ok(recording) => {
                recording.mappings();
                let options = DecodeOptions {
                    slice_bytes: random.below(300) as u64,
                    ticks: random.one_in(2),
                    ..Default::default()
                };
                with_gaps += usize::from(
                    decode_flows(&recording, &options, 1).iter().any(|flow| flow.gaps() > 0),
                );
            }
            Err(error) => {
                assert!(!error.to_string().contains('\n'));
                refused += 1;
            }
        }
    }
    assert!(refused > 10 && with_gaps > 100, "{refused} refused, {with_gaps} with gaps");
}

/// The flow of a trace that goes to each of `targets` in turn, by TIPs that nothing asks for.
fn flow_through(ops: Vec<Op>, targets: impl Iterator<Item = u64>) -> Flow {
    let mut trace = Trace::default();
    trace.psb().ip(Trace::FUP, BASE).raw(&[0x02, 0x23]);
    targets.for_each(|target| _ = trace.ip(Trace::TIP, target));
    let mut file = PerfFile::running(&Program::new(ops), &Settings::default());
    file.thread_trace(0, &trace.bytes);
    decode_flows(&file.open(), &DecodeOptions::default(), 1).remove(0)
}

#[test]
fn a_long_cycle_of_calls_makes_a_bounded_number_of_steps() {
    let calls = (0..101).map(|index| Op::Call((index + 2) % 101));
    let flow = flow_through(calls.collect(), std::iter::repeat_n(BASE, 1000));
    assert!(flow.has_gap(GapReason::TooMuchWork));
    assert!(flow.addresses().len() < 1_000_000);
}

#[test]
fn many_entries_into_a_huge_block_take_bounded_work() {
    let branches = (0..50_000).map(|_| Op::Conditional(0)).collect();
    let flow = flow_through(branches, (0..20_000).map(|index| BASE + 6 * index));
    // Each entry that is followed ends in a gap of its own.
    assert!((100..1000).contains(&flow.gaps()), "{} gaps", flow.gaps());
}
