//! The TSC clock, held against the kernel's.

use std::time::{Duration, Instant};
use stepscope_wire::{Reader, Settings, TscClock, now};

#[test]
fn it_stays_between_true_readings() {
    let mut reader = Reader::create(Settings::default()).unwrap();
    let (clock, started) = (TscClock::new(), Instant::now());
    while started.elapsed() < Duration::from_millis(300) {
        reader.drain(|_, _| {});
        for _ in 0..5000 {
            let (before, quick, after) = (now(), clock.now(reader.shared_memory()), now());
            assert!(before <= quick + 1000 && quick <= after + 1000, "{quick} is not in {before}..{after}");
        }
    }
}
