//! Processes that have loaded one file at different addresses share its runs.

use ptprof_decoder::{DecodeOptions, GapReason};

use crate::support::{BASE, Flow, PID, PerfFile, Program, Settings, Trace, decode_flows};

const OTHER: u32 = PID + 1;
/// Where the second process has the program, and where it has a file that is not to be found.
const SHIFT: u64 = 0x30_0000;
const MISSING: u64 = BASE + 2 * SHIFT;

/// The flows of two processes on one CPU. The first is switched out between a call and its
/// compressed return. The second ends by jumping to `last`.
fn flows(last: u64, shares_code: bool) -> Vec<Flow> {
    let program = Program::parse("a: call f; b: jmp *; c: syscall; f: syscall; r: ret");
    let mut file = PerfFile::running(&program, &Settings { has_time: true, ..Settings::default() });
    file.fork(OTHER, OTHER)
        .at(10)
        .switch_in()
        .at(100)
        .switch_out()
        .task(OTHER, OTHER)
        .name("other", true);
    file.map("/program", BASE + SHIFT, 0).map("/no/such/file", MISSING, 0).at(110).switch_in();
    file.at(200).switch_out().task(PID, PID).at(210).switch_in();

    let at = |label, shift| program.address(label) + shift;
    let parse = |text| Trace::parse(text, &program);
    let full = |opcode: u8, address: u64| [&[opcode | 0xc0][..], &address.to_le_bytes()].concat();
    let second = [
        full(Trace::PGE, at("a", SHIFT)),
        parse("pgd"),
        full(Trace::PGE, at("r", SHIFT)),
        // A taken outcome, for the return.
        vec![0b110],
        full(Trace::TIP, last),
        parse("pgd"),
    ];
    let first = [full(Trace::PGE, at("r", 0)), vec![0b110], full(Trace::TIP, at("c", 0))];
    let trace = [
        parse("psb tsc:1 mode:64 psbend tsc:20 pge:a pgd tsc:105"),
        second.concat(),
        parse("tsc:205"),
        first.concat(),
        parse("pgd"),
    ];
    file.cpu_trace(0, &trace.concat());
    decode_flows(&file.open(), &DecodeOptions { shares_code, ..DecodeOptions::default() }, 1)
}

#[test]
fn the_same_code_at_two_addresses_has_one_stand_in() {
    let syscall = BASE + SHIFT + 7;
    let [own, shared] = [false, true].map(|shares_code| flows(syscall, shares_code));
    assert!(own.iter().chain(&shared).all(|flow| flow.gaps() == 0 && flow.addresses().len() == 5));
    let shifted: Vec<_> = own[0].addresses().iter().map(|address| address + SHIFT).collect();
    assert_eq!(own[1].addresses(), shifted);
    assert_eq!(shared[0].addresses(), shared[1].addresses());
}

#[test]
fn gaps_keep_their_reasons_and_their_real_addresses() {
    let stand_in = flows(MISSING, true)[0].addresses()[0];
    for (last, reason) in [(MISSING + 5, "not found"), (0x1234, "no mapping")] {
        let [own, shared] = [false, true].map(|shares_code| flows(last, shares_code).remove(1));
        assert_eq!((&own.gap_addresses, &shared.gap_addresses), (&vec![last], &vec![last]));
        let [own, shared] = [&own, &shared].map(|flow| flow.gap_reasons().next().cloned());
        assert!(own == shared && own.is_some_and(|own| own.to_string().contains(reason)));
    }
    // A stand-in in the trace itself is no way into the shared code.
    assert!(flows(stand_in, true)[1].has_gap(GapReason::MissingCode("no mapping".into())));
}
