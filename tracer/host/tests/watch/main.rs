//! Each method against a subject that plants a behaviour and times it with its own stopwatch.

mod harness;
mod reasons;
mod settings;
mod tree;

/// One test for each setting named, in a module named after the check.
macro_rules! in_settings {
    ($check:ident: $($test:ident $setting:ident),+) => {
        mod $check {
            $(#[test]
            fn $test() {
                super::$check(stepscope_testkit::need!(crate::settings::Setting::$setting.enter()));
            })+
        }
    };
    ($check:ident) => {
        crate::in_settings!($check: ebpf Ebpf, perf Perf, proc Proc);
    };
}
use in_settings;
