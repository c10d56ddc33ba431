//! The ways in which NVIDIA's CUPTI is known to fail, each on request.

use std::ops::Range;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use stepscope_sim_core::tool::Placed;
use stepscope_sim_core::{machine, now};

use crate::settings::real_time;

/// How many buffers on the device CUPTI may have.
pub static POOL_LIMIT: AtomicUsize = AtomicUsize::new(250);

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    Dropped,
    /// Its times are zero.
    Untimed,
    /// Its times are on the wall clock, whichever the client asked for.
    WrongClock,
    /// It seems to start long before its launch.
    EarlyStart,
}

const FAULTS: [(&str, Fault); 4] = [
    ("STEPSCOPE_SIM_DROP", Fault::Dropped),
    ("STEPSCOPE_SIM_UNTIMED", Fault::Untimed),
    ("STEPSCOPE_SIM_WRONG_CLOCK", Fault::WrongClock),
    ("STEPSCOPE_SIM_EARLY_START", Fault::EarlyStart),
];
const EARLY_NS: u64 = 100_000_000;

impl Fault {
    /// What befalls the next record of device work.
    pub fn next(placed: &Placed) -> Option<Self> {
        static SEEN: AtomicU64 = AtomicU64::new(0);
        static PLANTED: LazyLock<[Range<u64>; 4]> =
            LazyLock::new(|| FAULTS.map(|(name, _)| records_in(name)));
        let index = SEEN.fetch_add(1, Relaxed);
        let planted =
            PLANTED.iter().position(|records| records.contains(&index)).map(|place| FAULTS[place].1);
        planted.or((placed.graph != 0 && finds_the_pool_full()).then_some(Self::Untimed))
    }

    /// `times` are the true start and end, on the client's clock.
    pub fn spoil(self, [start, end]: [u64; 2]) -> [u64; 2] {
        match self {
            Self::Dropped | Self::Untimed => [0, 0],
            Self::WrongClock => {
                let lead = real_time().wrapping_sub(now());
                [start, end].map(|time| time.wrapping_add(lead))
            }
            Self::EarlyStart => [start.wrapping_sub(EARLY_NS), end],
        }
    }
}

/// The nodes of graphs take room in the device's buffers that is never given back.
fn finds_the_pool_full() -> bool {
    static NODES: AtomicUsize = AtomicUsize::new(0);
    static IN_A_BUFFER: LazyLock<Option<usize>> =
        LazyLock::new(|| std::env::var("STEPSCOPE_SIM_POOL_LEAK").ok()?.parse().ok());
    IN_A_BUFFER
        .is_some_and(|room| NODES.fetch_add(1, Relaxed) >= room.saturating_mul(POOL_LIMIT.load(Relaxed)))
}

fn records_in(variable: &str) -> Range<u64> {
    let Ok(text) = std::env::var(variable) else { return 0..0 };
    let range = text.split_once("..").and_then(|(first, end)| Some(first.parse().ok()?..end.parse().ok()?));
    range.unwrap_or_else(|| {
        machine::report_error(&format!("{variable} is {text:?}, not a range such as 100..150"));
        0..0
    })
}
