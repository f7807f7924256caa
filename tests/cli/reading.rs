//! Recordings that arrive through a pipe, or not whole.

use std::fs;

use crate::support::{PTPROF, Scratch};

fn recorded() -> Scratch {
    let scratch = Scratch::new();
    let program = scratch.compile("counted_calls.c", &[]);
    scratch.ptprof(&["record", "--backend", "software", &program]).success();
    scratch
}

#[test]
fn a_pipe_gives_the_same_report_as_the_file() {
    let scratch = recorded();
    let piped = scratch.run("sh", &["-c", r#"cat ptprof.data | "$0" report - --json"#, PTPROF]);
    assert_eq!(piped.success().stdout, scratch.ptprof(&["report", "--json"]).success().stdout);
    scratch.ptprof(&["report", "-"]).fails(1, "not a recording");
    let script = r#"TMPDIR=absent "$0" report - <ptprof.data"#;
    scratch.run("sh", &["-c", script, PTPROF]).fails(1, "set TMPDIR");
}

#[test]
fn a_symfs_that_is_not_there_gives_a_warning() {
    let report = recorded().ptprof(&["report", "--symfs", "absent"]).success();
    assert_eq!(report.stderr, "ptprof: warning: --symfs absent is not a folder\n");
}

#[test]
fn a_file_that_was_cut_short_is_reported_as_incomplete() {
    let scratch = recorded();
    let bytes = fs::read(scratch.path("ptprof.data")).unwrap();
    fs::write(scratch.path("cut.data"), &bytes[..bytes.len() - 1000]).unwrap();
    let report = scratch.ptprof(&["report", "cut.data"]).success();
    assert!(report.stderr.contains("cut short"), "{}", report.stderr);
    scratch.ptprof(&["report", "cut.data", "--strict"]).status(1);
}
