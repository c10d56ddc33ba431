//! Reads the kernel's memory and the job's. A read that fails gives zero.

use core::mem::MaybeUninit;

use aya_ebpf::helpers::generated as helper;

use stepscope_ebpf_abi::Config;

#[unsafe(no_mangle)]
// SAFETY: all-zero bytes are a `Config`.
static CONFIG: Config = unsafe { core::mem::zeroed() };

/// A part of the configuration, which the compiler must not take for the zero that it sees.
#[inline(always)]
pub fn configured<T: Copy>(part: impl FnOnce(&Config) -> &T) -> T {
    // SAFETY: the pointer comes from a reference.
    unsafe { core::ptr::read_volatile(part(&CONFIG)) }
}

macro_rules! offset {
    ($($field:tt)+) => {
        u64::from($crate::kernel::configured(|config| &config.offsets.$($field)+))
    };
}
pub(crate) use offset;

/// Types of which any bytes are a value.
pub trait Plain: Copy {}
impl Plain for u8 {}
impl Plain for u16 {}
impl Plain for u32 {}
impl Plain for i32 {}
impl Plain for u64 {}
impl<T: Plain, const N: usize> Plain for [T; N] {}

#[inline(always)]
pub fn read_into<T: Plain>(value: *mut T, address: u64) {
    // SAFETY: the verifier checks the destination, and the helper the source.
    unsafe { helper::bpf_probe_read_kernel(value.cast(), size_of::<T>() as u32, address as *const _) };
}

#[inline(always)]
pub fn read<T: Plain>(address: u64) -> T {
    let mut value = MaybeUninit::uninit();
    read_into(value.as_mut_ptr(), address);
    // SAFETY: the helper fills the value, with zeros if it fails.
    unsafe { value.assume_init() }
}

/// A one-bit field, at an offset in bits.
#[inline(always)]
pub fn read_bit(object: u64, bit: u64) -> u8 {
    (read::<u8>(object + bit / 8) >> (bit % 8)) & 1
}

/// `None` if the page is not in memory.
#[inline(always)]
pub fn read_user<T: Plain>(address: u64) -> Option<T> {
    let mut value = MaybeUninit::<T>::uninit();
    // SAFETY: the helper checks the source, and has filled the value when it succeeds.
    unsafe {
        let error =
            helper::bpf_probe_read_user(value.as_mut_ptr().cast(), size_of::<T>() as u32, address as _);
        (error == 0).then(|| value.assume_init())
    }
}

/// Reloads `value`, so that the compiler keeps a bounds check that the verifier needs.
#[inline(always)]
pub fn opaque<T: Copy>(value: &T) -> T {
    // SAFETY: the pointer comes from a reference.
    unsafe { core::ptr::read_volatile(value) }
}

/// A pointer as a plain number, on which the verifier allows any arithmetic.
#[inline(always)]
pub fn address_of<T>(pointer: *const T) -> u64 {
    read(&raw const pointer as u64)
}

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { helper::bpf_ktime_get_ns() }
}

#[inline(always)]
pub fn current_task() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { helper::bpf_get_current_task() }
}

/// The registers with which the current task entered the kernel.
#[inline(always)]
pub fn user_registers() -> u64 {
    // SAFETY: the first helper gives the task that the second needs.
    address_of(unsafe { helper::bpf_task_pt_regs(helper::bpf_get_current_task_btf()) } as *const u8)
}

/// `None` after an interrupt or a fault.
#[inline(always)]
pub fn syscall_number(registers: u64) -> Option<u32> {
    u32::try_from(read::<i32>(registers + offset!(regs_syscall))).ok()
}

/// Whether the task runs 32-bit code, whose syscalls have other numbers.
#[inline(always)]
pub fn is_32_bit(registers: u64) -> bool {
    const USER32_CS: u16 = 0x23;
    read::<u16>(registers + offset!(regs_code_segment)) == USER32_CS
}

/// The [`visible_id`] of the process that `task` is a thread of.
#[inline(always)]
pub fn visible_pid(task: u64) -> u32 {
    visible_id(read(task + offset!(task_leader)))
}

/// The id of `task` in the tracer's pid namespace, or zero if it is outside.
#[inline(never)]
pub fn visible_id(task: u64) -> u32 {
    const MAX_NESTING: u64 = 32;
    let pid: u64 = read(task + offset!(task_pid));
    let deepest: u32 = read(pid + offset!(pid_level));
    for level in 0..=MAX_NESTING {
        if level > u64::from(deepest) {
            break;
        }
        let entry = pid + offset!(pid_numbers) + level * offset!(upid_size);
        let namespace: u64 = read(entry + offset!(upid_namespace));
        if read::<u32>(namespace + offset!(namespace_inode)) == configured(|config| &config.pid_namespace) {
            return read(entry + offset!(upid_number));
        }
    }
    0
}
