//! `ptprof doctor`.

use std::io::Write;
use std::process::ExitCode;

use ptprof_recorder::{Diagnosis, diagnose};

pub fn execute() -> anyhow::Result<ExitCode> {
    let Diagnosis { hardware, software } = diagnose();
    let mut out = std::io::stdout().lock();
    for finding in hardware.iter().chain([&software]) {
        let mark = if finding.is_working { "yes" } else { "no" };
        writeln!(out, "{:<9} {mark:<4} {}", finding.topic, finding.detail)?;
        if let Some(fix) = &finding.fix {
            writeln!(out, "{:<9} fix: {fix}", "")?;
        }
    }
    let (verdict, status) = match (hardware[0].is_working, software.is_working) {
        (true, _) => ("will use Intel PT", ExitCode::SUCCESS),
        (false, true) => ("will use the software recorder", ExitCode::SUCCESS),
        (false, false) => ("cannot work here; reports of other recordings do", ExitCode::FAILURE),
    };
    writeln!(out, "\n`ptprof record` {verdict}.")?;
    Ok(status)
}
