//! Measurements of ptprof that need no peer.

use anyhow::Result;

use super::MIB;
use crate::lab::{Lab, size_on_disk};
use crate::table::{Table, Target, figure, ratio};

pub fn recordings(lab: &Lab) -> Result<()> {
    let columns = vec![figure("File", " MB")];
    let mut table = Table::start("Recordings", "Kept for later runs.", "Recording", columns);
    for workload in lab.workloads(1.0)? {
        let recording = lab.recording(&workload)?;
        table.row(&recording.to_string_lossy(), &[size_on_disk(&recording)? / 1e6]);
    }
    Ok(())
}

pub fn jobs(lab: &Lab) -> Result<()> {
    let mut table = Table::start(
        "`report --callgrind` with two jobs against one",
        "Wall time. The serial part is the time for which one of the two cores was idle, as a share \
         of the CPU time.",
        "Program",
        vec![
            figure("`--jobs 1`", " s"),
            figure("`--jobs 2`", " s"),
            ratio("Ratio", Target::Mean(1.8)),
            figure("Serial part", "%").with(Target::AtMost(3.0)),
        ],
    );
    for workload in lab.workloads(1.0)? {
        let recording = lab.recording(&workload)?;
        let (one, _) = lab.report_callgrind(&recording, &["--jobs", "1"])?;
        let (two, _) = lab.report_callgrind(&recording, &["--jobs", "2"])?;
        let serial = 100.0 * (2.0 * two.wall - two.cpu) / two.cpu;
        table.row(&workload.name, &[one.wall, two.wall, one.wall / two.wall, serial]);
    }
    table.finish();
    Ok(())
}

pub fn tables(lab: &Lab) -> Result<()> {
    let mut table = Table::start(
        "`report --parquet` with all tables",
        "`flow` has a row for each line of `trace --blocks`.",
        "Program",
        vec![
            figure("Wall time", " s"),
            figure("Memory", " MiB"),
            figure("All tables", " MB"),
            figure("`flow` rows", " M"),
            figure("A row", " bytes").with(Target::AtMost(2.0)),
        ],
    );
    for workload in lab.workloads(1.0)? {
        let recording = lab.recording(&workload)?;
        let usage = lab.measure_reading("report --parquet", &recording)?;
        let (all, flow) = (size_on_disk(&lab.tables())?, size_on_disk(&lab.tables().join("flow"))?);
        let blocks = lab.read("trace --blocks", &recording);
        let rows = blocks.count_lines(|line| !line.starts_with(b"#"))? as f64;
        table.row(
            &workload.name,
            &[usage.wall, usage.resident / MIB, all / 1e6, rows / 1e6, flow / rows],
        );
    }
    table.finish();
    Ok(())
}

pub fn small(lab: &Lab) -> Result<()> {
    let columns = |most| vec![figure("Wall time", " ms").with(Target::AtMost(most))];
    let recording = lab.scratch("data");
    let note = "With the software recorder.";
    let mut table = Table::start("Recording a small program", note, "Command", columns(50.0));
    let usage = lab.measure_writing(&lab.record(&recording).arg("true"), &recording)?;
    table.row("`record true`", &[usage.wall * 1e3]);
    table.finish();

    let has_debug_files = std::path::Path::new("/usr/lib/debug/.build-id").exists();
    let note = format!(
        "Of `ls -l /`, {} the system's debug files installed.",
        if has_debug_files { "with" } else { "**without**" }
    );
    let mut table = Table::start("Reports on a small program", &note, "Command", columns(100.0));
    crate::lab::remove(&recording)?;
    lab.record(&recording).args(["ls", "-l", "/"]).once()?;
    for command in ["report", "report --callgrind -o -", "report --folded -o -", "report --parquet"]
    {
        let usage = lab.measure_reading(command, &recording)?;
        table.row(&format!("`{command}`"), &[usage.wall * 1e3]);
    }
    table.finish();
    Ok(())
}
