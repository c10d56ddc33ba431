//! Launches of kernels and of host functions.

use std::ffi::c_void;
use std::sync::Arc;

use stepscope_sim_core::ffi::Array;

use crate::entry::Call;
use crate::error::{Error, Result, given, require};
use crate::gpu::{Gpu, gpu};
use crate::handle::Handle;
use crate::schedule;
use crate::work::{Behaviour, Described, Kernel, Op, SHORTEST_NS, Shape};

/// A first parameter above this is no duration: an address, most likely.
const LONGEST_NS: u64 = 60_000_000_000;
const DEFAULT_NS: u64 = 5_000;

/// A kernel's arguments, in either of the two ways to pass them. Only callers in C make one.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Arguments {
    pointers: *const *const u64,
    /// Pairs of a key and a value, up to a null key.
    extra: *const [*const u64; 2],
}

impl Arguments {
    const BUFFER_KEY: usize = 1;

    pub const NONE: Self = Self { pointers: std::ptr::null(), extra: std::ptr::null() };

    /// The first argument of a kernel that has 64 bits there.
    fn first(self) -> Option<u64> {
        // SAFETY: the caller gave a pointer for each parameter, or a terminated list with their buffer.
        unsafe {
            let in_buffer = || {
                let mut pairs =
                    (0..).map(|index| self.extra.add(index)).take_while(|&pair| !(*pair)[0].is_null());
                pairs.find(|&pair| (*pair)[0].addr() == Self::BUFFER_KEY).map(|pair| (*pair)[1])
            };
            let first =
                self.pointers.as_ref().copied().or_else(|| (!self.extra.is_null()).then(in_buffer)?)?;
            (!first.is_null()).then(|| first.read_unaligned())
        }
    }

    /// The second argument of a kernel that takes a behaviour. It is read only from the list of pointers.
    fn behaviour(&self) -> Option<&Described> {
        // SAFETY: the caller gave a pointer for each parameter, and this one is null or a behaviour's address.
        unsafe {
            (!self.pointers.is_null())
                .then(|| self.pointers.add(1).read().cast::<Option<&Described>>().read())?
        }
    }
}

impl Gpu {
    pub fn kernel(&mut self, handle: Handle, shape: Shape, arguments: Arguments) -> Result<Kernel> {
        let function = self.function(handle)?;
        let threads = shape.block.iter().fold(1, |threads: u32, &side| threads.saturating_mul(side));
        require(!shape.grid.contains(&0) && (1..=1024).contains(&threads), Error::INVALID_VALUE)?;
        let asked = function.takes_duration.then(|| given(arguments.first())).transpose()?;
        let duration_ns = asked.filter(|&ns| ns <= LONGEST_NS).map_or(DEFAULT_NS, |ns| ns.max(SHORTEST_NS));
        let described = function.takes_behaviour.then(|| arguments.behaviour()).flatten();
        let behaviour = described.map(|described| Arc::new(Behaviour::from(described)));
        if let Some((id, ranks)) = behaviour.as_ref().and_then(|behaviour| behaviour.group) {
            self.join_group(id, ranks)?;
        }
        Ok(Kernel { handle, function, shape, duration_ns, behaviour })
    }
}

fn launch(call: Call, function: Handle, shape: Shape, arguments: Arguments, stream: Handle) -> Result {
    let mut gpu = gpu()?;
    let kernel = gpu.kernel(function, shape, arguments)?;
    schedule::submit(gpu, call, stream, Op::Kernel(kernel))
}

type HostFunction = Option<extern "C" fn(usize)>;

fn launch_on_host(call: Call, stream: Handle, function: HostFunction, data: usize) -> Result {
    let function = given(function)?;
    schedule::submit(gpu()?, call, stream, Op::Host(Arc::new(move || function(data))))
}

/// The start of `CUlaunchConfig`. Its attributes change nothing here.
#[repr(C)]
struct Config {
    shape: Shape,
    stream: Handle,
}

/// `CUDA_LAUNCH_PARAMS`.
#[repr(C)]
struct DeviceLaunch {
    function: Handle,
    config: Config,
    pointers: *const *const u64,
}

entries! { call;
    4000 cuLaunchKernel / cuLaunchKernel_ptsz(
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        shared_bytes: u32, stream: Handle, pointers: *const *const u64, extra: *const c_void,
    ) {
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        let shape = Shape { grid, block, shared_bytes };
        launch(call, function, shape, Arguments { pointers, extra: extra.cast() }, stream)
    }
    11060 cuLaunchKernelEx / cuLaunchKernelEx_ptsz(
        config: Option<&Config>, function: Handle, pointers: *const *const u64, extra: *const c_void,
    ) {
        let config = given(config)?;
        launch(call, function, config.shape, Arguments { pointers, extra: extra.cast() }, config.stream)
    }
    9000 cuLaunchCooperativeKernel / cuLaunchCooperativeKernel_ptsz(
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        shared_bytes: u32, stream: Handle, pointers: *const *const u64,
    ) {
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        let shape = Shape { grid, block, shared_bytes };
        launch(call, function, shape, Arguments { pointers, ..Arguments::NONE }, stream)
    }
    9000 cuLaunchCooperativeKernelMultiDevice(launches: Array<DeviceLaunch>, count: u32, _flags: u32) {
        given(launches.items(count as usize))?.iter().try_for_each(|each| {
            let arguments = Arguments { pointers: each.pointers, ..Arguments::NONE };
            launch(call, each.function, each.config.shape, arguments, each.config.stream)
        })
    }
    2000 cuLaunch(function: Handle) {
        launch_grid(call, function, 1, 1, 0)
    }
    2000 cuLaunchGrid(function: Handle, width: u32, height: u32) {
        launch_grid(call, function, width, height, 0)
    }
    2000 cuLaunchGridAsync(function: Handle, width: u32, height: u32, stream: Handle) {
        launch_grid(call, function, width, height, stream)
    }
    10000 cuLaunchHostFunc / cuLaunchHostFunc_ptsz(stream: Handle, function: HostFunction, data: usize) {
        launch_on_host(call, stream, function, data)
    }
    13010 cuLaunchHostFunc_v2 / cuLaunchHostFunc_v2_ptsz(
        stream: Handle, function: HostFunction, data: usize, _sync_mode: u32,
    ) {
        launch_on_host(call, stream, function, data)
    }
    5000 cuStreamAddCallback / cuStreamAddCallback_ptsz(
        stream: Handle, callback: Option<extern "C" fn(Handle, u32, usize)>, data: usize, _flags: u32,
    ) {
        let (mut gpu, callback) = (gpu()?, given(callback)?);
        gpu.uncaptured_stream(call, stream)?;
        schedule::submit(gpu, call, stream, Op::Host(Arc::new(move || callback(stream, 0, data))))
    }
}

/// The launches of CUDA 2, whose arguments cannot be set here.
fn launch_grid(call: Call, function: Handle, width: u32, height: u32, stream: Handle) -> Result {
    let shape = Shape { grid: [width, height, 1], block: [1; 3], shared_bytes: 0 };
    let pointers = [&DEFAULT_NS as *const u64];
    launch(call, function, shape, Arguments { pointers: pointers.as_ptr(), ..Arguments::NONE }, stream)
}
