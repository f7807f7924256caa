//! Decodes Intel Processor Trace recordings into the exact flow of blocks.
