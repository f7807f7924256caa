//! `report --callgrind`, on real programs, against Valgrind and its tools.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use crate::callgrind_file::{CallgrindFile, tally};
use crate::support::{PTPROF, Run, Scratch};

/// Reports on `ptprof.data`, into the file `ours`.
fn report(scratch: &Scratch, options: &[&str]) -> CallgrindFile {
    scratch
        .ptprof(&[&["report", "--callgrind", "--strict", "-o", "ours"], options].concat())
        .success();
    CallgrindFile::read(&scratch.path("ours"))
}

#[test]
fn the_costs_of_a_real_program_add_up() {
    let scratch = Scratch::new();
    scratch.record(&[&scratch.compile("library_work.c", &[])]);
    let file = report(&scratch, &[]);
    for (event, &total) in file.totals.iter().enumerate() {
        assert_eq!(file.costs.iter().map(|(_, cost)| cost[event]).sum::<u64>(), total);
    }
    let taken = file.jumps.iter().filter(|jump| jump.executed.is_some()).map(|jump| jump.taken);
    assert_eq!(taken.sum::<u64>(), file.totals[2]);

    // `callgrind_annotate` would take the cost after `calls=0` for self cost.
    assert!(file.calls.iter().all(|call| call.count > 0));
    let work = file.calls.iter().find(|call| call.to.function == "work").unwrap();
    assert_eq!(report(&scratch, &["--within", "work"]).totals, work.inclusive);
}

#[test]
#[ignore = "needs valgrind"]
fn callgrind_annotate_prints_our_total() {
    let scratch = Scratch::new();
    scratch.record(&["ls", "-l", "/"]);
    let total = report(&scratch, &[]).totals[0];
    let traced = scratch.ptprof(&["trace", "--instructions"]).success().stdout;
    assert_eq!(traced.lines().filter(|line| !line.starts_with('#')).count() as u64, total);

    let annotate = |file: &str| {
        let run = scratch.run("callgrind_annotate", &["--auto=no", file]).success();
        assert_eq!(run.stderr, "");
        let line = run.stdout.lines().find(|line| line.contains("PROGRAM TOTALS")).unwrap();
        line.split_whitespace().next().unwrap().replace(',', "")
    };
    assert_eq!(annotate("ours"), total.to_string());
    // Left without our sums, it adds up the lines itself.
    let text = fs::read_to_string(scratch.path("ours")).unwrap();
    let is_sum = |line: &&str| line.starts_with("summary:") || line.starts_with("totals:");
    let bare: String = text.split_inclusive('\n').filter(|line| !is_sum(line)).collect();
    fs::write(scratch.path("bare"), bare).unwrap();
    assert_eq!(annotate("bare"), total.to_string());
}

/// Valgrind pretends to be another processor. These leave glibc the same choices on both.
const PLAIN_GLIBC: &str = "glibc.cpu.hwcaps=-AVX,-AVX2,-AVX512F,-AVX512VL,-AVX512BW,-BMI1,-BMI2,\
    -ERMS,-FSRM,-FMA,-FMA4,-RTM,-SSSE3,-SSE4_1,-SSE4_2,-AVX_Fast_Unaligned_Load,\
    Fast_Unaligned_Load,Fast_Unaligned_Copy,-Slow_BSF";

/// Our profile of a program and Valgrind's, both only while its function `work` runs.
fn both_profiles(scratch: &Scratch, program: &str) -> [CallgrindFile; 2] {
    let run = |tool, options: &str| {
        let mut command = scratch.command(tool);
        command.args(options.split(' ')).arg(program).env("GLIBC_TUNABLES", PLAIN_GLIBC);
        Run::of(&mut command).success().stdout
    };
    // With --toggle-collect, Valgrind would count jumps from the start.
    let options = "--tool=callgrind --callgrind-out-file=theirs --zero-before=work \
        --dump-after=work --separate-threads=yes --skip-plt=no --dump-instr=yes --collect-jumps=yes";
    assert_eq!(run(PTPROF, "record --backend=software"), run("valgrind", options));
    [report(scratch, &["--within", "work"]), CallgrindFile::read(&scratch.path("theirs.1-02"))]
}

/// Instructions and taken conditional branches, by address.
fn counts(file: &CallgrindFile) -> [BTreeMap<u64, u64>; 2] {
    let mut executed = file.instructions_by(|place| place.address);
    // Valgrind counts each round of a `rep` instruction, as a jump to itself.
    let (rounds, jumps): (Vec<_>, _) =
        file.jumps.iter().partition(|jump| jump.from.address == jump.to.address);
    for jump in rounds {
        *executed.get_mut(&jump.from.address).unwrap() -= jump.taken;
    }
    executed.retain(|_, count| *count > 0);
    let branches = jumps.iter().filter(|jump| jump.executed.is_some());
    [executed, tally(branches.map(|jump| (jump.from.address, jump.taken)))]
}

#[track_caller]
fn assert_same(what: &str, ours: &BTreeMap<u64, u64>, theirs: &BTreeMap<u64, u64>) {
    let addresses: BTreeSet<_> = ours.keys().chain(theirs.keys()).collect();
    let pairs =
        addresses.into_iter().map(|address| (address, ours.get(address), theirs.get(address)));
    let differing: Vec<_> = pairs.filter(|(_, ours, theirs)| ours != theirs).take(20).collect();
    assert!(differing.is_empty(), "{what} (address, ours, Valgrind's): {differing:x?}");
}

#[test]
#[ignore = "needs valgrind"]
fn counts_equal_valgrinds_in_a_static_program() {
    let scratch = Scratch::new();
    let program = scratch.compile("library_work.c", &["-static"]);
    let [ours, theirs] = both_profiles(&scratch, &program).map(|file| counts(&file));
    assert!(ours[0].len() > 4000 && ours[0].values().sum::<u64>() > 5_000_000);
    assert_same("instructions", &ours[0], &theirs[0]);
    assert_same("taken branches", &ours[1], &theirs[1]);
}
