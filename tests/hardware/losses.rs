//! What happens to the trace when the disk stalls or a limit is reached.

use std::fs;
use std::process::{Child, Command, Stdio};

use crate::checks::{FILE, perf_record};
use crate::programs::{CALLS, STALLED_DISK};
use crate::support::{PTPROF, Scratch, send_signal, wait_until};

/// Enough for a trace that no buffer of these tests holds.
const ROUNDS: u64 = 60_000;

/// A recorder of [`CALLS`] whose disk does not answer.
struct Stalled {
    recorder: Child,
    program: String,
}

impl Stalled {
    /// All run on one CPU, so that a delayed CPU of a virtual machine cannot make a ring overflow.
    fn start(scratch: &Scratch, recorder: &Command) -> Self {
        fs::write(scratch.path("stall"), "").unwrap();
        let mut command = scratch.command("taskset");
        command.args(["-c", "0", "env", &format!("LD_PRELOAD={}", STALLED_DISK.path())]);
        command.arg(recorder.get_program()).args(recorder.get_args());
        command.args([CALLS.path(), ROUNDS.to_string()]).stderr(Stdio::piped());
        let recorder = command.spawn().unwrap();
        let children = format!("/proc/{0}/task/{0}/children", recorder.id());
        let mut program = String::new();
        wait_until("the program starts", || {
            program = fs::read_to_string(&children).unwrap().trim().to_owned();
            !program.is_empty()
        });
        Stalled { recorder, program }
    }

    fn ptprof(scratch: &Scratch, options: &[&str]) -> Self {
        let arguments = ["record", "--backend=hardware", "--buffer-size=16K"];
        Self::start(scratch, Command::new(PTPROF).args(arguments).args(options))
    }

    /// The program's state as `ps` shows it; `Z` also once it is gone.
    fn state(&self) -> char {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.program)).unwrap_or_default();
        stat.rsplit_once(") ").and_then(|(_, fields)| fields.chars().next()).unwrap_or('Z')
    }

    /// Waits until the program has ended, or has been paused for good.
    fn wait_for_program(&self) -> char {
        let mut polls_paused = 0;
        wait_until("the program pauses or ends", || {
            polls_paused = if self.state() == 't' { polls_paused + 1 } else { 0 };
            polls_paused == 10 || self.state() == 'Z'
        });
        self.state()
    }

    /// Lets the disk answer, and returns the recorder's messages.
    fn finish(self, scratch: &Scratch) -> String {
        fs::remove_file(scratch.path("stall")).unwrap();
        let output = self.recorder.wait_with_output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stderr).unwrap()
    }
}

#[test]
#[ignore = "needs Intel PT and perf"]
fn a_stalled_disk_costs_perf_its_trace_and_ptprof_only_time() {
    let scratch = Scratch::new();
    let perf =
        Stalled::start(&scratch, perf_record(&scratch).args(["-e", "intel_pt//u", "-m", "64,32"]));
    assert_eq!(perf.wait_for_program(), 'Z');
    perf.finish(&scratch);
    scratch.ptprof(&["report", "--strict"]).status(1);
    let kept = scratch.calls()["outer"];
    assert!(kept < ROUNDS);
    eprintln!("perf kept {kept} of {ROUNDS} calls");

    let ptprof = Stalled::ptprof(&scratch, &[]);
    assert_eq!(ptprof.wait_for_program(), 't');
    ptprof.finish(&scratch);
    scratch.assert_calls(&[("outer", ROUNDS), ("inner", 3 * ROUNDS)]);
}

#[test]
#[ignore = "needs Intel PT"]
fn without_throttling_the_loss_is_a_gap() {
    let scratch = Scratch::new();
    let ptprof = Stalled::ptprof(&scratch, &["--no-throttle"]);
    assert_eq!(ptprof.wait_for_program(), 'Z');
    let messages = ptprof.finish(&scratch);
    assert!(messages.contains("trace was lost: the disk was too slow"), "{messages}");
    assert!(scratch.ptprof(&["trace", "--last", "1"]).success().stderr.contains("gap"));
    assert!(scratch.calls()["outer"] < ROUNDS);
}

#[test]
#[ignore = "needs Intel PT"]
fn a_killed_recorder_leaves_no_program_paused() {
    let scratch = Scratch::new();
    let mut ptprof = Stalled::ptprof(&scratch, &[]);
    assert_eq!(ptprof.wait_for_program(), 't');
    send_signal("KILL", ptprof.recorder.id().into());
    ptprof.recorder.wait().unwrap();
    wait_until("the program ends", || ptprof.state() == 'Z');
}

#[test]
#[ignore = "needs Intel PT"]
fn tracing_stops_at_the_size_limit() {
    let scratch = Scratch::new();
    let limits = ["--no-embed", "--buffer-size=128K", "--max-size=200K"];
    let run = scratch.ptprof(&[&["record"], &limits[..], &[&CALLS.path(), "200000"]].concat());
    assert!(run.success().stderr.contains("reached --max-size"));
    assert!(scratch.path(FILE).metadata().unwrap().len() <= 200 << 10);
    assert!((1000..200_000).contains(&scratch.calls()["outer"]));
}
