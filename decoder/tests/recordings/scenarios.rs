//! The flow rules, each in a program, a trace and the instructions that must come of them.

use crate::support::{BASE, Flow, PerfFile, Program, Settings, Trace, flows_for_any_cut};

const BROADWELL: u32 = 0x3d;
const SKYLAKE: u32 = 0x5e;
const SKYLAKE_XEON: u32 = 0x55;
const GOLDMONT: u32 = 0x5c;

struct Scenario {
    program: Program,
    settings: Settings,
}

fn program(text: &str) -> Scenario {
    Scenario { program: Program::parse(text), settings: Settings::default() }
}

impl Scenario {
    fn on_model(mut self, model: u32) -> Self {
        self.settings.model = Some(model);
        self
    }

    /// Traces only the code before `end`.
    fn filtered_up_to(mut self, end: &str) -> Self {
        self.settings.filters =
            format!("filter 0x0/{:#x}@/program", self.program.address(end) - BASE);
        self
    }

    fn file(&self, trace: &str) -> PerfFile {
        let mut file = PerfFile::running(&self.program, &self.settings);
        file.thread_trace(0, &Trace::parse(trace, &self.program));
        file
    }

    /// For what libipt 2.1 does not know, is not told, or recovers from in another way.
    #[track_caller]
    fn ours(&self, trace: &str, expected: &str) -> Flow {
        let flow = flows_for_any_cut(&self.file(trace).open()).remove(0);
        assert_eq!(flow.text(&self.program), expected);
        flow
    }

    #[track_caller]
    fn runs(&self, trace: &str, expected: &str) -> Flow {
        #[cfg(feature = "libipt")]
        {
            let flows =
                flows_for_any_cut(&self.file(trace).open_with(ptprof_decoder::Decoder::Libipt));
            assert_eq!(flows[0].text(&self.program), expected, "with libipt");
        }
        self.ours(trace, expected)
    }
}

#[test]
fn conditional_branches_take_one_bit_each() {
    let looping = program("a: nop; b: jz a; c: nop");
    looping.runs("on:a tnt:tn stop:c", "a b a b");
    looping.runs("on:a tnt:t tnt:t tnt:n stop:c", "a b a b a b");
    looping
        .runs(&format!("on:b tnt:{}n stop:c", "t".repeat(46)), &format!("{}b", "b a ".repeat(46)));
}

#[test]
fn deferred_tips_follow_the_outcomes_that_overtook_them() {
    let branches =
        program("a: jz b; b: jmp *; c: jz e; d: nop; e: call *; f: nop; g: jz g; h: ret");
    let expected = "b c e g h";
    branches.runs("on:b tip:c tnt:t tip:g tnt:nt stop:f", expected);
    branches.runs("on:b tnt:tnt tip:c tip:g stop:f", expected);
    branches.runs("on:b tnt:tn tip:c hex:5901 tip:g tip:f stop:f", expected);
}

#[test]
fn a_return_is_a_bit_or_a_tip() {
    let calls = program("a: call c; b: nop; c: ret; d: nop");
    calls.runs("on:a tnt:t stop:c", "a c b");
    calls.runs("on:a tip:d stop:d", "a c");
    calls.ours("on:a tnt:n tip:b stop:c", "a #mismatch b");
    calls.ours("on:c tnt:t tip:b stop:c", "c #mismatch b");
}

#[test]
fn an_uncompressed_return_drops_its_call() {
    program("a: call c; b: nop; c: call e; d: nop; e: ret; f: ret")
        .ours("on:a tip:f tnt:t stop:c", "a c e f b");
}

#[test]
fn calls_to_the_next_instruction_and_far_calls_are_not_pushed() {
    program("a: call c; b: nop; c: call d; d: ret").runs("on:a tnt:t stop:c", "a c d b");
    program("a: call c; b: nop; c: db ff18; d: ret; e: db cb")
        .runs("on:a tip:e tip:d tnt:t stop:c", "a c e d b");
}

#[test]
fn sixty_four_nested_returns_can_be_compressed() {
    let recursion = program("a: call c; b: nop; c: jz e; d: call c; e: ret");
    let trace =
        format!("on:a tnt:{0} tnt:{0}nt tnt:{1} tnt:{1} stop:c", "n".repeat(31), "t".repeat(32));
    recursion.runs(&trace, &format!("a {}c {}b", "c d ".repeat(63), "e ".repeat(64)));
}

#[test]
fn returns_stay_compressed_across_a_system_call_but_not_a_psb() {
    let calls = program("a: call c; b: nop; c: syscall; d: ret");
    calls.runs("on:a pgd pge:d tnt:t stop:c", "a c d b");
    calls.runs("on:a on:c pgd pge:d tip:b stop:c", "a c d b");
    calls.ours("on:a on:c pgd pge:d tnt:t", "a c d #mismatch");
}

#[test]
fn an_interrupt_that_resumes_leaves_no_mark() {
    let straight = program("a: nop; b: nop; c: jz a; d: syscall");
    let undisturbed = straight.runs("on:a tnt:n pgd", "a b c d");
    assert_eq!(
        straight.runs("on:a stop:b off pge:b tnt:n stop:d pge:d pgd", "a b c d"),
        undisturbed
    );
}

#[test]
fn an_interrupted_instruction_has_not_run() {
    let handler = program("a: nop; b: syscall; c: nop; h: nop; i: db 48cf");
    handler.runs("on:a fup:b tip:h tip:b pgd", "a h i b");
    handler.runs("on:a fup:b pip hex:02c80100000000 mode:64 hex:5901 tip:h stop:i", "a h");
    handler.runs("on:a stop:b pge:h stop:i", "a h");
    handler.runs("off pge:a stop:a pge:a stop:b", "a");
}

#[test]
fn tracing_goes_off_at_the_first_branch_that_can_explain_it() {
    let jumps = program("a: jmp b; b: call d; c: nop; d: syscall; e: nop");
    jumps.runs("on:a pgd", "a b d");
    jumps.runs("on:a pgd:d", "a b");
    let conditional = program("a: jz c; b: nop; c: nop");
    conditional.runs("on:a pgd:b", "a");
    conditional.runs("on:a pgd:c", "a");
    program("a: nop; b: db 0f22d8; c: syscall").runs("on:a pgd", "a b");
}

#[test]
fn filters_place_a_disable_that_has_no_address() {
    // Erratum SKL014.
    program("a: jmp b; b: call d; c: nop; d: nop; e: ret")
        .filtered_up_to("d")
        .ours("on:a pgd pge:c stop:d", "a b c");
    let taken = program("a: jz c; b: nop; c: ret").filtered_up_to("c");
    assert_eq!(taken.ours("on:a pgd", "a"), taken.ours("on:a pgd:c", "a"));
    program("a: nop; b: nop; c: nop; d: ret").filtered_up_to("c").ours("on:a pgd:c", "a b");
}

#[test]
fn a_mode_switch_applies_at_the_next_tip() {
    // 0x48 is a prefix in 64-bit code, and an instruction in 32-bit code.
    let modes = program("a: db ff28; b: db 48; c: nop; d: nop");
    modes.runs("on:a mode:32 tip:b stop:d", "a b c");
    modes.runs("on:a tip:b stop:d", "a b");
    modes.runs("on:c mode:64 fup:d stop:d", "c");
}

#[test]
fn apx_and_fred_branches_take_a_tip() {
    program("a: db d500a1 0000000000000000; b: db f30f01ca; c: db f30f01ec; d: nop")
        .ours("on:a tip:b tip:c tip:d stop:d", "a b c");
}

#[test]
fn transactions_show_the_work_that_was_undone() {
    let transaction = program("a: db c7f800000000; b: nop; c: db 0f01d5; d: nop; x: nop; y: nop");
    transaction.runs("on:a tsx:begin fup:a tsx:commit fup:c stop:x", "a b c d");
    transaction.runs("on:a tsx:begin fup:a tsx:abort fup:c tip:x stop:y", "a b x");
    transaction.runs("on:a tsx:begin fup:a tsx:abort fup:c pgd tsx:commit pge:x stop:y", "a b x");
    transaction.runs("off tsx:begin pge:b stop:c", "b");
}

#[test]
fn ptwrites_keep_their_place() {
    let writes = program("a: nop; b: ptwrite; c: jmp d; d: ptwrite; e: nop");
    for trace in ["on:a ptw:7 ptw:8 stop:e", "on:a ptw+:7 fup:b on:c ptw+:8 fup:d stop:e"] {
        assert_eq!(writes.runs(trace, "a b c d").ptwrites(), [(7, 1), (8, 3)]);
    }
}

#[test]
fn event_and_power_packets_do_not_steer_the_flow() {
    let straight = program("a: nop; b: nop; c: jz a; d: nop");
    let power = "hex:02c20000000000000000 hex:02220010 hex:02e2 fup:b hex:02a21001000000";
    straight.runs(&format!("on:a {power} tnt:n stop:d"), "a b c");
    straight.runs(
        "on:a hex:0253000000000000000000 hex:0213010e stop:b hex:02130200 pge:b stop:c",
        "a b",
    );
    straight.ours("on:a hex:d98001 fup:b tnt:n stop:d hex:d98001 fup:d", "a b c");
    // The items of a block begin like TNT packets.
    straight.ours("on:a hex:026381 hex:0c04040404 hex:02b3 fup:b tnt:n stop:d", "a b c");
}

#[test]
fn an_overflow_is_a_gap_that_needs_no_psb() {
    let straight = program("a: jz a; b: nop; c: nop; d: nop");
    straight.runs("on:a tnt:t ovf hex:5901 fup:c stop:d", "a #overflow c");
    straight.runs("on:a tnt:t ovf pge:c stop:d", "a #overflow c");
    straight.runs("psb mode:64 fup:a ovf fup:c stop:d", "#overflow c");
    program("a: call c; b: nop; c: jz d; d: ret")
        .ours("on:a tnt:n ovf fup:d tnt:t", "a c #overflow d #mismatch");
}

#[test]
fn decoding_resumes_at_the_next_address_after_an_error() {
    let lost = program("a: call *; b: jz b; c: nop; d: nop");
    lost.ours("on:a tip:nowhere tnt:tnt tip:nowhere tnt:n tip:c stop:d", "a #no-code c");
    lost.ours("on:b tip:c stop:d", "#mismatch c");
    lost.ours("on:b stop:c pge:c stop:d", "#mismatch c");
    lost.ours("on:b tnt:t hex:05 tip:d on:c stop:d", "b #bad c");
    program("a: nop; b: db 0f0b").ours("on:a tnt:t", "a #bad");
    program("a: db 0f22d8").ours("on:a pip pip", "a #no-code");
}

#[test]
fn a_loop_of_direct_jumps_ends() {
    let spin = program("a: jmp a; b: nop; c: nop");
    spin.ours("on:a tnt:t tip:b stop:c", "#loop b");
    // How often it went round before the interrupt is not in the trace.
    spin.ours("on:a stop:a", "#loop");
    program("a: call a; b: nop; c: nop").ours("on:a tnt:t tip:b stop:c", "#loop b");
    let pair = program("a: jmp b; b: jmp a; c: nop");
    pair.ours("on:a tnt:t", "a #loop");
    pair.ours("on:b stop:a", "b #loop");
}

#[test]
fn a_gap_after_a_way_out_of_missing_code_is_a_gap_of_its_own() {
    program("a: jmp *; b: jz b; c: nop").ours(
        "on:a tip:nowhere tnt:t on:nowhere stop:nowhere pge:b tnt:t ovf",
        "a #no-code b #overflow",
    );
}

#[test]
fn compressed_returns_may_nest_deeper_than_hardware_allows() {
    let (down, up) = ("tnt:n ".repeat(3000), "tnt:t ".repeat(3000));
    let expected = format!("{}a r{}", "a c ".repeat(3000), " r".repeat(2999));
    program("a: jz r; c: call a; r: ret")
        .ours(&format!("on:a {down} tnt:t {up} stop:r"), &expected);
}

#[test]
fn bdm70_a_status_fup_before_tracing_starts_is_ignored() {
    program("a: nop; b: nop; c: nop").on_model(BROADWELL).runs("on:a whole pge:b stop:c", "b");
}

#[test]
fn bdm64_the_branch_before_an_abort_may_be_wrong() {
    let code = "a: jz x; b: nop; c: jmp *; x: nop; y: nop; z: nop";
    let trace = "on:a tsx:begin fup:a tnt:n tsx:abort fup:x tip:y stop:z";
    program(code).on_model(BROADWELL).ours(trace, "a y");
    program(code).on_model(SKYLAKE).ours(trace, "a b #mismatch y");
}

#[test]
fn skd007_an_overflow_may_cut_a_cyc() {
    let (code, trace) = ("a: nop; b: nop; c: nop", "on:a hex:f7 ovf fup:b stop:c");
    program(code).on_model(SKYLAKE).runs(trace, "#overflow b");
    assert!(
        !flows_for_any_cut(&program(code).file(trace).open())[0]
            .text(&Program::parse(code))
            .contains("overflow")
    );
}

#[test]
fn skd010_the_fup_after_an_overflow_may_be_missing() {
    let straight = program("a: nop; b: jz b; c: nop").on_model(SKYLAKE);
    straight.runs("on:a ovf tip:a stop:b", "#overflow a");
    straight.ours("on:a ovf tnt:t tip:a stop:b", "#overflow a");
    straight.runs("on:a ovf tsx:begin fup:a tnt:n stop:c", "#overflow a b");
    straight.runs("on:a ovf pgd pge:a stop:b", "#overflow a");
}

#[test]
fn skd022_a_vm_entry_may_look_interrupted() {
    let (code, trace) = ("a: nop; b: db 0f01c2; c: nop", "on:a stop:b");
    program(code).on_model(SKYLAKE).runs(trace, "a b");
    program(code).on_model(BROADWELL).runs(trace, "a");
}

#[test]
fn skz84_a_tma_may_be_corrupt_and_too_long() {
    let (code, trace) = ("a: nop; b: nop", "on:a hex:0273ffffffffff05 stop:b");
    program(code).on_model(SKYLAKE_XEON).ours(trace, "a");
    program(code).on_model(SKYLAKE).ours(trace, "#bad");
}

#[test]
fn apl11_and_apl12_an_overflow_may_leave_stray_packets() {
    let straight = program("a: nop; b: nop; c: nop").on_model(GOLDMONT);
    straight.ours("on:a ovf fup:a off pge:b stop:c", "#overflow b");
    for stray in ["pgd:a", "fup:a"] {
        straight.runs(&format!("on:a ovf {stray} whole pge:b stop:c"), "#overflow b");
    }
}
