//! ptprof's views against perf's, on the same file.

use anyhow::{Result, ensure};

use crate::lab::{Lab, warm};
use crate::measure::Job;
use crate::table::{Table, Target, figure, ratio};

/// ptprof's commands that answer the same question as one of perf's.
struct Contest {
    ours: &'static [&'static str],
    perf: &'static str,
    target: f64,
}

const CONTESTS: [Contest; 4] = [
    Contest { ours: &["report"], perf: "report --stdio --itrace=i1000i", target: 20.0 },
    Contest { ours: &["report --folded -o -"], perf: "script --itrace=i1000ig", target: 20.0 },
    Contest {
        ours: &["trace --blocks", "report --parquet"],
        perf: "script --itrace=b",
        target: 20.0,
    },
    Contest { ours: &["trace --calls"], perf: "script --call-trace", target: 10.0 },
];

pub fn run(lab: &Lab) -> Result<()> {
    let version = Job::new("perf").arg("--version").output()?;
    let mut recordings = Vec::new();
    for workload in lab.workloads(1.0)? {
        let recording = lab.recording(&workload)?;
        let errors =
            Job::new("perf").args(["script", "--itrace=e", "-i"]).arg(&recording).output()?;
        ensure!(errors.is_empty(), "perf cannot decode {}: {errors}", recording.display());
        recordings.push((workload.name, lab.instructions(&recording)?, recording));
    }

    for contest in CONTESTS {
        let mut columns = vec![figure("Instructions", " G"), figure("perf", " s")];
        for command in contest.ours {
            let ratio = ratio("Ratio", Target::Mean(contest.target));
            columns.extend([figure(&format!("`{command}`"), " s"), ratio]);
        }
        let note = format!(
            "Wall time, against {version}, with text going to `/dev/null`. Both read the same \
             recording, and perf met no decode error."
        );
        let heading = format!("Against `perf {}`", contest.perf);
        let mut table = Table::start(&heading, &note, "Program", columns);
        for (name, instructions, recording) in &recordings {
            warm(recording)?;
            let perf = Job::new("perf").args(contest.perf.split(' ')).arg("-i").arg(recording);
            let theirs = lab.measure(&perf)?.wall;
            let mut row = vec![*instructions as f64 / 1e9, theirs];
            for command in contest.ours {
                let ours = lab.measure_reading(command, recording)?.wall;
                row.extend([ours, theirs / ours]);
            }
            table.row(name, &row);
        }
        table.finish();
    }
    Ok(())
}
