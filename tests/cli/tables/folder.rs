//! What a report does to a folder that is already there.

use std::fs::{self, File};

use super::reader::Tables;
use super::record;
use crate::support::PTPROF;

#[test]
fn a_report_replaces_every_earlier_table_and_nothing_else() {
    let scratch = record("counted_calls.c", &["1"]);
    let tables = Tables::write(&scratch, "tables", &[]);
    fs::write(scratch.path("tables/notes.txt"), "mine").unwrap();
    fs::copy(scratch.path("tables/edges.parquet"), scratch.path("tables/kept.parquet")).unwrap();
    fs::write(scratch.path("tables/gaps.parquet"), "mine, and in nobody's way").unwrap();
    // As a killed report leaves it.
    fs::create_dir_all(scratch.path("tables/.ptprof-unfinished/flow")).unwrap();

    Tables::write(&scratch, "tables", &["--tables", "flow,edges,flow"]);
    assert_eq!(
        tables.names(),
        ["edges.parquet", "flow", "gaps.parquet", "kept.parquet", "notes.txt"]
    );
}

#[test]
fn a_file_of_the_users_stops_the_report() {
    let scratch = record("counted_calls.c", &["1"]);
    let tables = Tables::write(&scratch, "tables", &["--tables", "flow,edges"]);
    let part = fs::read(scratch.path("tables/flow/part-000000.parquet")).unwrap();
    let strangers: [(&str, &[u8]); 4] = [
        ("blocks.parquet", b"PAR1 mine PAR1"),
        ("calls", b"mine"),
        ("flow/part-000001.parquet", b"mine"),
        ("flow/copy-0.parquet", &part),
    ];
    for (name, bytes) in strangers {
        fs::write(tables.0.join(name), bytes).unwrap();
        let before = tables.contents();
        scratch
            .ptprof(&["report", "--parquet", "-o", "tables"])
            .fails(1, &format!("{name} is not one of"));
        // `run` finds out before it starts the program.
        scratch.ptprof(&["run", "--parquet", "-o", "tables", "touch", "ran"]).fails(125, name);
        assert!(tables.contents() == before && !scratch.path("ran").exists(), "{name}");
        fs::remove_file(tables.0.join(name)).unwrap();
    }
}

#[test]
fn a_failed_report_leaves_the_folder_as_it_was() {
    let scratch = record("counted_calls.c", &["1"]);
    let tables = Tables::write(&scratch, "tables", &["--tables", "flow,edges"]);
    let before = (tables.names(), tables.contents());

    // A limit on the size of files stands in for a full disk. The second lets `flow` through.
    for blocks in ["1", "80"] {
        let script = r#"trap '' XFSZ; ulimit -f $1; exec "$0" report --parquet -o tables"#;
        scratch
            .run("sh", &["-c", script, PTPROF, blocks])
            .fails(1, "cannot write tables: File too large");
    }
    let other_report = File::open(&tables.0).unwrap();
    other_report.lock().unwrap();
    scratch.ptprof(&["report", "--parquet", "-o", "tables"]).fails(1, "another ptprof");
    assert!((tables.names(), tables.contents()) == before);

    scratch.ptprof(&["report", "--parquet", "--within", "absent"]).fails(1, "absent");
    assert!(!scratch.path("ptprof.tables").exists());
}

#[test]
fn bad_options_are_refused() {
    let scratch = record("counted_calls.c", &["1"]);
    scratch.ptprof(&["report", "--parquet", "-o", "-"]).fails(1, "give -o a folder");
    scratch.ptprof(&["report", "--parquet", "-o", "ptprof.data"]).fails(1, "not a folder");
    scratch
        .ptprof(&["report", "--parquet", "--from", "5", "--to", "5"])
        .fails(1, "greater than --from");
    let unknown = scratch.ptprof(&["report", "--parquet", "--tables", "flows"]).status(2);
    assert!(unknown.stderr.contains("exit_paths"), "{}", unknown.stderr);
    scratch.ptprof(&["report", "--tables", "flow"]).status(2);
    scratch.ptprof(&["report", "--callgrind", "--tables", "flow"]).status(2);
    scratch.ptprof(&["report", "--callgrind", "--from", "1"]).status(2);
}
