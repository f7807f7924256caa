//! The real programs that are recorded.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::ValueEnum;
use fastrand::Rng;

use crate::inputs;
use crate::measure::Job;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Program {
    Python3,
    Sqlite3,
    Gzip,
    Xz,
    Perl,
    Sort,
    Cc1,
}

impl Program {
    /// The lines of text, or C functions, that take Debian 12's build just over 1 G instructions.
    fn usual_input(self) -> f64 {
        match self {
            Program::Python3 => 7_800.0,
            Program::Sqlite3 => 32_000.0,
            Program::Gzip => 68_000.0,
            Program::Xz => 12_000.0,
            Program::Perl => 9_000.0,
            Program::Sort => 720_000.0,
            Program::Cc1 => 18.0,
        }
    }
}

/// A program with its input, in a folder of its own.
pub struct Workload {
    pub name: String,
    pub folder: PathBuf,
    /// To be run in the folder.
    pub command: Vec<String>,
}

impl Workload {
    pub fn prepare(program: Program, scale: f64, seed: u64, work: &Path) -> Result<Self> {
        let name = program.to_possible_value().expect("none is hidden").get_name().to_owned();
        let size = (program.usual_input() * scale).ceil() as u64;
        let folder = work.join(format!("{name}-{size}-seed{seed}"));
        fs::create_dir_all(&folder)?;
        crate::lab::keep(&folder.join("input"), |path| {
            let generate = if program == Program::Cc1 { inputs::c_source } else { inputs::text };
            let mut file = BufWriter::new(File::create(path)?);
            generate(&mut Rng::with_seed(seed), size, &mut file)?;
            Ok(file.flush()?)
        })?;

        let script = |name, text| fs::write(folder.join(name), text).map(|()| name);
        let cc1;
        let command = match program {
            Program::Python3 => {
                vec!["python3", script("words.py", include_str!("../workloads/words.py"))?, "input"]
            }
            Program::Sqlite3 => {
                script("words.sql", include_str!("../workloads/words.sql"))?;
                let import = ["CREATE TABLE lines (line)", ".import input lines"];
                [&["sqlite3", ":memory:"][..], &import, &[".read words.sql"]].concat()
            }
            Program::Gzip => vec!["gzip", "-c", "input"],
            Program::Xz => vec!["xz", "-c", "--threads=2", "--block-size=128KiB", "input"],
            Program::Perl => {
                vec!["perl", script("words.pl", include_str!("../workloads/words.pl"))?, "input"]
            }
            Program::Sort => vec!["sort", "--parallel=1", "input"],
            Program::Cc1 => {
                cc1 = Job::new("gcc").arg("-print-prog-name=cc1").output()?;
                vec![cc1.trim(), "-quiet", "-fpreprocessed", "-O2", "input", "-o", "-"]
            }
        };
        Ok(Workload { name, folder, command: command.into_iter().map(String::from).collect() })
    }

    /// The program on its own.
    pub fn native(&self) -> Job {
        Job::new(&self.command[0]).args(&self.command[1..]).inside(&self.folder)
    }

    /// The program as the last arguments of `tool`.
    pub fn under(&self, tool: Job) -> Job {
        tool.args(&self.command).inside(&self.folder)
    }
}
