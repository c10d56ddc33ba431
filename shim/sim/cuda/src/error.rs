//! The driver's result codes.

use std::ffi::{CStr, c_char};

use stepscope_sim_core::ffi::{self, Out};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Error(pub u32);

pub type Result<T = ()> = std::result::Result<T, Error>;

macro_rules! errors {
    ($($code:literal $name:ident $text:literal,)*) => {
        impl Error { $(pub const $name: Self = Self($code);)* }

        /// The name and the description of `code`, each with its terminator.
        fn describe(code: u32) -> Option<(&'static str, &'static CStr)> {
            match code {
                0 => Some(("CUDA_SUCCESS\0", c"no error")),
                $($code => Some((concat!("CUDA_ERROR_", stringify!($name), "\0"), $text)),)*
                _ => None,
            }
        }
    };
}

errors! {
    1 INVALID_VALUE c"an argument is invalid",
    2 OUT_OF_MEMORY c"the simulated device is out of memory",
    3 NOT_INITIALIZED c"cuInit was not called, or was called before a fork",
    100 NO_DEVICE c"no simulated device is visible",
    101 INVALID_DEVICE c"no such device",
    200 INVALID_IMAGE c"the image is neither PTX, a cubin nor a fat binary",
    201 INVALID_CONTEXT c"no valid context",
    301 FILE_NOT_FOUND c"the file cannot be read",
    400 INVALID_HANDLE c"the handle is invalid",
    401 ILLEGAL_STATE c"not allowed in this state",
    500 NOT_FOUND c"no such name",
    600 NOT_READY c"the work has not finished",
    712 HOST_MEMORY_ALREADY_REGISTERED c"the memory is already registered",
    713 HOST_MEMORY_NOT_REGISTERED c"the memory is not registered",
    800 NOT_PERMITTED c"a host function may not call the driver",
    801 NOT_SUPPORTED c"the simulated GPU does not support this",
    900 STREAM_CAPTURE_UNSUPPORTED c"not allowed during stream capture",
    901 STREAM_CAPTURE_INVALIDATED c"an earlier error invalidated the capture",
    902 STREAM_CAPTURE_MERGE c"this would merge two captures",
    903 STREAM_CAPTURE_UNMATCHED c"the capture began in another stream",
    904 STREAM_CAPTURE_UNJOINED c"a stream has not rejoined the capture's origin",
    905 STREAM_CAPTURE_ISOLATION c"captured work cannot wait for work outside the capture",
    906 STREAM_CAPTURE_IMPLICIT c"the legacy stream would wait for a capturing stream",
    907 CAPTURED_EVENT c"the event was last recorded during capture",
    908 STREAM_CAPTURE_WRONG_THREAD c"the capture began in another thread",
}

/// Fills a place that the caller must give.
pub fn put<T>(place: Out<T>, value: T) -> Result {
    given(ffi::put(place, value))
}

/// An argument that may not be null or otherwise wanting.
pub fn given<T>(argument: Option<T>) -> Result<T> {
    argument.ok_or(Error::INVALID_VALUE)
}

pub fn require(condition: bool, error: Error) -> Result {
    if condition { Ok(()) } else { Err(error) }
}

fn put_text(place: Out<*const c_char>, text: Option<*const c_char>) -> Result {
    put(place, text.unwrap_or_default())?;
    given(text).map(drop)
}

entries! { call;
    6000 cuGetErrorName(code: u32, name: Out<*const c_char>) {
        put_text(name, describe(code).map(|(name, _)| name.as_ptr().cast()))
    }
    6000 cuGetErrorString(code: u32, text: Out<*const c_char>) {
        put_text(text, describe(code).map(|(_, text)| text.as_ptr()))
    }
}
