//! `report --parquet`: the tables.

use std::path::Path;

use anyhow::{Context, ensure};
use clap::ArgGroup;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use ptprof_analysis::Analysis;
use ptprof_analysis::output::parquet::{self, Folder, Table};

use super::reading::{ReadOptions, Window};
use crate::output_file::{cannot_write, is_stdout};
use crate::terminal;

pub const DEFAULT_FOLDER: &str = "ptprof.tables";

#[derive(clap::Args)]
// clap waives `requires` once another format is chosen, hence the conflicts.
#[command(group(
    ArgGroup::new("table_options")
        .args(["tables", "from", "to"])
        .multiple(true)
        .requires("parquet")
        .conflicts_with_all(["json", "callgrind", "flamegraph", "folded", "perfetto", "lcov"])
))]
pub struct TableOptions {
    /// Write a folder of Parquet tables, for polars, pandas, DuckDB and Spark [default: ptprof.tables]
    #[arg(long, group = "format")]
    pub parquet: bool,

    /// With --parquet, write only these tables
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = table_parser())]
    tables: Vec<Table>,

    #[command(flatten)]
    window: Window,
}

fn table_parser() -> impl TypedValueParser<Value = Table> {
    PossibleValuesParser::new(Table::ALL.map(Table::name)).map(|name| {
        Table::ALL.into_iter().find(|table| table.name() == name).expect("it is a possible value")
    })
}

impl TableOptions {
    /// Finds what would keep the tables from being written, before the work begins.
    pub fn check(&self, path: &Path) -> anyhow::Result<()> {
        ensure!(!is_stdout(path), "--parquet writes several files; give -o a folder");
        self.window.clocks()?;
        Folder::open(path, self.tables()).map(drop).with_context(|| cannot_write(path))
    }

    fn tables(&self) -> &[Table] {
        if self.tables.is_empty() { &Table::ALL } else { &self.tables }
    }

    pub fn write(
        &self,
        analysis: &Analysis<'_>,
        read: &ReadOptions,
        path: &Path,
    ) -> anyhow::Result<()> {
        let (clocks, tables) = (self.window.clocks()?, self.tables());
        let folder = Folder::open(path, tables).with_context(|| cannot_write(path))?;
        let profile = read.profile(analysis, &parquet::profile_options(analysis, tables))?;
        parquet::write(analysis, &profile, clocks, folder).with_context(|| cannot_write(path))?;
        terminal::say(format_args!("wrote {}", path.display()));
        Ok(())
    }
}
