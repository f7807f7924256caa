//! Finds out what this machine can record, by trying.

use crate::error::During;
use crate::options::Output;
use crate::{hardware, software};

/// The result of one check.
#[derive(Clone, Debug)]
pub struct Finding {
    /// What was checked.
    pub topic: &'static str,
    /// Whether it works.
    pub is_working: bool,
    /// What was found.
    pub detail: String,
    /// What to do about it.
    pub fix: Option<String>,
}

impl Finding {
    pub(crate) fn works(topic: &'static str, detail: impl Into<String>) -> Self {
        Finding { topic, is_working: true, detail: detail.into(), fix: None }
    }

    pub(crate) fn failed(topic: &'static str, detail: String, fix: Option<String>) -> Self {
        Finding { topic, is_working: false, detail, fix }
    }
}

/// What this machine can record.
#[derive(Clone, Debug)]
pub struct Diagnosis {
    /// Whether Intel PT can be used, and if so how well each of its options works.
    pub hardware: Vec<Finding>,
    /// Whether the software recorder works.
    pub software: Finding,
}

/// Opens Intel PT events and records `true` in software.
pub fn diagnose() -> Diagnosis {
    const TOPIC: &str = "software";
    let folder = tempfile::tempdir().or_else(|_| tempfile::tempdir_in("."));
    let trial = folder.during("create a temporary folder").and_then(|folder| {
        software::record(
            &["true".into()],
            &Output::new(folder.path().join("trial")),
            Default::default(),
            &|_| {},
        )
    });
    let software = match trial {
        Ok(outcome) if outcome.status == 0 => Finding::works(TOPIC, "recorded `true`"),
        Ok(outcome) => {
            Finding::failed(TOPIC, format!("`true` exited with {}", outcome.status), None)
        }
        Err(error) => Finding::failed(TOPIC, error.to_string(), None),
    };
    Diagnosis { hardware: hardware::examine(), software }
}
