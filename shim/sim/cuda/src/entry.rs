//! What every exported function does on the way in and out.

use std::ffi::{CStr, c_char, c_void};
use std::sync::OnceLock;

use stepscope_sim_core::tool::{Entered, Table, Tool};

use crate::clock::{finished_pause, now, real_end, real_start};
use crate::error::{Result, given};

/// Exports functions and lists them in `ENTRIES`. Each is written as the CUDA version that brought its ABI,
/// its symbol, after a slash the symbol of its per-thread-stream form, its arguments and its body.
macro_rules! entries {
    ($call:ident; $($since:literal $name:ident $(/ $per_thread:ident)? ($($arguments:tt)*) $body:block)*) => {
        $(
            entries!(@export $call false $name ($($arguments)*) $body);
            entries!(@per_thread $call [$($per_thread)?] ($($arguments)*) $body);
        )*

        pub const ENTRIES: &[$crate::entry::Entry] = &[$($crate::entry::Entry {
            symbol: stringify!($name),
            since: $since,
            forms: &[$name as *const _ $(, $per_thread as *const _)?],
        }),*];
    };
    (@per_thread $call:ident [] $arguments:tt $body:block) => {};
    (@per_thread $call:ident [$name:ident] $arguments:tt $body:block) => {
        entries!(@export $call true $name $arguments $body);
    };
    (
        @export $call:ident $per_thread:literal $name:ident ($($argument:ident: $type:ty),* $(,)?) $body:block
    ) => {
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> u32 {
            let callback = const { stepscope_sim_core::callbacks::id(stringify!($name)) };
            $crate::entry::run(callback, $per_thread, |#[allow(unused_variables)] $call| $body)
        }
    };
}

/// One ABI of one function.
pub struct Entry {
    pub symbol: &'static str,
    pub since: i32,
    /// Its address, then that of its per-thread-stream form if it has one.
    pub forms: &'static [*const c_void],
}

/// The call in progress.
#[derive(Clone, Copy)]
pub struct Call {
    /// Whether the null stream is the thread's own.
    pub per_thread: bool,
    pub correlation: u32,
}

static TOOL: OnceLock<&'static Tool> = OnceLock::new();

pub static TOOL_TABLE: Table = Table { attach, now, real_start, real_end, finished_pause };

extern "C" fn attach(tool: &'static Tool) {
    let _ = TOOL.set(tool);
}

/// The id of [`RUNTIME_TABLE`].
pub const RUNTIME_TABLE_ID: [u8; 16] = *b"stepscope-cudart";

/// With these a stand-in runtime brackets each of its calls that queues work, so that CUPTI can record it.
pub static RUNTIME_TABLE: [extern "C" fn(u32); 2] = [enter_runtime, exit_runtime];

extern "C" fn enter_runtime(callback: u32) {
    tool().inspect(|tool| (tool.enter_runtime)(callback));
}

extern "C" fn exit_runtime(result: u32) {
    tool().inspect(|tool| (tool.exit_runtime)(result));
}

pub fn tool() -> Option<&'static Tool> {
    TOOL.get().copied()
}

#[inline]
pub fn run(callback: u32, per_thread: bool, body: impl FnOnce(Call) -> Result) -> u32 {
    let tool = tool();
    let entered = tool.map_or_else(Entered::default, |tool| (tool.enter)(callback));
    let code =
        body(Call { per_thread, correlation: entered.correlation }).map_or_else(|error| error.0, |()| 0);
    if let Some(tool) = tool {
        (tool.exit)(callback, entered, code);
    }
    code
}

/// A caller's string. Only callers in C make one.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Text(*const c_char);

impl Text {
    pub fn get(&self) -> Result<&CStr> {
        // SAFETY: the caller in C gave a terminated string.
        given((!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }))
    }
}
