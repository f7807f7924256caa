//! The trace against the processor's own account of a whole program.

use std::fs;

use super::flow::Flow;
use crate::support::{PTPROF, Run, Scratch};

/// The addresses that `single_step.c` has written to the file `steps`.
pub fn steps(scratch: &Scratch) -> Vec<u64> {
    let text = fs::read_to_string(scratch.path("steps")).unwrap();
    text.lines().map(|line| u64::from_str_radix(line, 16).unwrap()).collect()
}

/// Asserts equality, and shows only where it ends.
#[track_caller]
pub fn assert_same(traced: &[u64], stepped: &[u64]) {
    let agreed = traced.iter().zip(stepped).take_while(|(a, b)| a == b).count();
    let around =
        |all: &[u64]| format!("{:x?}", &all[agreed.saturating_sub(3)..all.len().min(agreed + 3)]);
    assert!(
        traced == stepped,
        "after {agreed}: traced {}, stepped {}",
        around(traced),
        around(stepped)
    );
}

#[test]
#[ignore = "needs setarch, and permission to turn address randomisation off"]
fn the_trace_is_what_single_stepping_sees_from_the_loader_to_the_exit() {
    let scratch = Scratch::new();
    let stepper = scratch.compile("software/single_step.c", &[]);
    let program = scratch.compile("software/stepped.c", &[]);
    let run = |tool: &[&str]| {
        let mut command = scratch.command("/usr/bin/setarch");
        // The recorder withholds rseq, which changes the C library's path.
        command.env_clear().env("GLIBC_TUNABLES", "glibc.pthread.rseq=0");
        Run::of(command.arg("-R").args(tool).arg(&program)).status(3).stdout
    };
    let native = run(&[&stepper, "steps", "all"]);
    let stepped = steps(&scratch);
    assert!(stepped.len() > 50_000);
    for compression in ["--", "--no-return-compression"] {
        assert_eq!(run(&[PTPROF, "record", "--backend", "software", compression]), native);
        let traced: Vec<_> = Flow::of(&scratch).sequence.iter().map(|&(at, _)| at).collect();
        assert_same(&traced, &stepped);
    }
}
