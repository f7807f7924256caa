//! What must hold between the tables of any report that has them all.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::reader::{Row, Tables, sums};

pub fn check(tables: &Tables) {
    totals_agree(tables);
    joins_hold(tables);
    sequences_agree_with_counts(tables);
}

fn totals_agree(tables: &Tables) {
    let total = tables.rows("recording")[0].int("instructions");
    assert!(total > 0);
    let ways: [(&str, &[&str]); 5] = [
        ("threads", &["instructions"]),
        ("functions", &["self_instructions"]),
        ("instructions", &["executions"]),
        ("basic_blocks", &["instructions", "executions"]),
        ("exits", &["instructions", "count"]),
    ];
    for (table, factors) in ways {
        let sum: i64 =
            tables.rows(table).iter().map(|row| row.key(factors).iter().product::<i64>()).sum();
        assert_eq!(sum, total, "by {table}");
    }
}

fn joins_hold(tables: &Tables) {
    // A key, then the other tables that hold it under the same name.
    let references: [(&str, &[&str], &[&str]); 8] = [
        ("threads", &["thread_id"], &["flow", "calls", "times", "gaps", "ptwrites"]),
        (
            "objects",
            &["object_id"],
            &["mappings", "functions", "instructions", "blocks", "call_edges"],
        ),
        (
            "functions",
            &["function_id"],
            &["instructions", "basic_blocks", "blocks", "calls", "xray_sleds"],
        ),
        ("instructions", &["object_id", "address"], &["inline_frames", "basic_blocks", "blocks"]),
        ("basic_blocks", &["basic_block_id"], &["instructions", "exit_paths"]),
        ("blocks", &["block_id"], &["exits"]),
        ("exits", &["block_id", "exit"], &["exit_paths"]),
        ("call_edges", &["call_edge_id"], &["calls"]),
    ];
    let renamed: [(&str, &[&str], &str, &[&str]); 5] = [
        ("basic_blocks", &["basic_block_id"], "edges", &["from_id"]),
        ("basic_blocks", &["basic_block_id"], "edges", &["to_id"]),
        ("functions", &["function_id"], "call_edges", &["caller_id"]),
        ("functions", &["function_id"], "call_edges", &["callee_id"]),
        ("functions", &["function_id"], "calls", &["caller_id"]),
    ];
    let same = references
        .iter()
        .flat_map(|&(owner, key, users)| users.iter().map(move |&user| (owner, key, user, key)));
    let mut read = HashMap::new();
    for (owner, key, user, columns) in same.chain(renamed) {
        let known: HashSet<_> = tables.by(owner, key).into_keys().collect();
        let rows: &Vec<Row> = read.entry(user).or_insert_with(|| tables.rows(user));
        for row in rows.iter().filter(|row| row.optional(columns[0]).is_some()) {
            assert!(known.contains(&row.key(columns)), "{owner} lacks what {user} names: {row:?}");
        }
    }
}

fn sequences_agree_with_counts(tables: &Tables) {
    let counts =
        |table, key: &[&str], column| sums(&tables.rows(table), key, |row| row.int(column));
    let (flow, exit) = (tables.rows("flow"), ["block_id", "exit"]);
    let exits = tables.by("exits", &exit);
    let of_exit = |row: &Row, column| exits[&row.key(&exit)].int(column);
    assert_eq!(sums(&flow, &exit, |_| 1), counts("exits", &exit, "count"));
    assert_eq!(sums(&flow, &["block_id"], |_| 1), counts("blocks", &["block_id"], "executions"));
    assert_eq!(
        sums(&flow, &["thread_id"], |row| of_exit(row, "instructions")),
        counts("threads", &["thread_id"], "instructions")
    );
    assert_eq!(
        sums(&tables.rows("exit_paths"), &["basic_block_id"], |row| of_exit(row, "count")),
        counts("basic_blocks", &["basic_block_id"], "executions")
    );

    let mut calls = tables.rows("calls");
    assert_rises(&flow, "clock");
    assert_rises(&calls, "end_clock");
    assert_rises(&tables.rows("times"), "clock");
    assert_rises(&tables.rows("times"), "time_ns");
    calls.retain(|row| row.optional("call_edge_id").is_some());
    assert_eq!(
        sums(&calls, &["call_edge_id", "caller_id", "function_id"], |_| 1),
        counts("call_edges", &["call_edge_id", "caller_id", "callee_id"], "count")
    );
}

fn assert_rises(rows: &[Row], column: &str) {
    let mut latest = BTreeMap::new();
    for row in rows {
        let before = latest.insert(row.int("thread_id"), row.int(column));
        assert!(before <= Some(row.int(column)), "{column} falls at {row:?}");
    }
}
