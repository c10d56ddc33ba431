//! The calling thread's capabilities, as masks of bits.

use std::io;

use rustix::thread::{self, CapabilitySet, CapabilitySets};

const SYS_ADMIN: u64 = CapabilitySet::SYS_ADMIN.bits();
pub const PERFMON: u64 = CapabilitySet::PERFMON.bits();
pub const BPF: u64 = CapabilitySet::BPF.bits();
/// What loading the probes takes.
pub const TRACING: u64 = BPF | PERFMON;

/// The fewest of `held` that can load the probes.
pub(crate) fn for_tracing(held: u64) -> Option<u64> {
    [TRACING, SYS_ADMIN].into_iter().find(|enough| held & enough == *enough)
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Capabilities {
    pub effective: u64,
    pub permitted: u64,
    pub inheritable: u64,
}

impl Capabilities {
    pub fn current() -> io::Result<Self> {
        let CapabilitySets { effective, permitted, inheritable } = thread::capabilities(None)?;
        Ok(Self { effective: effective.bits(), permitted: permitted.bits(), inheritable: inheritable.bits() })
    }

    /// Those that every program started from here gets.
    pub fn ambient() -> u64 {
        let is_set = |&one: &u64| thread::capability_is_in_ambient_set(CapabilitySet::from_bits_retain(one));
        (0..64).map(|bit| 1 << bit).filter(|one| is_set(one) == Ok(true)).sum()
    }

    /// `held` are in effect, and nothing is handed on.
    pub(crate) fn only(held: u64) -> Self {
        Self { effective: held, permitted: held, inheritable: 0 }
    }

    pub fn allow_tracing(self) -> bool {
        for_tracing(self.permitted).is_some()
    }

    /// What is not both permitted and inheritable leaves the ambient set too.
    pub fn apply(self) -> io::Result<()> {
        let [effective, permitted, inheritable] =
            [self.effective, self.permitted, self.inheritable].map(CapabilitySet::from_bits_retain);
        Ok(thread::set_capabilities(None, CapabilitySets { effective, permitted, inheritable })?)
    }
}
