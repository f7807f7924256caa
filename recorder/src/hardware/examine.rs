//! What `doctor` says of Intel PT.

use super::kernel::KernelImage;
use super::pmu::{self, Pmu};
use super::problem::{self, Problem};
use super::tracer::{AMPLE_BUFFER, Settings, Tracer};
use crate::doctor::Finding;

/// Tries each thing that the hardware recorder needs, on this process. The first finding says
/// whether it works at all.
pub(crate) fn examine() -> Vec<Finding> {
    let open = |settings: &Settings| Tracer::open(settings, std::process::id());
    let basics = Pmu::discover().and_then(|pmu| {
        let (event_type, config) = (pmu.event_type, pmu.config(false)?);
        let settings = Settings { event_type, config, ..Settings::default() };
        Ok((open(&settings)?.buffer_size(), settings, pmu))
    });
    let failed =
        |topic, problem: Problem| Finding::failed(topic, problem.to_string(), problem.fix());
    let (buffer_size, settings, pmu) = match basics {
        Ok(basics) => basics,
        Err(problem) => return vec![failed("Intel PT", problem)],
    };
    let (family, model, _) = pmu::processor();
    let buffers = format!("{} KiB for each CPU", buffer_size >> 10);
    let with = |settings| open(&Settings { buffer_size: Some(0), ..settings }).map(drop);
    vec![
        Finding::works("Intel PT", format!("family {family}, model {model}")),
        if buffer_size >= AMPLE_BUFFER {
            Finding::works("buffers", buffers)
        } else {
            let fix = problem::raise_lock_limit(AMPLE_BUFFER >> 10);
            Finding::failed("buffers", format!("only {buffers}, which may overflow"), Some(fix))
        },
        match pmu.config(true).and_then(|config| with(Settings { config, ..settings.clone() })) {
            Ok(()) => Finding::works("--cycles", "supported"),
            Err(problem) => failed("--cycles", problem),
        },
        match pmu.filter_count() {
            0 => failed("--filter", Problem::Unsupported("--filter")),
            count => Finding::works("--filter", format!("{count} address ranges")),
        },
        match with(Settings { traces_kernel: true, ..settings }).map(|()| KernelImage::capture()) {
            Ok(Ok(_)) => Finding::works("--kernel", "allowed"),
            Ok(Err(error)) => Finding::failed("--kernel", error.to_string(), None),
            Err(problem) => failed("--kernel", problem),
        },
    ]
}
