//! `ptprof run`.

use super::{command_run, output};
use crate::support::{PTPROF, Run, Scratch};

fn files(scratch: &Scratch) -> Vec<String> {
    let entries = std::fs::read_dir(scratch.path(".")).unwrap();
    let mut names: Vec<_> =
        entries.map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn only_the_callgrind_file_is_left_and_the_program_keeps_its_output_and_status() {
    let scratch = Scratch::new();
    let mut command = scratch.command(PTPROF);
    command.env("TMPDIR", scratch.path(".")).args(["run", "sh", "-c", "echo $$; exit 7"]);
    let run = Run::of(&mut command).status(7);
    assert_eq!(files(&scratch), [format!("callgrind.out.{}", run.stdout.trim_end())]);
    assert!(run.stderr.contains(" instructions in 1 thread ("), "{}", run.stderr);
}

#[test]
fn a_kept_recording_gives_the_same_report() {
    let scratch = Scratch::new();
    for format in ["--callgrind", "--folded", "--json"] {
        assert_eq!(output(&scratch, &format!("run {format} -o report --keep kept true")), "");
        let written = std::fs::read_to_string(scratch.path("report")).unwrap();
        assert!(written == output(&scratch, &format!("report kept {format} -o -")), "{format}");
    }
    output(&scratch, "run --parquet --tables functions true");
    assert!(scratch.path("ptprof.tables/functions.parquet").is_file());
}

#[test]
fn a_report_that_cannot_be_written_is_refused_before_the_program_runs() {
    let scratch = Scratch::new();
    command_run(&scratch, "run -o absent/report touch ran")
        .fails(125, "cannot write absent/report");
    command_run(&scratch, "run --parquet -o - touch ran").fails(125, "give -o a folder");
    for folder in [".", "new/"] {
        command_run(&scratch, &format!("run -o {folder} touch ran")).fails(125, "give -o a file");
    }
    assert_eq!(files(&scratch), [""; 0]);
    command_run(&scratch, "run ./absent").status(127);
}
