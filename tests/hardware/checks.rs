//! Makes recordings and asks what is in them.

use std::collections::BTreeMap;
use std::fs;
use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};

use ptprof_decoder::{OpenOptions, Recording};

use crate::support::{PTPROF, Run, Scratch, send_signal, wait_until};

/// Where every test's recording is.
pub const FILE: &str = "ptprof.data";

/// The addresses that each thread ran, in order.
type Sequences = BTreeMap<u32, Vec<u64>>;

/// A folder with a recording by `ptprof record`.
#[track_caller]
pub fn record(arguments: &[&str]) -> Scratch {
    let scratch = Scratch::new();
    scratch.ptprof(&[&["record", "--backend=hardware"], arguments].concat()).success();
    scratch
}

/// `perf record`, leaving its cache of objects alone.
pub fn perf_record(scratch: &Scratch) -> Command {
    let mut perf = scratch.command("perf");
    perf.args(["record", "--quiet", "--no-bpf-event", "--no-buildid-cache", "-o", FILE]);
    perf
}

/// A folder with a recording by `perf record`.
#[track_caller]
pub fn recorded_by_perf(options: &[&str], command: &[&str]) -> Scratch {
    let scratch = Scratch::new();
    Run::of(perf_record(&scratch).args(options).arg("--").args(command)).success();
    scratch
}

impl Scratch {
    #[track_caller]
    fn calls_with(&self, options: &[&str]) -> BTreeMap<String, u64> {
        let report = self.ptprof(&[&["report", "--json"], options].concat()).success().stdout;
        let report: serde_json::Value = serde_json::from_str(&report).unwrap();
        let mut calls = BTreeMap::new();
        for function in report["functions"].as_array().unwrap() {
            let name = function["name"].as_str().unwrap().to_owned();
            *calls.entry(name).or_default() += function["calls"].as_u64().unwrap();
        }
        calls
    }

    /// How often each function that ran was called, gaps or not.
    #[track_caller]
    pub fn calls(&self) -> BTreeMap<String, u64> {
        self.calls_with(&[])
    }

    /// Asserts a trace without gaps that has these calls.
    #[track_caller]
    pub fn assert_calls(&self, expected: &[(&str, u64)]) {
        let calls = self.calls_with(&["--strict"]);
        let found = expected.iter().map(|&(name, _)| (name, calls.get(name).copied().unwrap_or(0)));
        assert_eq!(Vec::from_iter(found), expected);
    }

    /// The functions that ran, sorted, in a trace without gaps.
    #[track_caller]
    pub fn functions(&self) -> Vec<String> {
        self.calls_with(&["--strict"]).into_keys().collect()
    }

    pub fn has_packet(&self, name: &str) -> bool {
        let packets = self.ptprof(&["trace", "--packets"]).success().stdout;
        packets.split_whitespace().any(|word| word.eq_ignore_ascii_case(name))
    }

    /// The `fields` that `perf script` prints for each instruction.
    pub fn perf_instructions(&self, fields: &str) -> Vec<String> {
        // perf reads pipe format only from a pipe.
        let is_pipe_format = fs::read(self.path(FILE)).unwrap()[8] == 16;
        let input = if is_pipe_format { "-" } else { FILE };
        let script =
            format!("cat {FILE} | perf script -i {input} --itrace=i1i --ns -F event,{fields}");
        let samples = self.run("sh", &["-c", &script]).success().stdout;
        let instructions = samples.lines().filter_map(|line| line.split_once("instructions:u:"));
        instructions.map(|(before, after)| [before, after].concat()).collect()
    }

    /// Asserts that perf, and libipt if it is built in, find the same instructions.
    #[track_caller]
    pub fn assert_same_as_references(&self) {
        let ours = self.sequences(&[]);
        assert!(ours.values().map(Vec::len).sum::<usize>() > 500);
        let mut perfs = Sequences::new();
        for line in self.perf_instructions("tid,ip") {
            let (tid, address) = line.trim().split_once(' ').unwrap();
            perfs.entry(tid.parse().unwrap()).or_default().push(hex(address));
        }
        assert_same(&ours, &perfs, "perf");
        // Unlike perf, libipt keeps its return stack at an uncompressed return, and so goes astray
        // where threads share a CPU.
        let recording = Recording::open(&self.path(FILE), &OpenOptions::default()).unwrap();
        if cfg!(feature = "libipt") && (ours.len() == 1 || !recording.config().return_compression) {
            assert_same(&ours, &self.sequences(&["--decoder", "libipt"]), "libipt");
        }
    }

    #[track_caller]
    fn sequences(&self, options: &[&str]) -> Sequences {
        let trace = self.ptprof(&[&["trace", "--instructions", "--strict"], options].concat());
        let (mut sequences, mut tid) = (Sequences::new(), 0);
        for line in trace.success().stdout.lines() {
            if let Some(rest) = line.strip_prefix("# thread ") {
                tid = rest.split(' ').next().unwrap().parse().unwrap();
            } else if !line.starts_with('#') {
                sequences.entry(tid).or_default().push(hex(line));
            }
        }
        sequences
    }
}

/// The first word.
fn hex(text: &str) -> u64 {
    let word = text.split_whitespace().next().unwrap();
    u64::from_str_radix(word, 16).unwrap()
}

#[track_caller]
fn assert_same(ours: &Sequences, theirs: &Sequences, decoder: &str) {
    assert_eq!(Vec::from_iter(ours.keys()), Vec::from_iter(theirs.keys()), "{decoder}'s threads");
    for ((tid, ours), theirs) in ours.iter().zip(theirs.values()) {
        let clock = ours.iter().zip(theirs).take_while(|(a, b)| a == b).count();
        let near = |all: &[u64]| all[clock.saturating_sub(3)..all.len().min(clock + 3)].to_vec();
        assert!(
            ours == theirs,
            "thread {tid} differs at {clock}: ours {:x?}, {decoder}'s {:x?}",
            near(ours),
            near(theirs)
        );
    }
}

/// A running `calls_on_request.c`, or a recorder of it.
pub struct Server(Child);

impl Server {
    pub fn start(command: &mut Command) -> Self {
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut server = Server(child);
        server.wait_for_line();
        server
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    fn wait_for_line(&mut self) {
        self.0.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    }

    pub fn request(&mut self) {
        self.0.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
        self.wait_for_line();
    }

    /// Records one request with `--pid`, and ends the recording as Ctrl-C does.
    pub fn request_while_attached(&mut self, scratch: &Scratch) {
        let mut recorder = scratch.command(PTPROF);
        recorder.args(["record", "--pid", &self.pid().to_string()]).stderr(Stdio::null());
        let mut recorder = recorder.spawn().unwrap();
        wait_until("tracing starts", || scratch.path(FILE).exists());
        self.request();
        send_signal("INT", recorder.id().into());
        assert!(recorder.wait().unwrap().success());
    }

    pub fn stop(mut self) {
        drop(self.0.stdin.take());
        assert!(self.0.wait().unwrap().success());
    }
}
