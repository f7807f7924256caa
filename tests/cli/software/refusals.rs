//! What cannot be followed is refused in one line.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;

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
        ("calls_vsyscall", "legacy vsyscall page"),
        ("sets_strict_seccomp", "strict seccomp"),
        ("calls_strict_seccomp", "strict seccomp"),
        ("dispatches_system_calls", "intercepts its own system calls"),
        ("turns_tsc_off", "time stamp counter off"),
        ("unmaps_recorder", "replaces memory that the recorder"),
        ("runs_apx", "instruction that this version does not know"),
    ] {
        Run::of(&mut refused.recorder(scenario)).fails(125, cause);
        assert!(flow::open(&refused.scratch).info().incomplete.as_ref().unwrap().contains(cause));
    }
    refused.check("avoids_gs");
}

#[test]
fn a_transaction_aborts_or_is_illegal_as_on_this_processor() {
    Scenarios::build("refused.c", &[]).check("begins_transaction");
}

#[test]
#[ignore = "needs root, and a temporary folder that allows set-user-id files"]
fn a_program_that_would_gain_privileges_is_refused() {
    const NOBODY: u32 = 65534;
    const OWNER: u32 = 65533;
    let scratch = Scratch::new();
    let program = scratch.compile("counted_calls.c", &[]);
    // The build's own folder may be closed to other users.
    fs::copy(PTPROF, scratch.path("ptprof")).unwrap();
    chown(scratch.path(""), Some(NOBODY), Some(NOBODY)).unwrap();
    chown(&program, Some(OWNER), Some(OWNER)).unwrap();
    let record = |mode| {
        fs::set_permissions(&program, Permissions::from_mode(mode)).unwrap();
        let mut command = scratch.command(scratch.path("ptprof"));
        Run::of(command.args(["record", "--backend=software", &program]).uid(NOBODY).gid(NOBODY))
    };
    record(0o755).success();
    record(0o4755).fails(125, "gains privileges");
    record(0o2755).fails(125, "gains privileges");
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
