//! What a launch may not do once its thread is under way.

use crate::rig::{Rig, all, source, utf8};
use stepscope_testkit::repository;
use stepscope_wire::GpuTiming;

/// Enough to move the thread to a large ring, if nothing is drained.
const SETTLING: usize = 2000;
const WATCHED: usize = 50_000;

#[test]
fn a_launch_makes_no_system_call_and_allocates_nothing() {
    let rig = Rig::new();
    let driver = rig.library(&repository().join("xtask/jobs/instant_driver.c"), "libcuda.so.1", &[]);
    let flags = [&format!("-DSETTLING={SETTLING}"), &format!("-DWATCHED={WATCHED}"), utf8(&driver)];
    let program = rig.compile(&source("fast_path.c"), "program", &flags);
    for timing in [GpuTiming::Off, GpuTiming::Cupti] {
        let mut command = rig.sandbox.command(&program);
        let recorded = rig.record_and(command.env("STEPSCOPE_CUPTI", &driver), timing, |_, _| false);
        assert_eq!(recorded.stdout, "0 allocations");
        assert_eq!(all!(recorded, Call).len(), SETTLING + WATCHED);
    }
}
