//! What the kernel says of a process, and how much CPU time and disk space watching it may take.

mod budget;
mod clocks;
mod fields;
mod memory;
mod reserve;
mod stat;

pub use budget::{Budget, Load};
pub use clocks::{Lap, Stopwatch, cpu_time_of, thread_cpu_time};
pub use fields::field;
pub use memory::{kilobytes_in, return_large_blocks_when_freed, spare_memory};
pub use reserve::Reserve;
pub use stat::Stat;
