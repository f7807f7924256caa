//! Runs commands and measures them.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::io::{self, BufRead, Read};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

const MOST_RUNS: usize = 9;

type Reader<'a> = &'a mut dyn FnMut(&mut dyn Read) -> io::Result<()>;

/// A command, run in a fixed environment. Any status but 0 is an error.
#[derive(Clone)]
pub struct Job {
    words: Vec<OsString>,
    folder: PathBuf,
}

/// What one run took, with its children.
#[derive(Clone, Copy)]
pub struct Usage {
    /// Seconds.
    pub wall: f64,
    /// User and system seconds.
    pub cpu: f64,
    /// The most bytes resident at once, mapped files included.
    pub resident: f64,
}

impl Job {
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        Job { words: vec![program.as_ref().into()], folder: ".".into() }
    }

    pub fn arg(self, word: impl AsRef<OsStr>) -> Self {
        self.args([word])
    }

    pub fn args(mut self, words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.words.extend(words.into_iter().map(|word| word.as_ref().into()));
        self
    }

    pub fn inside(self, folder: &Path) -> Self {
        Job { folder: folder.into(), ..self }
    }

    /// Runs once, handing standard output to `read`. Without one it goes to `/dev/null`.
    fn run(&self, read: Option<Reader<'_>>) -> Result<Usage> {
        let mut command = Command::new(&self.words[0]);
        command.args(&self.words[1..]).current_dir(&self.folder).env_clear();
        // The system's own programs, not a version manager's shims, and the same hashes each time.
        command
            .env("PATH", "/usr/bin:/bin")
            .envs([("PYTHONHASHSEED", "0"), ("PERL_HASH_SEED", "0")]);
        command.envs(std::env::var_os("HOME").map(|home| ("HOME", home)));
        let stdout = if read.is_some() { Stdio::piped() } else { Stdio::null() };
        command.stdin(Stdio::null()).stdout(stdout).stderr(Stdio::piped());

        // A child's peak memory starts at its parent's, so ours is forgotten first.
        std::fs::write("/proc/self/clear_refs", "5")?;
        let start = Instant::now();
        let mut child = command.spawn().with_context(|| format!("cannot run `{self}`"))?;
        let (stdout, mut stderr) = (child.stdout.take(), child.stderr.take().expect("it is piped"));
        let messages = std::thread::spawn(move || {
            let mut messages = Vec::new();
            stderr.read_to_end(&mut messages).map(|_| messages)
        });
        if let Some((read, mut stdout)) = read.zip(stdout) {
            read(&mut stdout)?;
        }
        let (status, usage) = wait(&child)?;
        let wall = start.elapsed().as_secs_f64();

        let messages = messages.join().expect("reading does not panic")?;
        let messages = String::from_utf8_lossy(&messages);
        ensure!(status == 0, "`{self}` failed in {}:\n{messages}", self.folder.display());
        let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
        let cpu = seconds(usage.ru_utime) + seconds(usage.ru_stime);
        Ok(Usage { wall, cpu, resident: usage.ru_maxrss as f64 * 1024.0 })
    }

    pub fn once(&self) -> Result<Usage> {
        self.run(None)
    }

    /// Runs once, and keeps standard output.
    pub fn capture(&self) -> Result<(Usage, Vec<u8>)> {
        let mut bytes = Vec::new();
        let usage = self.run(Some(&mut |stdout| stdout.read_to_end(&mut bytes).map(drop)))?;
        Ok((usage, bytes))
    }

    pub fn output(&self) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.capture()?.1).trim().to_owned())
    }

    /// How many lines of standard output `is_counted` accepts.
    pub fn count_lines(&self, is_counted: impl Fn(&[u8]) -> bool) -> Result<u64> {
        let mut count = 0;
        self.run(Some(&mut |stdout| {
            let (mut stdout, mut line) =
                (io::BufReader::with_capacity(1 << 16, stdout), Vec::new());
            while stdout.read_until(b'\n', &mut line)? > 0 {
                count += u64::from(is_counted(&line));
                line.clear();
            }
            Ok(())
        }))?;
        Ok(count)
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.words.join(" ".as_ref()).display().fmt(f)
    }
}

fn wait(child: &Child) -> io::Result<(i32, libc::rusage)> {
    // SAFETY: all zeros is a valid `rusage`, and both pointers are to locals.
    unsafe {
        let (mut status, mut usage) = (0, std::mem::zeroed());
        match libc::wait4(child.id() as i32, &mut status, 0, &mut usage) {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok((status, usage)),
        }
    }
}

/// Repeats `run` until `patience` seconds have passed, and gives the median of each figure.
pub fn median(patience: f64, mut run: impl FnMut() -> Result<Usage>) -> Result<Usage> {
    let mut runs = vec![run()?];
    while runs.len() < MOST_RUNS && runs.iter().map(|usage| usage.wall).sum::<f64>() < patience {
        runs.push(run()?);
    }
    let median = |figure: fn(&Usage) -> f64| {
        let mut values: Vec<_> = runs.iter().map(figure).collect();
        values.sort_by(f64::total_cmp);
        (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
    };
    let resident = median(|usage| usage.resident);
    Ok(Usage { wall: median(|usage| usage.wall), cpu: median(|usage| usage.cpu), resident })
}
