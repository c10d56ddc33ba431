//! `cuGetProcAddress`, by which the CUDA runtime finds every function that it uses.

use super::DRIVER;
use super::call::is_per_thread;
use super::types::Pointer;
use crate::interpose::loader::Object;
use crate::interpose::{Address, Arg, Code, Hook, Intercepted, hooks};
use crate::thread::{unnoticed, warn};
use std::ffi::c_char;

const PER_THREAD_STREAM: u64 = 2;

hooks! {
    DRIVER;
    fn cuGetProcAddress(name: Arg<c_char>, function: Arg<Address>, version: i32, flags: u64)
        => |call| look_up(call, name, function, flags);
    fn cuGetProcAddress_v2(name: Arg<c_char>, function: Arg<Address>, version: i32, flags: u64, status: Pointer)
        => |call| look_up(call, name, function, flags);
}

fn look_up(call: Intercepted, name: Arg<c_char>, answer: Arg<Address>, flags: u64) -> Code {
    let result = call.forward();
    if result == 0
        && let Some(function) = answer.get().filter(|&function| function != 0)
    {
        unnoticed(|| match hook_for(name.bytes(), function, flags & PER_THREAD_STREAM != 0) {
            Some(hook) => answer.set(hook.wrap(function)),
            None => warn_if_unseen_work(name.bytes(), function),
        });
    }
    result
}

/// One name has several signatures, chosen by version. The symbol at the answer's address tells which.
fn hook_for(name: &[u8], function: Address, per_thread: bool) -> Option<&'static Hook> {
    let is_form_of_name = |hook: &&Hook| {
        hook.name.to_bytes().strip_prefix(name).is_some_and(|suffix| matches!(suffix, [] | [b'_', ..]))
    };
    let mut forms = Hook::all().filter(is_form_of_name).peekable();
    forms.peek()?;
    let library = Object::containing(function)?;
    forms
        .filter(|hook| library.find(hook.name) == Some(function))
        .max_by_key(|hook| is_per_thread(hook.name.to_bytes()) == per_thread)
}

/// Whether a function of the driver or the runtime, known or not, launches, copies or sets memory.
pub(crate) fn queues_work(name: &[u8]) -> bool {
    let name = ["__cuda", "cuda", "cu"].into_iter().find_map(|prefix| name.strip_prefix(prefix.as_bytes()));
    let verbs = ["Launch", "GraphLaunch", "Memcpy", "Memset"];
    name.is_some_and(|name| verbs.into_iter().any(|verb| name.starts_with(verb.as_bytes())))
}

/// Says so if the job gets a `function` of the driver through which work would pass unseen.
pub(crate) fn warn_if_unseen_work(name: &[u8], function: Address) {
    let is_runtime = name.starts_with(b"cuda");
    if queues_work(name) && !is_runtime && DRIVER.witness_beside(function).is_some() {
        let name = String::from_utf8_lossy(name);
        warn(&format!(
            "The job looked up a form of {name} that stepscope cannot intercept. Calls to it are not counted, \
             and only CUPTI can time their work."
        ));
    }
}
