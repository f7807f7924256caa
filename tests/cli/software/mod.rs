//! The software recorder. A program must behave as it does natively, and its trace must be exact.

mod changing_code;
mod flow;
mod processes;
mod random_code;
mod real_programs;
mod refusals;
mod signals;
mod single_stepping;

use std::process::Command;

use ptprof_decoder::ObjectKind;

use self::flow::Flow;
use crate::support::{PTPROF, Run, Scratch};

/// A command that records `program` into `ptprof.data`.
fn recorder(scratch: &Scratch, options: &[&str], program: &[&str]) -> Command {
    let mut command = scratch.command(PTPROF);
    command.args(["record", "--backend", "software"]).args(options).arg("--").args(program);
    command
}

/// Runs a program natively and recorded, and asserts the same output and status.
#[track_caller]
fn record_as_native(scratch: &Scratch, options: &[&str], program: &[&str]) -> Run {
    let native = scratch.run(program[0], &program[1..]);
    let recorded = Run::of(&mut recorder(scratch, options, program));
    assert_eq!(recorded.stdout, native.stdout, "standard error:\n{}", recorded.stderr);
    recorded.status(native.status.expect("it ends by itself"))
}

/// A program of `testdata/programs/software/`, which is made of scenarios.
struct Scenarios {
    scratch: Scratch,
    program: String,
}

impl Scenarios {
    fn build(source: &str, flags: &[&str]) -> Self {
        let scratch = Scratch::new();
        let program = scratch.compile(&format!("software/{source}"), flags);
        Scenarios { scratch, program }
    }

    fn recorder(&self, name: &str) -> Command {
        recorder(&self.scratch, &[], &[&self.program, name])
    }

    /// Asserts that a scenario runs as it does natively, and that its trace has no gaps, and
    /// just the calls of `mark` and the generated instructions that the program counted.
    #[track_caller]
    fn check(&self, name: &str) -> Flow {
        let run = record_as_native(&self.scratch, &[], &[&self.program, name]);
        assert!(run.status < Some(90), "{run:?}");
        let total = |name: &str| -> u64 {
            let values = run.stderr.lines().filter_map(|line| line.strip_prefix(name));
            values.map(|value| value.parse::<u64>().unwrap()).sum()
        };
        let flow = Flow::of(&self.scratch);
        let mark = self.symbol("mark");
        let marks =
            flow.count(|object, at| object.path.as_os_str() == &*self.program && at == mark);
        assert_eq!(marks, total("marks "));
        let generated = flow.count(|object, _| matches!(object.kind, ObjectKind::Generated { .. }));
        assert_eq!(generated, total("generated "));
        flow
    }

    /// The ELF address of a symbol.
    fn symbol(&self, name: &str) -> u64 {
        let symbols = self.scratch.run("nm", &[&self.program]).success().stdout;
        let line = symbols.lines().find(|line| line.ends_with(&format!(" {name}"))).unwrap();
        u64::from_str_radix(&line[..16], 16).unwrap()
    }
}

/// A test for each scenario of a program.
macro_rules! scenarios {
    ($source:literal: $($test:ident => $scenario:literal,)*) => {
        $(#[test]
        fn $test() {
            super::Scenarios::build($source, &[]).check($scenario);
        })*
    };
}
use scenarios;
