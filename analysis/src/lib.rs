//! Turns decoded Intel Processor Trace flow into profiles, tables and reports.

pub mod symbols;
