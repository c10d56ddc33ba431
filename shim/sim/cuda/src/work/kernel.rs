//! A kernel, as it was launched.

use std::ffi::CString;
use std::sync::Arc;

use super::Behaviour;
use crate::handle::Handle;

/// Never freed, since CUPTI's records point to the name.
pub struct Function {
    pub name: CString,
    pub name_as_json: String,
    /// Whether its first parameter is 64 bits wide, and so may be its duration.
    pub takes_duration: bool,
    /// Whether its second parameter is `simulated_behaviour`.
    pub takes_behaviour: bool,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Shape {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
}

#[derive(Clone)]
pub struct Kernel {
    pub handle: Handle,
    pub function: &'static Function,
    pub shape: Shape,
    pub duration_ns: u64,
    pub behaviour: Option<Arc<Behaviour>>,
}
