//! `dlsym`: a hook for what it finds under one of our names, and nothing where it would find nothing.

use super::all_hooks;
use crate::cuda;
use crate::interpose::loader::{self, Object};
use crate::interpose::{Address, Hook};
use crate::process::c_bytes;
use crate::thread::guarded;
use std::ffi::{c_char, c_void};

/// The function that is to answer this look-up. For names that are not ours, it allocates nothing.
pub(super) unsafe extern "C" fn route(handle: *mut c_void, name: *const c_char, caller: Address) -> Address {
    // SAFETY: `dlsym` takes a C string.
    let name = unsafe { c_bytes(name) };
    let is_ours = (name.starts_with(b"cu") || name.starts_with(b"nccl"))
        && guarded(|| needs_our_answer(handle, name, caller)) == Some(true);
    if is_ours { answer as *const () as Address } else { loader::next_dlsym() as Address }
}

fn hook_named(name: &[u8]) -> Option<&'static Hook> {
    all_hooks().find(|hook| hook.name.to_bytes() == name)
}

fn needs_our_answer(handle: *mut c_void, name: &[u8], caller: Address) -> bool {
    match (handle, hook_named(name)) {
        (libc::RTLD_DEFAULT, Some(hook)) => loader::shim_comes_first(hook.name),
        // A wrapper in front of us must not find our function unless there is a real one behind it.
        (libc::RTLD_NEXT, Some(hook)) => {
            shim_is_next(hook, caller) && loader::after_shim(hook.name).is_none()
        }
        (libc::RTLD_DEFAULT | libc::RTLD_NEXT, None) => false,
        (_, hook) => hook.is_some() || cuda::queues_work(name),
    }
}

fn shim_is_next(hook: &Hook, caller: Address) -> bool {
    let mut after_caller =
        Object::all().into_iter().skip_while(|object| object.segment_with(caller).is_none()).skip(1);
    after_caller
        .find(|object| object.is_shim() || object.find(hook.name).is_some())
        .is_some_and(|next| next.is_shim())
}

unsafe extern "C" fn answer(handle: *mut c_void, name: *const c_char, caller: Address) -> Address {
    // SAFETY: `dlsym` takes a C string.
    let bytes = unsafe { c_bytes(name) };
    let by_handle = ![libc::RTLD_DEFAULT, libc::RTLD_NEXT].contains(&handle);
    // SAFETY: the job's own arguments.
    let found = by_handle.then(|| unsafe { loader::next_dlsym()(handle, name) });
    if found == Some(0) {
        return 0;
    }
    let wrapped = || {
        let Some(hook) = hook_named(bytes) else {
            return found.inspect(|&function| cuda::warn_if_unseen_work(bytes, function));
        };
        // The program's own handle searches the global scope, and so finds us.
        let found = found.filter(|&function| !loader::is_in_shim(function));
        let caller = (handle == libc::RTLD_DEFAULT).then_some(caller);
        let function = found.or_else(|| hidden_by_shim(hook, caller));
        if function.is_none() && handle != libc::RTLD_NEXT {
            loader::report_undefined(hook.name);
        }
        Some(hook.wrap(function?))
    };
    guarded(wrapped).unwrap_or(found).unwrap_or(0)
}

fn hidden_by_shim(hook: &Hook, caller: Option<Address>) -> Option<Address> {
    let local = caller.and_then(Object::containing).and_then(|library| library.find(hook.name));
    // Asked last, so that `dlerror` tells of its failure.
    loader::after_shim(hook.name).or_else(|| local.inspect(|_| loader::clear_error()))
}
