//! What a kernel does besides taking time, if its launch says so.

use std::ffi::c_void;

type Function = Option<extern "C" fn(data: *const c_void)>;

/// What the parameter `simulated_behaviour` points to. Only callers in C make one.
#[repr(C)]
pub struct Described {
    group: u64,
    ranks: u64,
    send: Function,
    compute: Function,
    data: *const u8,
    data_bytes: usize,
}

pub struct Behaviour {
    /// The id and the size of a collective's group.
    pub group: Option<(u64, u32)>,
    send: Function,
    compute: Function,
    /// A copy, in words so that it is aligned.
    data: Vec<u64>,
}

impl From<&Described> for Behaviour {
    fn from(described: &Described) -> Self {
        let &Described { group, ranks, send, compute, data: source, data_bytes } = described;
        let mut data = vec![0_u64; data_bytes.div_ceil(8)];
        if data_bytes > 0 {
            // SAFETY: the caller in C gave that many bytes, and `data` has room for them.
            unsafe { data.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(source, data_bytes) };
        }
        Self { group: (ranks as u32 > 0).then_some((group, ranks as u32)), send, compute, data }
    }
}

impl Behaviour {
    pub fn send(&self) {
        self.send.inspect(|send| send(self.data.as_ptr().cast()));
    }

    pub fn compute(&self) {
        self.compute.inspect(|compute| compute(self.data.as_ptr().cast()));
    }
}
