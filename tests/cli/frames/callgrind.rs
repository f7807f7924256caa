//! Call counts of real programs, against Callgrind's.

use std::collections::{BTreeMap, HashMap};

use crate::support::{PTPROF, Run, Scratch};

/// How often each instruction in `object` made a call or tail call, from a Callgrind file whose
/// positions are `instr line`.
fn calls_from(object: &str, file: &str) -> BTreeMap<u64, u64> {
    let mut objects = HashMap::new();
    let mut is_wanted = |name: &str| {
        let (id, path) = name.split_once(' ').unwrap_or((name, ""));
        *objects.entry(id.to_owned()).or_insert(path.contains(object))
    };
    let position = |last: u64, word: &str| match word.strip_prefix("0x") {
        Some(hex) => u64::from_str_radix(hex, 16).unwrap(),
        None if word == "*" => last,
        None => last.wrapping_add_signed(word.parse().unwrap()),
    };
    let mut calls = BTreeMap::new();
    let (mut address, mut is_inside, mut call) = (0, false, None);
    for line in file.lines() {
        let mut words = line.split(['=', ' ']);
        match words.next().unwrap() {
            "ob" => is_inside = is_wanted(&line[3..]),
            "cob" => _ = is_wanted(&line[4..]),
            "calls" if is_inside => call = words.next().map(|count| count.parse::<u64>().unwrap()),
            word if word.starts_with(['0', '+', '-', '*']) => {
                address = position(address, word);
                if let Some(count) = call.take() {
                    *calls.entry(address).or_default() += count;
                }
            }
            _ => {}
        }
    }
    calls
}

fn compare(object: &str, command: &[&str]) {
    let scratch = Scratch::new();
    let numbers = (0..20_000u64).map(|number| format!("{}\n", number * 7919 % 10_007));
    std::fs::write(scratch.path("input"), numbers.collect::<String>()).unwrap();
    let run = |tool: &str, options: &[&str]| {
        Run::of(scratch.command(tool).env("LC_ALL", "C").args(options).args(command)).success()
    };
    run("valgrind", &["--tool=callgrind", "--dump-instr=yes", "--callgrind-out-file=theirs"]);
    run(PTPROF, &["record", "--backend", "software", "--"]);
    scratch.ptprof(&["report", "--callgrind", "-o", "ours"]).success();
    let read = |name| std::fs::read_to_string(scratch.path(name)).unwrap();
    let mut theirs = calls_from(object, &read("theirs"));
    let mut ours = calls_from(object, &read("ours"));
    assert!(theirs.len() > 40, "{object}: {theirs:x?}");

    // Callgrind knows a function only by its symbol, so it misses tail calls to the others.
    let paths = read("ours");
    let path = paths.lines().find(|line| line.contains("ob=") && line.contains(object)).unwrap();
    let bytes = std::fs::read(path.split_once(' ').unwrap().1).unwrap();
    // In these files an address is also an offset.
    let is_jump = |site: u64| match bytes[site as usize..] {
        [0xe9 | 0xeb, ..] => true,
        [0xff, operands, ..] | [0x41, 0xff, operands, ..] => operands >> 3 & 7 == 4,
        _ => false,
    };
    ours.retain(|site, _| theirs.contains_key(site) || !is_jump(*site));
    // To Callgrind, a short jump back to the function's own entry is a call.
    let loops = |site: u64| matches!(bytes[site as usize..], [0xeb, 0x80..=0xff, ..]);
    theirs.retain(|site, _| ours.contains_key(site) || !loops(*site));
    let sites = ours.keys().chain(theirs.keys());
    let counts = sites.map(|site| (site, ours.get(site), theirs.get(site)));
    let differences: Vec<_> = counts.filter(|(_, ours, theirs)| ours != theirs).collect();
    println!("{object}: {} calls from {} sites", theirs.values().sum::<u64>(), theirs.len());
    assert!(differences.is_empty(), "{object}: {differences:x?}");
}

#[test]
#[ignore = "needs valgrind, sqlite3 and xz"]
fn call_counts_equal_callgrinds() {
    compare("bin/sort", &["sort", "--parallel=1", "-S10M", "-n", "input"]);
    compare("bin/sed", &["sed", "s/1.2/x/", "input"]);
    compare("liblzma", &["xz", "-T1", "-c", "input"]);
    let query = "create table t(n); with recursive c(n) as (select 1 union all select n + 1 from c \
                 where n < 3000) insert into t select n * 7919 % 1009 from c; \
                 select n % 7, count(distinct n) from t group by 1 order by 2";
    compare("libsqlite3", &["sqlite3", ":memory:", query]);
}
