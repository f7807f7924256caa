//! `ptprof report --parquet`.

mod folder;
mod markers;
mod reader;
mod rules;

use std::collections::{BTreeMap, HashMap};
use std::fs;

use parquet::basic::{Repetition, Type as Physical};
use parquet::file::metadata::RowGroupMetaData;
use parquet::file::reader::FileReader;
use parquet::file::statistics::Statistics;

use self::reader::{Row, Tables, sums};
use crate::support::Scratch;

/// A scratch folder with a recording of one of the test programs.
fn record(source: &str, arguments: &[&str]) -> Scratch {
    let scratch = Scratch::new();
    let program = scratch.compile(source, &[]);
    scratch.ptprof(&[&["record", &program], arguments].concat()).success();
    scratch
}

#[test]
fn columns_are_those_of_the_manual() {
    let scratch = record("counted_calls.c", &["1"]);
    let tables = Tables::write(&scratch, "tables", &[]);
    let sections: Vec<_> =
        include_str!("../../../docs/tables.md").split("\n### `").skip(1).collect();
    assert_eq!(sections.len(), tables.names().len());
    for section in sections {
        let (table, text) = section.split_once('`').unwrap();
        let lines = text.lines().filter_map(|line| line.strip_prefix("| `"));
        let described: Vec<_> =
            lines.map(|line| line.split(" | ").take(2).collect::<Vec<_>>().join(" ")).collect();

        let files = tables.files(table);
        let schema = files[0].metadata().file_metadata().schema_descr();
        let found = schema.columns().iter().map(|column| {
            let kind = match column.physical_type() {
                Physical::BYTE_ARRAY if column.max_rep_level() == 1 => "List(String)",
                Physical::BYTE_ARRAY => "String",
                Physical::INT32 => "Int32",
                Physical::INT64 => "Int64",
                Physical::BOOLEAN => "Boolean",
                other => panic!("{other}"),
            };
            let is_nullable =
                column.self_type().get_basic_info().repetition() == Repetition::OPTIONAL;
            format!("{}` {kind}{}", column.path().parts()[0], if is_nullable { "?" } else { "" })
        });
        assert_eq!(found.collect::<Vec<_>>(), described, "{table}");
        assert_eq!(tables.label(table, "ptprof.format_version").as_deref(), Some("1"));
    }
}

#[test]
fn tables_agree_across_threads_fork_and_exec() {
    let scratch = record("threads_fork_exec.c", &[]);
    let tables = Tables::write(&scratch, "tables", &["--strict"]);
    rules::check(&tables);
    for (name, calls) in
        [("in_main", 100), ("in_thread", 600), ("in_child", 300), ("after_exec", 400)]
    {
        assert_eq!(tables.function(name).int("calls"), calls, "{name}");
    }
    assert_eq!(tables.rows("threads").len(), 5);
    let recording = &tables.rows("recording")[0];
    assert!(recording.is("is_complete") && tables.label("flow", "ptprof.incomplete").is_none());
    let is_software = recording.text("backend") == "software";
    assert_eq!(recording.is("is_time_stretched"), is_software);
    assert_eq!(tables.label("times", "ptprof.time").is_some(), is_software);
    assert!(!tables.rows("times").is_empty());
}

#[test]
fn calls_show_recursion_and_a_handler_that_never_returns() {
    let scratch = record("deep_and_wide.c", &["50", "2", "10"]);
    let tables = Tables::write(&scratch, "tables", &["--strict"]);
    rules::check(&tables);
    let calls = tables.rows("calls");
    let calls_of = |function: &Row| -> Vec<_> {
        calls.iter().filter(|row| row.int("function_id") == function.int("function_id")).collect()
    };

    let descend = tables.function("descend");
    let nested = calls_of(&descend);
    let outermost = nested[49];
    for (row, levels) in nested.iter().rev().zip(0..) {
        assert_eq!(row.int("depth"), outermost.int("depth") + levels);
        assert_eq!((row.is("is_recursive"), row.is("is_complete")), (levels > 0, true));
        assert!(row.int("start_ns") <= row.int("end_ns"));
    }
    assert_eq!(outermost.int("caller_id"), tables.function("deep").int("function_id"));
    assert_eq!(
        outermost.int("end_clock") - outermost.int("start_clock"),
        descend.int("inclusive_instructions")
    );

    let [handler] = calls_of(&tables.function("on_fault"))[..] else { panic!("not one call") };
    let edge = &tables.by("call_edges", &["call_edge_id"])[&handler.key(&["call_edge_id"])];
    assert_eq!((edge.text("kind"), edge.optional("return_address")), ("signal", None));
    assert!(edge.text("call_site").starts_with("main+0x"), "{edge:?}");
    let exits = tables.rows("exits");
    assert!(
        exits
            .iter()
            .any(|row| row.text("kind") == "interrupted"
                && row.text("location").starts_with("main+"))
    );
    assert!(calls.iter().filter(|row| row.int("depth") == 0).all(|row| !row.is("is_complete")));
}

#[test]
fn instructions_have_text_lines_and_inline_frames() {
    let scratch = record("rare_slow_call.c", &["2000"]);
    let tables = Tables::write(&scratch, "tables", &[]);
    let handle = tables.function("handle");
    assert!(handle.text("file").ends_with("/rare_slow_call.c"));
    assert_eq!((handle.int("line"), handle.text("symbol")), (17, "handle"));

    let mut code = tables.rows("instructions");
    code.retain(|row| row.int("function_id") == handle.int("function_id"));
    for row in &code {
        let is_conditional =
            row.text("text").starts_with('j') && !row.text("text").starts_with("jmp");
        assert_eq!(row.optional("taken").is_some(), is_conditional, "{row:?}");
    }
    let call = code.iter().find(|row| row.text("text") == "call rebuild+0x0").unwrap();
    assert_eq!((call.int("line"), call.int("executions")), (19, 2));
    let test =
        code.iter().find(|row| row.int("line") == 18 && row.optional("taken").is_some()).unwrap();
    assert!([2, 1998].contains(&test.int("taken")), "{test:?}");

    let frames = tables.by("inline_frames", &["object_id", "address", "depth"]);
    let inlined = code.iter().find(|row| row.int("line") == 14).unwrap();
    let levels =
        [0, 1].map(|depth| &frames[&vec![inlined.int("object_id"), inlined.int("address"), depth]]);
    assert_eq!(
        levels.map(|row| (row.text("function"), row.int("line"))),
        [("handle", 22), ("mix", 14)]
    );
}

#[test]
fn flow_and_exit_paths_give_the_instruction_trace() {
    let scratch = record("rare_slow_call.c", &["1000"]);
    let tables = Tables::write(&scratch, "tables", &[]);
    let biases: HashMap<_, _> =
        tables.rows("mappings").iter().map(|row| (row.int("object_id"), row.int("bias"))).collect();
    let mut code: HashMap<i64, Vec<i64>> = HashMap::new();
    for row in tables.rows("instructions") {
        code.entry(row.int("basic_block_id"))
            .or_default()
            .push(row.int("address") + biases[&row.int("object_id")]);
    }
    let mut paths: HashMap<_, Vec<_>> = HashMap::new();
    for row in tables.rows("exit_paths") {
        paths.entry(row.key(&["block_id", "exit"])).or_default().push(row);
    }

    let (mut addresses, mut steps) = (Vec::new(), Vec::new());
    for run in tables.rows("flow") {
        for step in &paths[&run.key(&["block_id", "exit"])] {
            assert_eq!(run.int("clock") + step.int("clock_offset"), addresses.len() as i64);
            addresses.extend_from_slice(&code[&step.int("basic_block_id")]);
            steps.push(step.int("basic_block_id"));
        }
    }
    let trace = scratch.ptprof(&["trace", "--instructions"]).success().stdout;
    let words = trace
        .lines()
        .filter(|line| !line.starts_with('#'))
        .filter_map(|line| line.split_whitespace().next());
    let traced: Vec<_> =
        words.map(|word| i64::from_str_radix(word.trim_start_matches("0x"), 16).unwrap()).collect();
    assert!(addresses == traced, "{} instructions against {}", addresses.len(), traced.len());

    let mut edges = BTreeMap::new();
    steps.windows(2).for_each(|pair| *edges.entry(pair.to_vec()).or_default() += 1);
    assert_eq!(sums(&tables.rows("edges"), &["from_id", "to_id"], |row| row.int("count")), edges);
}

#[test]
fn a_long_flow_is_small_skippable_and_the_same_for_any_jobs() {
    let scratch = record("deep_and_wide.c", &["300000", "600", "5000"]);
    let tables = Tables::write(&scratch, "one", &["--jobs", "1"]);
    let contents = tables.contents();
    for jobs in ["2", "5"] {
        assert!(
            Tables::write(&scratch, jobs, &["--jobs", jobs]).contents() == contents,
            "--jobs {jobs}"
        );
    }

    let files = tables.files("flow");
    let groups: Vec<_> = files.iter().flat_map(|file| file.metadata().row_groups()).collect();
    let rows: i64 = groups.iter().map(|group| group.num_rows()).sum();
    assert_eq!(rows, tables.rows("blocks").iter().map(|row| row.int("executions")).sum::<i64>());
    let bytes =
        contents.iter().filter(|(name, _)| name.starts_with("flow/")).map(|(_, bytes)| bytes.len());
    assert!(bytes.sum::<usize>() as i64 <= 2 * rows);

    let bounds = |group: &RowGroupMetaData| match [0, 1].map(|at| group.column(at).statistics()) {
        [Some(Statistics::Int32(threads)), Some(Statistics::Int64(clocks))] => (
            *threads.min_opt().unwrap()..=*threads.max_opt().unwrap(),
            *clocks.min_opt().unwrap()..=*clocks.max_opt().unwrap(),
        ),
        other => panic!("{other:?}"),
    };
    assert!(files.len() > 1, "so many threads should fill more than one part");
    let mut reached = HashMap::new();
    for (threads, clocks) in groups.iter().map(|group| bounds(group)) {
        if threads.start() == threads.end() {
            assert!(reached.insert(*threads.start(), *clocks.end()) < Some(*clocks.start()));
        }
    }
    let needed = groups.iter().filter(|group| {
        let (threads, clocks) = bounds(group);
        threads.contains(&300) && clocks.contains(&50_000)
    });
    let needed: i64 = needed.map(|group| group.num_rows()).sum();
    assert!(0 < needed && needed < rows / 10, "{needed} of {rows} rows");
}

/// Each table whose rows have ids, with the columns that say what an id stands for.
const IDENTITIES: [(&str, &[&str]); 5] = [
    ("functions", &["function_id", "object_id", "address"]),
    ("basic_blocks", &["basic_block_id", "function_id", "address", "instructions"]),
    ("blocks", &["block_id", "function_id", "address"]),
    ("exits", &["block_id", "exit", "address", "instructions"]),
    ("call_edges", &["call_edge_id", "caller_id", "callee_id", "call_address"]),
];

#[test]
fn a_narrow_scope_keeps_ids_and_clocks() {
    let scratch = record("threads_fork_exec.c", &[]);
    let whole = Tables::write(&scratch, "whole", &[]);
    let threads = whole.rows("threads");
    let child = threads.iter().find(|row| row.int("pid") != threads[0].int("pid")).unwrap();
    let (tid, pid) = (threads[1].int("tid").to_string(), child.int("pid").to_string());

    for scope in [["--thread", &tid], ["--process", &pid], ["--within", "repeat"]] {
        let narrow = Tables::write(&scratch, "narrow", &scope);
        rules::check(&narrow);
        assert!(narrow.rows("recording")[0].text("filters").contains(scope[1]));
        let sequences = [
            ("flow", &["thread_id", "clock", "block_id", "exit"][..]),
            ("calls", &["thread_id", "function_id", "start_clock", "end_clock"]),
        ];
        for (table, columns) in IDENTITIES.into_iter().chain(sequences) {
            let [all, some] =
                [&whole, &narrow].map(|tables| sums(&tables.rows(table), columns, |_| 1));
            assert!(!some.is_empty() && some.len() < all.len(), "{table} under {scope:?}");
            assert!(some.keys().all(|key| all.contains_key(key)), "{table} under {scope:?}");
        }
    }
}

#[test]
fn load_addresses_do_not_change_ids() {
    let scratch = Scratch::new();
    // Without a dynamic loader, whose paths depend on the addresses.
    let program = scratch.compile("bare_calls.c", &["-nostdlib", "-static-pie", "-fPIE"]);
    let [first, second] = ["first", "second"].map(|folder| {
        scratch.ptprof(&["record", &program]).success();
        Tables::write(&scratch, folder, &[])
    });
    let biases = |tables: &Tables| sums(&tables.rows("mappings"), &["bias"], |_| 1);
    assert_ne!(biases(&first), biases(&second), "addresses are not randomised");
    for (table, _) in IDENTITIES {
        assert_eq!(first.rows(table), second.rows(table), "{table}");
    }
    assert_eq!(first.rows("flow"), second.rows("flow"));
}

#[test]
fn a_table_alone_is_the_same_as_among_all() {
    let scratch = record("deep_and_wide.c", &["5", "1", "5"]);
    let all = Tables::write(&scratch, "all", &[]);
    let contents = all.contents();
    for name in all.names() {
        let alone =
            Tables::write(&scratch, "alone", &["--tables", name.trim_end_matches(".parquet")]);
        assert_eq!(alone.names(), [name.as_str()]);
        assert!(alone.contents().iter().all(|(file, bytes)| contents[file] == *bytes), "{name}");
    }
}

#[test]
fn from_and_to_keep_the_rows_that_overlap() {
    let scratch = record("rare_slow_call.c", &["1000"]);
    let whole = Tables::write(&scratch, "whole", &[]);
    let (flow, calls, times) = (whole.rows("flow"), whole.rows("calls"), whole.rows("times"));
    let exits = whole.by("exits", &["block_id", "exit"]);
    let run_end =
        |row: &Row| row.int("clock") + exits[&row.key(&["block_id", "exit"])].int("instructions");
    let edge = flow[5000].int("clock");

    for (from, to) in
        [(0, 1), (edge, flow[5512].int("clock")), (edge + 1, edge + 30_000), (1 << 40, 1 << 41)]
    {
        let range =
            ["--tables", "flow,calls,times", "--from", &from.to_string(), "--to", &to.to_string()];
        let part = Tables::write(&scratch, "part", &range);
        let overlapping = |rows: &[Row], start, end: &dyn Fn(&Row) -> i64| -> Vec<Row> {
            rows.iter().filter(|row| row.int(start) < to && from < end(row)).cloned().collect()
        };
        assert_eq!(part.rows("flow"), overlapping(&flow, "clock", &run_end));
        assert_eq!(
            part.rows("calls"),
            overlapping(&calls, "start_clock", &|row| row.int("end_clock"))
        );
        assert_eq!(part.rows("times"), overlapping(&times, "clock", &|row| row.int("clock") + 1));
    }
}

#[test]
fn ptwrites_and_gaps_have_their_clocks() {
    let scratch = Scratch::new();
    // nop; ptwrite rax; jmp rax
    fs::write(scratch.path("code"), [0x90, 0xf3, 0x48, 0x0f, 0xae, 0xe0, 0xff, 0xe0]).unwrap();
    let with_address = |header: u8, address: u64| [&[header], &address.to_le_bytes()[..6]].concat();
    let (tip, tip_pge) = (0x6d, 0x71);
    let ptw = |value: i64| [&[0x02, 0x32], &value.to_le_bytes()[..]].concat();
    let (psb, psb_end, mode_64) = ([0x02, 0x82].repeat(8), vec![0x02, 0x23], vec![0x99, 0x01]);
    let start = [psb, psb_end, mode_64, with_address(tip_pge, 0x1000)];
    let rounds = [ptw(7), with_address(tip, 0x1000), ptw(-2), with_address(tip, 0x9000)];
    fs::write(
        scratch.path("packets"),
        [&start[..], &rounds, &[with_address(tip, 0x9100)]].concat().concat(),
    )
    .unwrap();
    scratch.ptprof(&["import", "--pt", "packets", "--raw", "code:0x1000"]).success();

    let warning = scratch.ptprof(&["report", "--parquet"]).success().stderr;
    assert!(warning.contains("1 gap"), "{warning}");
    let tables = Tables(scratch.path("ptprof.tables"));
    rules::check(&tables);
    let written: Vec<_> =
        tables.rows("ptwrites").iter().map(|row| row.key(&["clock", "value"])).collect();
    assert_eq!(written, [[1, 7], [4, -2]]);
    let [gap] = &tables.rows("gaps")[..] else { panic!("not one gap") };
    assert_eq!(
        (gap.int("clock"), gap.optional("time_ns"), gap.text("location")),
        (6, None, "0x9000")
    );
    assert!(!tables.rows("recording")[0].is("is_complete"));
    assert!(tables.label("edges", "ptprof.incomplete").unwrap().contains(gap.text("reason")));
    assert!(tables.rows("calls").iter().all(|row| row.optional("start_ns").is_none()));

    let before = tables.contents();
    scratch
        .ptprof(&["report", "--parquet", "--tables", "edges", "--strict"])
        .fails(1, "incomplete");
    assert!(tables.contents() == before);
}
