//! Where a call to one of our exported symbols goes.
//!
//! The loader sends every library's call to us, even that of one which was loaded `RTLD_LOCAL` with an NCCL
//! of its own. So the answer depends on the caller.

use super::loader::{self, Object};
use super::{Address, Hook};
use crate::thread::guarded;
use std::ops::Range;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

/// A list that only grows, read without a lock.
pub(super) struct Bindings(AtomicPtr<Binding>);

struct Binding {
    callers: Range<Address>,
    function: Address,
    rest: Bindings,
}

impl Bindings {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    #[inline]
    fn iter(&self) -> impl Iterator<Item = &'static Binding> {
        // SAFETY: each pointer is null or a leaked box.
        let first = |bindings: &Self| unsafe { bindings.0.load(Acquire).as_ref() };
        std::iter::successors(first(self), move |binding| first(&binding.rest))
    }

    fn push(&self, callers: Range<Address>, function: Address) {
        let binding = Box::into_raw(Box::new(Binding { callers, function, rest: Self::new() }));
        let end = || self.iter().last().map_or(self, |last| &last.rest);
        while end().0.compare_exchange(std::ptr::null_mut(), binding, AcqRel, Acquire).is_err() {}
    }
}

/// The function to jump to.
pub(super) extern "C" fn bind(hook: &Hook, caller: Address) -> Address {
    match hook.bindings.iter().find(|binding| binding.callers.contains(&caller)) {
        Some(binding) => binding.function,
        None => guarded(|| first_call(hook, caller)).flatten().unwrap_or(hook.family.missing as Address),
    }
}

#[cold]
fn first_call(hook: &Hook, caller: Address) -> Option<Address> {
    let (callers, function) = match loader::after_shim(hook.name) {
        Some(global) => (0..Address::MAX, global),
        None => local_definition(hook, caller)?,
    };
    // The loader would have kept the library for its caller's sake.
    Object::containing(function)?.pin();
    let function = hook.wrap(function);
    hook.bindings.push(callers, function);
    Some(function)
}

fn local_definition(hook: &Hook, caller: Address) -> Option<(Range<Address>, Address)> {
    loader::clear_error();
    let library = Object::containing(caller);
    // After a tail call, or a call through a pointer, the caller is not who named the symbol.
    let anywhere = || Object::all().iter().find_map(|object| object.find(hook.name));
    let function = library.as_ref().and_then(|library| library.find(hook.name)).or_else(anywhere)?;
    Some((library.and_then(|library| library.segment_with(caller)).unwrap_or(caller..caller + 1), function))
}
