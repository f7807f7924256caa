//! `report --parquet`: the tables.

use std::path::Path;

use anyhow::{Context, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use ptprof_analysis::Analysis;
use ptprof_analysis::output::parquet::{self, Folder, Table};

use super::reading::ReadOptions;
use crate::output_file::is_stdout;
use crate::terminal;

const DEFAULT_FOLDER: &str = "ptprof.tables";

#[derive(clap::Args)]
pub struct TableOptions {
    /// Write a folder of Parquet tables, for polars, pandas, DuckDB and Spark [default: ptprof.tables]
    #[arg(long, group = "format")]
    pub parquet: bool,

    /// With --parquet, write only these tables
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = table_parser(), requires = "parquet")]
    tables: Vec<Table>,

    /// With --parquet, begin flow, calls, times and ptwrites at this clock of each thread
    #[arg(long, value_name = "CLOCK", requires = "parquet")]
    from: Option<u64>,

    /// With --parquet, end them before this clock
    #[arg(long, value_name = "CLOCK", requires = "parquet")]
    to: Option<u64>,
}

fn table_parser() -> impl TypedValueParser<Value = Table> {
    PossibleValuesParser::new(Table::ALL.map(Table::name)).map(|name| {
        Table::ALL.into_iter().find(|table| table.name() == name).expect("it is a possible value")
    })
}

impl TableOptions {
    pub fn write(
        &self,
        analysis: &Analysis<'_>,
        read: &ReadOptions,
        output: Option<&Path>,
    ) -> anyhow::Result<()> {
        let path = output.unwrap_or(Path::new(DEFAULT_FOLDER));
        ensure!(!is_stdout(path), "--parquet writes several files; give -o a folder");
        let clocks = self.from.unwrap_or(0)..self.to.unwrap_or(u64::MAX);
        ensure!(
            !clocks.is_empty(),
            "the range of clocks is empty; --to must be greater than --from"
        );
        let tables = if self.tables.is_empty() { &Table::ALL } else { &self.tables[..] };

        let context = || format!("cannot write {}", path.display());
        let folder = Folder::open(path, tables).with_context(context)?;
        let profile = read.profile(analysis, &parquet::profile_options(analysis, tables))?;
        parquet::write(analysis, &profile, clocks, folder).with_context(context)?;
        terminal::say(format_args!("wrote {}", path.display()));
        Ok(())
    }
}
