//! perf's decoder as the oracle: it must find the same instructions in our recordings.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use crate::support::{PTPROF, Scratch, testdata};

/// The address that begins each line that a command prints.
fn addresses(command: &mut Command) -> (Child, impl Iterator<Item = u64> + use<>) {
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
    let addresses = lines.filter(|line| !line.starts_with('#')).map(|line| {
        let word = line.split_whitespace().next().unwrap().trim_start_matches("0x");
        u64::from_str_radix(word, 16).unwrap_or_else(|_| panic!("no address: {line}"))
    });
    (child, addresses)
}

fn assert_same_instructions(command: &[&str], at_least: u64) {
    let scratch = Scratch::new();
    fs::copy(testdata("programs/library_work.c"), scratch.path("input")).unwrap();
    scratch.record(command);
    let (ptprof, mut ours) =
        addresses(scratch.command(PTPROF).args(["trace", "--instructions", "--strict"]));
    // With `e`, a decode error is a line without an address.
    let arguments = ["script", "-i", "ptprof.data", "--itrace=i1ie", "-F", "ip"];
    let (perf, mut theirs) = addresses(scratch.command("perf").args(arguments));

    let mut clock = 0;
    while let pair @ ((Some(_), _) | (_, Some(_))) = (ours.next(), theirs.next()) {
        assert!(pair.0 == pair.1, "instruction {clock} (ours, perf's): {pair:x?}");
        clock += 1;
    }
    assert!(clock >= at_least, "only {clock} instructions");
    assert!([ptprof, perf].iter_mut().all(|child| child.wait().unwrap().success()));
}

#[test]
#[ignore = "needs perf"]
fn ls() {
    assert_same_instructions(&["ls", "-l", "/"], 300_000);
}

#[test]
#[ignore = "needs perf"]
fn gzip() {
    assert_same_instructions(&["gzip", "-9", "input"], 300_000);
}

#[test]
#[ignore = "needs perf and Python"]
fn python() {
    // By its path, as a version manager's `python3` is a script that starts many processes.
    assert_same_instructions(
        &["/usr/bin/python3", "-IS", "-c", "print(sorted('ptprof'))"],
        5_000_000,
    );
}

#[test]
#[ignore = "needs perf and sqlite3"]
fn sqlite() {
    let query = "WITH RECURSIVE n(i) AS (SELECT 1 UNION SELECT i + 1 FROM n WHERE i < 200) \
                 SELECT i % 7, sum(i) FROM n GROUP BY 1 ORDER BY 2";
    assert_same_instructions(&["sqlite3", ":memory:", query], 1_000_000);
}
