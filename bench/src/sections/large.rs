//! How time and memory grow with the length of a trace.

use anyhow::Result;

use super::MIB;
use crate::lab::{Lab, remove, warm};
use crate::table::{Table, Target, figure};

/// `--lcov` is missing because it needs the programs' sources.
const OUTPUTS: [&str; 12] = [
    "report",
    "report --json",
    "report --callgrind -o -",
    "report --folded -o -",
    "report --flamegraph -o -",
    "report --perfetto -o -",
    "report --parquet",
    "trace --calls",
    "trace --blocks",
    "trace --basic-blocks",
    "trace --instructions",
    "trace --packets",
];

pub fn run(lab: &Lab) -> Result<()> {
    for (usual, large) in lab.workloads(1.0)?.iter().zip(lab.workloads(lab.options.large_scale)?) {
        // The long recording takes gigabytes, so it is not kept.
        let recordings = [lab.recording(usual)?, lab.scratch("data")];
        remove(&recordings[1])?;
        let recorder = large.under(lab.record(&recordings[1])).once()?;
        let (short, long) = (lab.instructions(&recordings[0])?, lab.instructions(&recordings[1])?);
        let (short, long) = (short as f64 / 1e9, long as f64 / 1e9);

        let mut table = Table::start(
            &format!("{} at {short:.1} G and {long:.1} G instructions", usual.name),
            &format!(
                "Growth is the long trace's CPU time for each instruction over the short one's, so \
                 1 is linear. Memory is the peak resident size, mapped trace included. Recording \
                 the long one took {:.0} MiB, and the program on its own {:.0} MiB.",
                recorder.resident / MIB,
                large.native().once()?.resident / MIB,
            ),
            "Command",
            vec![
                figure("CPU, short", " s"),
                figure("CPU, long", " s"),
                figure("Growth", "x"),
                figure("Memory, short", " MiB"),
                figure("Memory, long", " MiB").with(Target::AtMost(1024.0)),
            ],
        );
        for command in OUTPUTS {
            recordings.iter().try_for_each(|recording| warm(recording))?;
            let first = lab.measure_reading(command, &recordings[0])?;
            let second = lab.measure_reading(command, &recordings[1])?;
            let growth = (second.cpu / long) / (first.cpu / short);
            let row = [first.cpu, second.cpu, growth, first.resident / MIB, second.resident / MIB];
            table.row(&format!("`{command}`"), &row);
        }
        table.finish();
        remove(&recordings[1])?;
        remove(&lab.tables())?;
    }
    Ok(())
}
