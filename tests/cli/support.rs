//! Runs the real binary in a scratch folder.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// The binary under test.
pub const PTPROF: &str = env!("CARGO_BIN_EXE_ptprof");

/// Compiler flags for a program that has no C library.
pub const FREESTANDING: &[&str] = &["-nostdlib", "-static"];

/// A file under `testdata/`.
pub fn testdata(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("testdata").join(name)
}

/// The recordings of `known_flow.S` that earlier versions wrote.
pub fn stored_recordings() -> Vec<PathBuf> {
    let paths = testdata("recordings").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut paths = Vec::from_iter(paths.filter(|path| path.extension() == Some("data".as_ref())));
    paths.sort();
    paths
}

/// A folder that is deleted after the test. Commands run in it.
pub struct Scratch(tempfile::TempDir);

impl Scratch {
    pub fn new() -> Self {
        Scratch(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    /// Any program, with empty standard input.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.0.path()).stdin(Stdio::null());
        command
    }

    /// Runs any program to its end.
    pub fn run(&self, program: impl AsRef<OsStr>, arguments: &[&str]) -> Run {
        Run::of(self.command(program).args(arguments))
    }

    /// Runs `ptprof` to its end.
    pub fn ptprof(&self, arguments: &[&str]) -> Run {
        self.run(PTPROF, arguments)
    }

    /// Records a command into `ptprof.data` with the software recorder, which every machine has.
    #[track_caller]
    pub fn record(&self, command: &[&str]) -> Run {
        self.ptprof(&[&["record", "--backend=software"], command].concat()).success()
    }

    /// Builds `testdata/programs/SOURCE` with `cc -O1 -g` and `flags`. Returns the path of the
    /// program, which is named after the source.
    pub fn compile(&self, source: &str, flags: &[&str]) -> String {
        let program = self.path(Path::new(source).file_stem().unwrap());
        let mut cc = self.command("cc");
        cc.args(["-O1", "-g", "-pthread", "-o"]).arg(&program);
        Run::of(cc.arg(testdata("programs").join(source)).args(flags)).success();
        program.into_os_string().into_string().unwrap()
    }
}

/// A command that has ended.
#[derive(Debug)]
pub struct Run {
    /// `None` if a signal killed it.
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Run {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Run {
            status: output.status.code(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }

    /// Asserts this exit status.
    #[track_caller]
    pub fn status(self, status: i32) -> Self {
        assert_eq!(self.status, Some(status), "standard error:\n{}", self.stderr);
        self
    }

    /// Asserts exit status 0.
    #[track_caller]
    pub fn success(self) -> Self {
        self.status(0)
    }

    /// Asserts this exit status and a single line of message, which contains `words`.
    #[track_caller]
    pub fn fails(self, status: i32, words: &str) {
        let stderr = self.status(status).stderr;
        assert!(stderr.lines().count() == 1 && stderr.contains(words), "standard error:\n{stderr}");
    }
}

/// Waits for something that another process does, however slow the machine.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = std::time::Instant::now() + std::time::Duration::from_secs(120);
    while !condition() {
        assert!(std::time::Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
}

/// Signals a process that the test started, or its group if `pid` is negative.
pub fn send_signal(name: &str, pid: i64) {
    Run::of(Command::new("sh").args(["-c", &format!("kill -s {name} -- {pid}")])).success();
}
