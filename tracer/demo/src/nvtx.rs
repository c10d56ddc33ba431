//! NVTX ranges. NVTX is only headers, so this does what they do: it lets a tool fill in tables of functions.

use std::ffi::{CStr, c_char, c_void};
use std::sync::LazyLock;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use libloading::Library;

const CALLBACKS_TABLE: u32 = 1;
const CORE_MODULE: u32 = 1;
/// The module of domains, which the job does not use but tools expect.
const CORE2_MODULE: u32 = 5;
const FUNCTIONS_PER_MODULE: usize = 16;
const RANGE_PUSH: usize = 9;
const RANGE_POP: usize = 11;

type Slot = AtomicPtr<c_void>;

static SLOTS: [[Slot; FUNCTIONS_PER_MODULE]; 2] =
    [const { [const { Slot::new(std::ptr::null_mut()) }; _] }; _];

#[repr(C)]
struct Callbacks {
    size: usize,
    module_table: extern "C" fn(u32, Option<&mut *const &Slot>, Option<&mut u32>) -> i32,
}

extern "C" fn export_table(id: u32) -> Option<&'static Callbacks> {
    static CALLBACKS: Callbacks = Callbacks { size: size_of::<Callbacks>(), module_table };
    (id == CALLBACKS_TABLE).then_some(&CALLBACKS)
}

extern "C" fn module_table(module: u32, table: Option<&mut *const &Slot>, size: Option<&mut u32>) -> i32 {
    static TABLES: LazyLock<[[&Slot; FUNCTIONS_PER_MODULE]; 2]> =
        LazyLock::new(|| SLOTS.each_ref().map(|slots| slots.each_ref()));
    let Some(index) = [CORE_MODULE, CORE2_MODULE].iter().position(|&known| known == module) else { return 0 };
    if let Some(table) = table {
        *table = TABLES[index].as_ptr();
    }
    if let Some(size) = size {
        *size = FUNCTIONS_PER_MODULE as u32;
    }
    1
}

/// Without a tool, ranges do nothing.
#[derive(Default)]
pub struct Nvtx {
    push: Option<extern "C" fn(*const c_char) -> i32>,
    pop: Option<extern "C" fn() -> i32>,
}

impl Nvtx {
    pub fn connect() -> Self {
        Self::from_tool().unwrap_or_default()
    }

    fn from_tool() -> Option<Self> {
        type Initialize = extern "C" fn(extern "C" fn(u32) -> Option<&'static Callbacks>) -> i32;
        let path = std::env::var_os("NVTX_INJECTION64_PATH")?;
        // SAFETY: these are the types in NVTX's headers, and the tool is never unloaded.
        unsafe {
            let tool = Box::leak(Box::new(Library::new(&path).ok()?));
            let initialize = tool.get::<Initialize>("InitializeInjectionNvtx2").ok()?;
            (initialize(export_table) != 0)
                .then(|| Self { push: function(RANGE_PUSH), pop: function(RANGE_POP) })
        }
    }

    pub fn range<T>(&self, name: &CStr, body: impl FnOnce() -> T) -> T {
        self.push.map(|push| push(name.as_ptr()));
        let result = body();
        self.pop.map(|pop| pop());
        result
    }
}

/// # Safety
/// `F` is the type of that function of the core module.
unsafe fn function<F>(id: usize) -> Option<F> {
    // SAFETY: the slot is null, or the tool put such a function there.
    unsafe { std::mem::transmute_copy(&SLOTS[0][id].load(Relaxed)) }
}
