//! Whole ptprof commands against libraries that only decode.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::hardware::{self, Variant};
use crate::lab::{Lab, keep, size_on_disk};
use crate::table::{Table, Target, figure, ratio};
use crate::workload::Program;

const ONE_JOB: [&str; 2] = ["--jobs", "1"];

/// libipt's CPU seconds, if it walks exactly `instructions`.
fn walk(lab: &Lab, peer: &str, recording: &Path, instructions: u64) -> Result<f64> {
    let (usage, walked) = lab.peer(peer, recording)?;
    let recording = recording.display();
    ensure!(walked == instructions, "{recording}: {peer} walked {walked}, ptprof {instructions}");
    Ok(usage.cpu)
}

pub fn libipt(lab: &Lab) -> Result<()> {
    let (system, bundled) = (lab.peer_version("libipt-system")?, lab.peer_version("libipt-crate")?);
    let mut table = Table::start(
        "`report --callgrind --jobs 1` against libipt's block decoder",
        "CPU time. libipt only walks, and counted exactly ptprof's instructions.",
        "Program",
        vec![
            figure("Instructions", " G"),
            figure("ptprof", " s"),
            figure(&format!("System's libipt {system}"), " s"),
            ratio("Ratio", Target::MeanAndEach(20.0, 8.0)),
            figure(&format!("Crate's libipt {bundled}"), " s"),
            ratio("Ratio", Target::None),
        ],
    );
    for workload in lab.workloads(1.0)? {
        let recording = lab.recording(&workload)?;
        let (ours, instructions) = lab.report_callgrind(&recording, &ONE_JOB)?;
        let system = walk(lab, "libipt-system", &recording, instructions)?;
        let bundled = walk(lab, "libipt-crate", &recording, instructions)?;
        let (billions, ours) = (instructions as f64 / 1e9, ours.cpu);
        table
            .row(&workload.name, &[billions, ours, system, system / ours, bundled, bundled / ours]);
    }
    table.finish();
    Ok(())
}

pub fn iptr(lab: &Lab) -> Result<()> {
    let mut table = Table::start(
        "`report --parquet --tables edges --jobs 1` against iptr",
        "CPU time, on traces without return compression. iptr fills a coverage bitmap, with its \
         cache on, and met no error.",
        "Program",
        vec![figure("ptprof", " s"), figure("iptr", " s"), ratio("Ratio", Target::Mean(2.0))],
    );
    let mut unreadable = Vec::new();
    for workload in lab.workloads(1.0)? {
        let flags = ["--no-return-compression"];
        let recording = lab.recording_with(&workload, "noretcomp.data", &flags)?;
        let ours = lab.measure_reading("report --parquet --tables edges --jobs 1", &recording)?.cpu;
        let (theirs, edges) = match lab.peer("iptr", &recording) {
            Err(error) if error.to_string().contains("UnsupportedReturnCompression") => {
                unreadable.push(workload.name);
                continue;
            }
            result => result?,
        };
        ensure!(edges > 1000, "iptr saw only {edges} edges in {}", recording.display());
        table.row(&workload.name, &[ours, theirs.cpu, theirs.cpu / ours]);
    }
    table.finish();
    if !unreadable.is_empty() {
        println!("\nLeft out, as iptr lost its place and stopped: {}.", unreadable.join(", "));
    }
    Ok(())
}

pub fn hardware(lab: &Lab) -> Result<()> {
    let system = format!("libipt {}", lab.peer_version("libipt-system")?);
    let start = |heading: &str, note: &str| {
        let columns = vec![
            figure("Instructions", " G"),
            figure("File", " MB"),
            figure(&system, " s"),
            figure("`report --callgrind`", " s"),
            ratio("Ratio", Target::Mean(8.0)),
            figure("`report --json`", " s"),
            ratio("Ratio", Target::Mean(8.0)),
        ];
        let note = format!(
            "{note} `--callgrind` also works out every timestamp, for its `Ns` event. `--json` \
             does not, nor does libipt."
        );
        Table::start(&format!("One job against libipt on {heading}"), &note, "Trace", columns)
    };
    let row = |table: &mut Table, name: &str, recording: &Path| -> Result<u64> {
        let (ours, instructions) = lab.report_callgrind(recording, &ONE_JOB)?;
        let theirs = walk(lab, "libipt-system", recording, instructions)?;
        let (billions, megabytes) = (instructions as f64 / 1e9, size_on_disk(recording)? / 1e6);
        let untimed = lab.measure_reading("report --json --jobs 1", recording)?.cpu;
        let (timed_ratio, untimed_ratio) = (theirs / ours.cpu, theirs / untimed);
        table.row(
            name,
            &[billions, megabytes, theirs, ours.cpu, timed_ratio, untimed, untimed_ratio],
        );
        Ok(instructions)
    };

    for variant in Variant::ALL {
        let note = format!(
            "CPU time. Simulated: the software recording encoded again with {}. ptprof and libipt \
             both counted exactly the original's instructions.",
            variant.description
        );
        let mut table = start(&format!("{} traces", variant.name), &note);
        // All seven would take five minutes. These are a threaded, an interpreted and a large one.
        for workload in lab.workloads_or(&[Program::Xz, Program::Python3, Program::Cc1], 1.0)? {
            let original = lab.recording(&workload)?;
            let path = workload.folder.join(variant.name).with_extension("data");
            keep(&path, |path| hardware::simulate(&original, variant, path))?;
            let counted = row(&mut table, &workload.name, &path)?;
            let expected = lab.instructions(&original)?;
            ensure!(counted == expected, "{} has {counted}, not {expected}", path.display());
        }
        table.finish();
    }

    if let Some(folder) = &lab.options.recordings {
        let note = "CPU time. libipt counted exactly ptprof's instructions.";
        let mut table = start("the given recordings", note);
        let mut paths =
            fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
        paths.sort();
        for path in paths.iter().filter(|path| path.extension().is_some_and(|end| end == "data")) {
            // Linked into the work folder, as the peer's files are written beside a recording.
            let link = lab.scratch("given.data");
            crate::lab::remove(&link)?;
            crate::lab::remove(&link.with_extension("unpacked"))?;
            std::os::unix::fs::symlink(fs::canonicalize(path)?, &link)?;
            row(&mut table, &path.file_name().unwrap_or_default().to_string_lossy(), &link)?;
            fs::remove_file(link)?;
        }
        table.finish();
    }
    Ok(())
}
