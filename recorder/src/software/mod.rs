//! The software recorder.

use std::ffi::OsString;

use crate::{Error, Outcome, Output, Progress};

pub(crate) fn record(
    _command: &[OsString],
    _output: &Output,
    _progress: &(dyn Fn(Progress) + Sync),
) -> Result<Outcome, Error> {
    Err(Error::Refused("this build has no software recorder".into()))
}
