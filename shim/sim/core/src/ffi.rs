//! The ways in which NVIDIA's C interfaces hand results back.

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// A caller's place for a result, which may be null.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// Fills `place`, or gives `None` if the caller passed null.
pub fn put<T>(place: Out<T>, value: T) -> Option<()> {
    place?.write(value);
    Some(())
}

/// A caller's buffer for text. Only callers in C make one.
#[repr(transparent)]
pub struct TextBuffer(*mut c_char);

impl TextBuffer {
    /// Writes as much of `text` as fits in the `capacity` that came with the buffer, and a terminator.
    pub fn put(self, capacity: usize, text: &str) -> Option<()> {
        let length = text.len().min(capacity.checked_sub(1).filter(|_| !self.0.is_null())?);
        // SAFETY: the caller in C gave `capacity` bytes, and `length` is less.
        unsafe {
            self.0.copy_from_nonoverlapping(text.as_ptr().cast(), length);
            self.0.add(length).write(0);
        }
        Some(())
    }
}

/// A caller's array, whose length comes in another argument. Only callers in C make one.
#[repr(transparent)]
pub struct Array<T>(*mut T);

impl<T> Array<T> {
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// Its items, given the `length` that came with it.
    pub fn items(&self, length: usize) -> Option<&[T]> {
        if length == 0 {
            return Some(&[]);
        }
        // SAFETY: the caller in C gave `length` items.
        (!self.is_null()).then(|| unsafe { std::slice::from_raw_parts(self.0, length) })
    }

    /// Writes as many `items` as fit in the `capacity` that came with it.
    pub fn fill(self, capacity: usize, items: impl IntoIterator<Item = T>) {
        for (index, item) in items.into_iter().take(if self.is_null() { 0 } else { capacity }).enumerate() {
            // SAFETY: the caller in C gave room for `capacity` items.
            unsafe { self.0.add(index).write(item) };
        }
    }
}

/// Locks `mutex`. A panic in a C interface aborts, so none is ever poisoned.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
