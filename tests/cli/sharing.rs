//! A script of many processes, with and without their sharing what is learnt about their code.

use ptprof_analysis::output::callgrind;
use ptprof_analysis::symbols::{SymbolOptions, Symbols};
use ptprof_analysis::{Analysis, Cost, Frame, FrameObserver, Needs, Observer, ProfileOptions};
use ptprof_decoder::{OpenOptions, Recording, Step, Steps};

use crate::support::Scratch;

/// Counts distinct steps.
struct Learner(usize);

impl FrameObserver for Learner {}

impl Observer for Learner {
    type Memo = ();

    fn learn(&mut self, _: &Step<'_>, _: &Steps) {
        self.0 += 1;
    }

    fn step(&mut self, (): &mut (), _: &Frame, _: &Cost) {}
}

#[test]
fn processes_share_their_steps_and_give_the_same_profile() {
    let scratch = Scratch::new();
    let script = "for i in 1 2 3 4 5 6 7 8; do ls -l / | sort >/dev/null; done";
    scratch.ptprof(&["record", "--backend", "software", "sh", "-c", script]).success();
    let recording = Recording::open(&scratch.path("ptprof.data"), &OpenOptions::default()).unwrap();
    let symbols = Symbols::new(&recording, &SymbolOptions { symfs: None, debuginfod: None });

    let [(own, own_steps), (shared, shared_steps)] = [false, true].map(|shares_code| {
        let mut analysis = Analysis::new(&recording, &symbols);
        (analysis.jobs, analysis.shares_code) = (1.try_into().unwrap(), shares_code);
        let (profile, mut text) = (analysis.profile(&ProfileOptions::default()), Vec::new());
        assert!(profile.gaps.is_empty());
        callgrind::write(&analysis, &profile, &mut text).unwrap();
        (text, analysis.replay(&Needs::default(), || Learner(0))[0].0)
    });
    assert!(own == shared);
    assert!(own_steps > 4 * shared_steps, "{own_steps} steps, and {shared_steps} when shared");
}
