//! What the stand-ins for the driver, CUPTI and NVML share.

pub mod callbacks;
pub mod ffi;
pub mod machine;
mod shared_file;
pub mod slices;
pub mod tool;
pub mod usage;

pub use stepscope_wire::now;
