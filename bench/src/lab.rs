//! What the sections share: the binaries, the work folder and the recordings in it.

use std::cell::OnceCell;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::measure::{self, Job, Usage};
use crate::workload::{Program, Workload};
use crate::{Options, unpack};

pub struct Lab {
    pub options: Options,
    ptprof: PathBuf,
    peers: OnceCell<PathBuf>,
}

impl Lab {
    pub fn new(mut options: Options) -> Result<Self> {
        options.work = std::path::absolute(&options.work)?;
        fs::create_dir_all(&options.work)?;
        let ptprof = match &options.ptprof {
            Some(path) => std::path::absolute(path)?,
            None => build("..", "ptprof")?,
        };
        Ok(Lab { options, ptprof, peers: OnceCell::new() })
    }

    /// One paragraph on the machine and the inputs.
    pub fn machine(&self) -> Result<String> {
        let field = |file: &str, key| -> Result<String> {
            let text = fs::read_to_string(file)?;
            let value = text.lines().find_map(|line| line.strip_prefix(key));
            let value = value.with_context(|| format!("{file} has no {key}"))?;
            Ok(value.trim_matches([' ', '\t', ':', '"']).to_owned())
        };
        let memory: f64 = field("/proc/meminfo", "MemTotal")?.trim_end_matches(" kB").parse()?;
        Ok(format!(
            "{} (family {}, model {}), {} cores, {:.0} GiB, {}, Linux {}. Load at the start: {}. \
             Seed {}, scale {}.",
            field("/proc/cpuinfo", "model name")?,
            field("/proc/cpuinfo", "cpu family")?,
            field("/proc/cpuinfo", "model\t")?,
            std::thread::available_parallelism()?,
            memory / f64::from(1 << 20),
            field("/etc/os-release", "PRETTY_NAME=")?,
            field("/proc/sys/kernel/osrelease", "")?,
            field("/proc/loadavg", "")?.split(' ').next().unwrap_or_default(),
            self.options.seed,
            self.options.scale,
        ))
    }

    /// The chosen programs, with inputs of `scale` times the chosen size.
    pub fn workloads(&self, scale: f64) -> Result<Vec<Workload>> {
        self.workloads_or(Program::value_variants(), scale)
    }

    /// The same, with the `usual` programs if none were chosen.
    pub fn workloads_or(&self, usual: &[Program], scale: f64) -> Result<Vec<Workload>> {
        let Options { programs, seed, work, .. } = &self.options;
        let programs = if programs.is_empty() { usual } else { programs };
        let scale = scale * self.options.scale;
        programs.iter().map(|&program| Workload::prepare(program, scale, *seed, work)).collect()
    }

    /// A path for output that nobody keeps.
    pub fn scratch(&self, name: &str) -> PathBuf {
        self.options.work.join(format!("scratch.{name}"))
    }

    pub fn measure(&self, job: &Job) -> Result<Usage> {
        measure::median(self.options.patience, || job.once())
    }

    /// The same for a command that writes `output`. That is deleted before each run, so that no
    /// run is charged for freeing the last one's.
    pub fn measure_writing(&self, job: &Job, output: &Path) -> Result<Usage> {
        measure::median(self.options.patience, || remove(output).and_then(|()| job.once()))
    }

    /// `ptprof record` with the software recorder, up to the program.
    pub fn record(&self, output: &Path) -> Job {
        Job::new(&self.ptprof).args(["record", "--backend", "software", "-o"]).arg(output)
    }

    /// A command that reads a recording, such as `report --callgrind`. A gap makes it fail.
    pub fn read(&self, command: &str, recording: &Path) -> Job {
        Job::new(&self.ptprof).args(command.split(' ')).arg(recording).arg("--strict")
    }

    /// Measures such a command. Tables, which cannot go to standard output, go to
    /// [`Lab::tables`].
    pub fn measure_reading(&self, command: &str, recording: &Path) -> Result<Usage> {
        let job = self.read(command, recording);
        if command.contains("--parquet") {
            self.measure_writing(&job.arg("-o").arg(self.tables()), &self.tables())
        } else {
            self.measure(&job)
        }
    }

    /// The latest tables.
    pub fn tables(&self) -> PathBuf {
        self.scratch("tables")
    }

    pub fn recording(&self, workload: &Workload) -> Result<PathBuf> {
        self.recording_with(workload, "ptprof.data", &[])
    }

    pub fn recording_with(
        &self,
        workload: &Workload,
        name: &str,
        flags: &[&str],
    ) -> Result<PathBuf> {
        keep(&workload.folder.join(name), |path| {
            workload.under(self.record(path).args(flags)).once().map(drop)
        })
    }

    /// Measures `report --callgrind`, and gives the instructions that it counted.
    pub fn report_callgrind(&self, recording: &Path, flags: &[&str]) -> Result<(Usage, u64)> {
        let output = self.scratch("callgrind");
        let job = self.read("report --callgrind", recording).args(flags).arg("-o").arg(&output);
        Ok((self.measure_writing(&job, &output)?, callgrind_total(&output)?))
    }

    /// The instructions that ptprof counts in a recording.
    pub fn instructions(&self, recording: &Path) -> Result<u64> {
        let output = self.scratch("callgrind");
        self.read("report --callgrind", recording).arg("-o").arg(&output).once()?;
        callgrind_total(&output)
    }

    /// Measures a peer decoder, and gives the count that it printed.
    pub fn peer(&self, name: &str, recording: &Path) -> Result<(Usage, u64)> {
        let folder = recording.with_extension("unpacked");
        let job = self.peer_job(name)?.arg(keep(&folder, |path| unpack::write(recording, path))?);
        let mut count = Vec::new();
        let usage = measure::median(self.options.patience, || {
            let usage;
            (usage, count) = job.capture()?;
            Ok(usage)
        })?;
        Ok((usage, str::from_utf8(&count)?.trim().parse()?))
    }

    pub fn peer_version(&self, name: &str) -> Result<String> {
        self.peer_job(name)?.arg("--version").output()
    }

    fn peer_job(&self, name: &str) -> Result<Job> {
        let path = match self.peers.get() {
            Some(path) => path,
            None => {
                build("peers", "ptprof-bench-peers").map(|path| self.peers.get_or_init(|| path))?
            }
        };
        Ok(Job::new(path).arg(name))
    }
}

/// Builds the package in `folder` as `cargo install` would, and gives its binary.
fn build(folder: &str, binary: &str) -> Result<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join(folder);
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--release", "--locked", "--target-dir", "target", "--bin", binary]);
    ensure!(cargo.current_dir(&folder).status()?.success(), "cannot build {binary}");
    Ok(folder.join("target/release").join(binary))
}

/// Lets `make` write a file or folder, unless an earlier run has finished it.
pub fn keep(path: &Path, make: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    if !path.exists() {
        let partial = path.with_extension("partial");
        remove(&partial)?;
        make(&partial)?;
        fs::rename(partial, path)?;
    }
    warm(path)?;
    Ok(path.to_owned())
}

/// Reads a file or folder, so that no run is charged for bringing it into memory.
pub fn warm(path: &Path) -> Result<()> {
    if path.is_dir() {
        return fs::read_dir(path)?.try_for_each(|entry| warm(&entry?.path()));
    }
    std::io::copy(&mut fs::File::open(path)?, &mut std::io::sink())?;
    Ok(())
}

/// Deletes a file or folder, if there is one.
pub fn remove(path: &Path) -> Result<()> {
    if path.is_dir() {
        fs::remove_dir_all(path)?;
    } else if path.exists() {
        fs::remove_file(path)?;
    }
    Ok(())
}

/// The bytes in a file, or in all the files under a folder.
pub fn size_on_disk(path: &Path) -> Result<f64> {
    if path.is_dir() {
        fs::read_dir(path)?.map(|entry| size_on_disk(&entry?.path())).sum()
    } else {
        Ok(fs::metadata(path)?.len() as f64)
    }
}

/// The instructions in a Callgrind file.
pub fn callgrind_total(path: &Path) -> Result<u64> {
    let text = fs::read(path)?;
    let text = String::from_utf8_lossy(&text);
    let totals = text.lines().rev().find_map(|line| line.strip_prefix("totals:"));
    Ok(totals.and_then(|totals| totals.split_whitespace().next()).context("no totals")?.parse()?)
}
