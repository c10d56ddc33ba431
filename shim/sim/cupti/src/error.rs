//! CUPTI's result codes.

/// A `CUptiResult`.
#[repr(transparent)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Code(pub u32);

macro_rules! codes {
    ($($code:literal $name:ident,)*) => {
        impl Code {
            $(pub const $name: Self = Self($code);)*

            /// With its terminator.
            pub fn name(self) -> Option<&'static str> {
                match self.0 {
                    0 => Some("CUPTI_SUCCESS\0"),
                    $($code => Some(concat!("CUPTI_ERROR_", stringify!($name), "\0")),)*
                    _ => None,
                }
            }
        }
    };
}

codes! {
    1 INVALID_PARAMETER,
    7 INVALID_OPERATION,
    12 MAX_LIMIT_REACHED,
    14 NOT_COMPATIBLE,
    15 NOT_INITIALIZED,
    21 INVALID_KIND,
    27 NOT_SUPPORTED,
    39 MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED,
}

pub type Result<T = ()> = std::result::Result<T, Code>;

impl Code {
    pub fn of(body: impl FnOnce() -> Result) -> Self {
        body().err().unwrap_or(Self(0))
    }
}

/// An argument that may not be null or otherwise wanting.
pub fn given<T>(argument: Option<T>) -> Result<T> {
    argument.ok_or(Code::INVALID_PARAMETER)
}
