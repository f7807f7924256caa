//! What cannot be followed is refused in one line.

use super::{Scenarios, flow, recorder};
use crate::support::{PTPROF, Run, Scratch};

#[test]
fn each_refusal_names_its_cause_and_marks_the_recording() {
    let refused = Scenarios::build("refused.c", &[]);
    for (scenario, cause) in [
        ("sets_gs", "uses the GS segment"),
        ("reads_through_gs", "uses the GS segment"),
        ("traces_child", "uses ptrace"),
        ("calls_as_32_bit", "32-bit system call"),
        ("steps_itself", "single-steps itself"),
        ("returns_far", "far jump, call or return"),
    ] {
        Run::of(&mut refused.recorder(scenario)).fails(125, cause);
        assert!(flow::open(&refused.scratch).info().incomplete.as_ref().unwrap().contains(cause));
    }
    refused.check("avoids_gs");
}

#[test]
fn a_container_without_ptrace_is_named() {
    let Scenarios { scratch, program } = Scenarios::build("refused.c", &[]);
    let mut command = scratch.command(program);
    command.arg("forbids_ptrace").env("PTPROF", PTPROF);
    command.env("COMMAND", r#"exec "$PTPROF" record --backend software touch ran"#);
    Run::of(&mut command).fails(125, "needs ptrace");
    assert!(!scratch.path("ran").exists());
}

#[test]
#[ignore = "needs a kernel that runs 32-bit programs"]
fn a_32_bit_program_is_refused() {
    let scratch = Scratch::new();
    let program = scratch.compile("software/exit_32.s", &["-m32", "-nostdlib", "-static"]);
    Run::of(&mut recorder(&scratch, &[], &[&program])).fails(125, "is a 32-bit program");
}
