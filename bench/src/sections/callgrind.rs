//! From a program to a Callgrind file: ptprof's software recorder against Valgrind.

use anyhow::{Result, ensure};

use super::MIB;
use crate::lab::{Lab, callgrind_total};
use crate::measure::Job;
use crate::table::{Table, Target, figure, ratio};

pub fn run(lab: &Lab) -> Result<()> {
    let version = Job::new("valgrind").arg("--version").output()?;
    let mut table = Table::start(
        "`record` and `report --callgrind` against Callgrind",
        &format!(
            "Wall time, with {version} `--dump-instr=yes --collect-jumps=yes`. The program printed \
             the same under both as on its own. Callgrind counts each round of a `rep`, and makes \
             libc choose other string functions. Memory includes the program's."
        ),
        "Program",
        vec![
            figure("Native", " s"),
            figure("`record`", " s"),
            figure("`report`", " s"),
            figure("Callgrind", " s"),
            ratio("Ratio", Target::MeanAndEach(8.0, 4.0)),
            figure("Callgrind's count", "% of ours"),
            figure("`record` memory", " MiB"),
        ],
    );
    for workload in lab.workloads(1.0)? {
        let (native, expected) = workload.native().capture()?;
        let measure = |tool: Job, output| {
            let job = workload.under(tool);
            crate::measure::median(lab.options.patience, || {
                crate::lab::remove(output)?;
                let (usage, printed) = job.capture()?;
                ensure!(printed == expected, "`{job}` changed what the program prints");
                Ok(usage)
            })
        };

        let (recording, profile) = (lab.scratch("data"), lab.scratch("valgrind"));
        let record = measure(lab.record(&recording), &recording)?;
        let (report, instructions) = lab.report_callgrind(&recording, &[])?;
        let valgrind = Job::new("valgrind")
            .args(["--tool=callgrind", "--dump-instr=yes", "--collect-jumps=yes"])
            .arg(format!("--callgrind-out-file={}", profile.display()));
        let theirs = measure(valgrind, &profile)?.wall;

        let ratio = theirs / (record.wall + report.wall);
        let share = 100.0 * callgrind_total(&profile)? as f64 / instructions as f64;
        let memory = record.resident / MIB;
        table.row(
            &workload.name,
            &[native.wall, record.wall, report.wall, theirs, ratio, share, memory],
        );
    }
    table.finish();
    Ok(())
}
