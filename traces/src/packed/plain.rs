//! Converts between the plain timeline and the packed one.

use crate::{packed, timeline};

/// The plain type's fields are named in full both ways, so that one which is added there cannot be forgotten.
macro_rules! twins {
    ($name:ident { $($same:ident),* } lists { $($list:ident),* } $(and $rest:expr)?) => {
        impl From<timeline::$name> for packed::$name {
            fn from(plain: timeline::$name) -> Self {
                let timeline::$name { $($same,)* $($list),* } = plain;
                Self { $($same,)* $($list: $list.into_iter().map(Into::into).collect(),)* $(..$rest)? }
            }
        }

        impl From<packed::$name> for timeline::$name {
            fn from(packed: packed::$name) -> Self {
                let packed::$name { $($same,)* $($list,)* .. } = packed;
                Self { $($same,)* $($list: $list.into_iter().map(Into::into).collect()),* }
            }
        }
    };
}

twins!(
    Timeline { origin, sources, warnings, names, stacks, processes, telemetry, gpu_users }
    lists { threads, devices } and Self::default()
);
twins!(Thread { process, tid, name, spans, states, stacks, stacks_sampled, gaps } lists { calls });
twins!(Device { process, ordinal, name, uuid, multiprocessors, compute_capability, memory_bytes, gaps, resident, timing_stopped } lists { ops });
