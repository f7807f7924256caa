//! Gives the trace of a CPU to the threads that ran on it.

use ptprof_decoder::perf::layout::aux_flag::TRUNCATED;

use crate::support::{
    BASE, PID, PerfFile, Program, Random, Settings, Trace, elf, flows_for_any_cut,
};

const SECOND: u32 = PID + 1;

fn program() -> Program {
    Program::parse("a: nop; b: nop; c: syscall; x: nop; y: nop; z: syscall")
}

fn timed() -> Settings {
    Settings { has_time: true, ..Settings::default() }
}

/// A file with two threads, of which the first is on CPU 0 from time 10.
fn two_threads(settings: &Settings) -> PerfFile {
    let mut file = PerfFile::running(&program(), settings);
    file.fork(PID, SECOND).at(10).switch_in();
    file
}

impl PerfFile {
    fn hand_over(&mut self, time_ns: u64, tid: u32) -> &mut Self {
        self.at(time_ns).switch_out().at(time_ns + 10).task(PID, tid).switch_in()
    }

    #[track_caller]
    fn decodes_to(&self, expected: &[&str]) {
        let texts = |recording| {
            Vec::from_iter(flows_for_any_cut(&recording).iter().map(|flow| flow.text(&program())))
        };
        assert_eq!(texts(self.open()), expected);
        #[cfg(feature = "libipt")]
        assert_eq!(texts(self.open_with(ptprof_decoder::Decoder::Libipt)), expected, "with libipt");
    }
}

fn trace(text: &str) -> Vec<u8> {
    Trace::parse(&format!("psb tsc:1 mode:64 psbend {text}"), &program())
}

#[test]
fn a_turn_begins_after_the_switch_out_although_the_switch_in_is_later() {
    let mut file = two_threads(&timed());
    file.hand_over(100, SECOND).hand_over(200, PID);
    file.cpu_trace(0, &trace("pge:a stop:b tsc:105 mode:64 pge:x stop:y tsc:201 pge:b pgd"));
    file.decodes_to(&["a b c", "x"]);
}

#[test]
fn a_thread_is_followed_from_cpu_to_cpu_and_other_tasks_are_left_out() {
    let mut file = two_threads(&timed());
    file.at(100).switch_out().task(7, 7).switch_in().at(290).switch_out();
    file.task(PID, PID).at(300).switch_in().cpu_trace(0, &trace("pge:a stop:b tsc:295 pge:c pgd"));
    file.on_cpu(1)
        .at(150)
        .switch_in()
        .at(250)
        .switch_out()
        .cpu_trace(0, &trace("tsc:160 pge:b stop:c"));
    file.decodes_to(&["a b c", ""]);
}

#[test]
fn traced_kernel_code_changes_threads_where_the_time_says() {
    let mut file = two_threads(&Settings { traces_kernel: true, ..timed() });
    file.hand_over(100, SECOND).cpu_trace(0, &trace("pge:a tsc:105 tip:x tsc:110 pgd"));
    file.decodes_to(&["a b c", "x y z"]);
}

#[test]
fn every_thread_that_ran_while_trace_was_lost_has_a_gap() {
    let mut file = two_threads(&timed());
    file.fork(PID, PID + 2).hand_over(100, SECOND).hand_over(200, PID + 2).hand_over(400, SECOND);
    let before = trace("pge:a stop:b");
    let after =
        Trace::parse("psb tsc:300 mode:64 fup:x psbend stop:y tsc:405 pge:y pgd", &program());
    file.aux(0, before.len(), TRUNCATED).cpu_trace(0, &[before, after].concat());
    file.decodes_to(&["a #full", "#full y z", "#full x"]);
}

#[test]
fn trace_whose_switches_were_lost_is_a_gap() {
    let mut file = two_threads(&timed());
    file.at(50).name("first", false).at(300).task(PID, SECOND).lost();
    file.cpu_trace(
        0,
        &trace("pge:a stop:b tsc:100 pge:b pgd psb tsc:350 mode:64 fup:x psbend pgd"),
    );
    file.decodes_to(&["a #whose", "#whose x y z"]);
    assert!(file.open().info().incomplete.is_some());
}

#[test]
fn without_timestamps_only_stretches_of_one_thread_are_decoded() {
    let parts = [
        trace("pge:a stop:b"),
        Trace::parse("pge:x stop:y", &program()),
        trace("pge:b stop:c pge:y pgd"),
    ];
    let sizes = parts.each_ref().map(Vec::len);
    let mut file = two_threads(&Settings::default());
    file.hand_over(100, SECOND).at(101).aux(0, sizes[0], 0);
    file.hand_over(200, PID).at(201).aux(sizes[0], sizes[1], 0);
    file.hand_over(300, SECOND)
        .at(400)
        .aux(sizes[0] + sizes[1], sizes[2], 0)
        .cpu_trace(0, &parts.concat());
    file.decodes_to(&["a #whose", "x #whose"]);
}

#[test]
fn an_exec_is_found_by_its_time_or_by_the_entry_point() {
    // The new program has a system call where the old one has `b`.
    let new_program = elf(&[0x90, 0x0f, 0x05], 0x40_0000, [0; 20]);
    for time in ["tsc:150", ""] {
        let mut file = PerfFile::running(&program(), &timed());
        file.at(100).name("new", true).embed("/new", &new_program).map("/new", BASE, 0x100);
        file.thread_trace(0, &trace(&format!("pge:x stop:x pge:a pgd {time} pge:a pgd")));
        file.decodes_to(&["a b c #exec a b"]);
        assert_eq!(file.open().threads()[0].name, "new");
    }
}

#[test]
fn a_switch_that_no_timestamp_marks_is_a_gap() {
    let mut file = two_threads(&timed());
    file.hand_over(100, SECOND);
    file.cpu_trace(
        0,
        &trace("pge:a stop:b pge:b stop:c pge:x psb tsc:150 mode:64 fup:y psbend pgd"),
    );
    file.decodes_to(&["a #whose", "#whose y z"]);
}

#[test]
fn a_reused_id_is_a_new_thread() {
    let mut file = two_threads(&timed());
    file.at(100).task(PID, SECOND).exit().at(200).task(PID, PID).fork(SECOND, SECOND);
    file.task(SECOND, SECOND).thread_trace(0, &trace("pge:a pgd tsc:210 pge:x pgd"));
    let threads =
        file.open().threads().iter().map(|thread| (thread.pid, thread.tid)).collect::<Vec<_>>();
    assert_eq!(threads, [(PID, SECOND), (SECOND, SECOND)]);
    file.decodes_to(&["a b c", "x y z"]);
}

/// Long enough that most PSB periods are skipped in search of the switches.
#[test]
fn random_schedules_give_each_thread_its_own_flow() {
    let program = Program::parse("a: nop; b: jz a; c: jmp a");
    for seed in 0..12 {
        let random = &mut Random::new(seed);
        let mut file = PerfFile::running(&program, &timed());
        let tids = [PID, PID + 1, PID + 2];
        file.fork(PID, tids[1]).fork(PID, tids[2]);
        let mut traces: [Trace; 2] = Default::default();
        let (mut expected, mut now) = ([0; 3], 10);
        for _ in 0..60 {
            let (thread, cpu) = (random.below(3), random.below(2));
            let trace = &mut traces[cpu];
            file.on_cpu(cpu as u32).task(PID, tids[thread]).at(now + 2).switch_in();
            if trace.bytes.is_empty() {
                trace.psb().raw(&[0x02, 0x23]);
            }
            trace.tsc(now + 1).ip(Trace::PGE, BASE);
            for _ in 0..[0, 0, 1, 3, 70][random.below(5)] {
                now += 5;
                trace
                    .raw(&[0; 4000])
                    .tnt(&[true], false)
                    .psb()
                    .tsc(now)
                    .ip(Trace::FUP, BASE)
                    .raw(&[0x02, 0x23]);
                expected[thread] += 2;
            }
            trace.tnt(&[false], false).ip(Trace::FUP, BASE).raw(&[Trace::PGD]);
            expected[thread] += 3;
            now += 10;
            file.at(now).switch_out();
        }
        for (cpu, trace) in (0..).zip(&traces) {
            file.on_cpu(cpu).cpu_trace(0, &trace.bytes);
        }
        let flows = flows_for_any_cut(&file.open());
        assert_eq!(
            Vec::from_iter(flows.iter().map(|flow| (flow.addresses().len(), flow.gaps()))),
            expected.map(|count| (count, 0)),
            "seed {seed}"
        );
    }
}
