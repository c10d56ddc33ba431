//! The part of the CUDA driver API that the job uses.

use std::ffi::{CStr, c_char, c_void};

use anyhow::{Context, Result, bail};
use libloading::Library;

const MULTIPROCESSOR_COUNT: u32 = 16;
const NON_BLOCKING: u32 = 1;
/// Four blocks of this size fit on a multiprocessor of any GPU, so a grid runs in one wave.
const BLOCK_THREADS: u32 = 256;
const BLOCKS_PER_MULTIPROCESSOR: u32 = 4;

/// A context, a stream, a module, a function or device memory. All last until the process ends.
#[repr(transparent)]
#[derive(Clone, Copy, Default)]
pub struct Handle(usize);

/// Declares functions, each as a method that fails with the name of the driver's error.
macro_rules! driver_api {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        #[allow(non_snake_case)]
        struct Api {
            cuGetErrorName: extern "C" fn(u32, &mut *const c_char) -> u32,
            $($name: extern "C" fn($($type),*) -> u32,)*
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl Api {
            fn load() -> Result<Self, libloading::Error> {
                // SAFETY: these are the types in `cuda.h`, and the library is never unloaded.
                unsafe {
                    let library = Box::leak(Box::new(Library::new("libcuda.so.1")?));
                    let cuGetErrorName = *library.get("cuGetErrorName")?;
                    Ok(Self { cuGetErrorName, $($name: *library.get(stringify!($name))?,)* })
                }
            }

            $(fn $name(&self, $($argument: $type),*) -> Result<()> {
                self.check(stringify!($name), (self.$name)($($argument),*))
            })*
        }
    };
}

driver_api! {
    cuInit(flags: u32);
    cuDeviceGet(device: &mut i32, ordinal: i32);
    cuDeviceGetAttribute(value: &mut u32, attribute: u32, device: i32);
    cuDevicePrimaryCtxRetain(context: &mut Handle, device: i32);
    cuCtxSetCurrent(context: Handle);
    cuStreamCreate(stream: &mut Handle, flags: u32);
    cuStreamSynchronize(stream: Handle);
    cuModuleLoadData(module: &mut Handle, image: *const c_char);
    cuModuleGetFunction(function: &mut Handle, module: Handle, name: *const c_char);
    cuMemAlloc_v2(memory: &mut Handle, bytes: usize);
    cuMemAllocHost_v2(memory: &mut *mut u8, bytes: usize);
    cuMemsetD8Async(memory: Handle, value: u8, bytes: usize, stream: Handle);
    cuMemcpyHtoDAsync_v2(to: Handle, from: *const u8, bytes: usize, stream: Handle);
    cuMemcpyDtoHAsync_v2(to: &mut f32, from: Handle, bytes: usize, stream: Handle);
    cuLaunchKernel(
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        shared_bytes: u32, stream: Handle, arguments: &[&u64; 1], extra: *mut c_void
    );
}

impl Api {
    fn check(&self, function: &str, code: u32) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        let mut name = std::ptr::null();
        (self.cuGetErrorName)(code, &mut name);
        // SAFETY: the driver gave a static string or left it null.
        let name = if name.is_null() { c"an unknown error" } else { unsafe { CStr::from_ptr(name) } };
        bail!("{function} failed with {} ({code})", name.to_string_lossy())
    }
}

/// The first GPU, with one stream.
pub struct Gpu {
    api: Api,
    stream: Handle,
    grid_blocks: u32,
}

/// What a function of the driver writes to its first argument.
fn output<T: Default>(call: impl FnOnce(&mut T) -> Result<()>) -> Result<T> {
    let mut value = T::default();
    call(&mut value).map(|()| value)
}

impl Gpu {
    pub fn open() -> Result<Self> {
        let api = Api::load().context("cannot load the CUDA driver")?;
        api.cuInit(0)?;
        let device = output(|device| api.cuDeviceGet(device, 0))?;
        api.cuCtxSetCurrent(output(|context| api.cuDevicePrimaryCtxRetain(context, device))?)?;
        let stream = output(|stream| api.cuStreamCreate(stream, NON_BLOCKING))?;
        let multiprocessors = output(|count| api.cuDeviceGetAttribute(count, MULTIPROCESSOR_COUNT, device))?;
        Ok(Self { api, stream, grid_blocks: multiprocessors * BLOCKS_PER_MULTIPROCESSOR })
    }

    pub fn load_module(&self, ptx: &CStr) -> Result<Handle> {
        output(|module| self.api.cuModuleLoadData(module, ptx.as_ptr()))
    }

    pub fn function(&self, module: Handle, name: &CStr) -> Result<Handle> {
        output(|function| self.api.cuModuleGetFunction(function, module, name.as_ptr()))
    }

    pub fn allocate(&self, bytes: usize) -> Result<Handle> {
        output(|memory| self.api.cuMemAlloc_v2(memory, bytes))
    }

    pub fn allocate_pinned(&self, bytes: usize) -> Result<&'static mut [u8]> {
        let start = output(|start| self.api.cuMemAllocHost_v2(start, bytes))?;
        // SAFETY: the driver gave us that many bytes, which are never freed.
        Ok(unsafe {
            start.write_bytes(0, bytes);
            std::slice::from_raw_parts_mut(start, bytes)
        })
    }

    pub fn clear(&self, memory: Handle, bytes: usize) -> Result<()> {
        self.api.cuMemsetD8Async(memory, 0, bytes, self.stream)
    }

    /// The GPU reads `pinned` at some time before the next synchronisation.
    pub fn upload(&self, to: Handle, pinned: &[u8]) -> Result<()> {
        self.api.cuMemcpyHtoDAsync_v2(to, pinned.as_ptr(), pinned.len(), self.stream)
    }

    pub fn download(&self, from: Handle) -> Result<f32> {
        output(|value| {
            self.api.cuMemcpyDtoHAsync_v2(value, from, size_of::<f32>(), self.stream)?;
            self.synchronize()
        })
    }

    pub fn launch(&self, kernel: Handle, argument: u64) -> Result<()> {
        let (blocks, none) = (self.grid_blocks, std::ptr::null_mut());
        self.api.cuLaunchKernel(kernel, blocks, 1, 1, BLOCK_THREADS, 1, 1, 0, self.stream, &[&argument], none)
    }

    pub fn synchronize(&self) -> Result<()> {
        self.api.cuStreamSynchronize(self.stream)
    }
}
