//! The registers that unwinding starts from, and all that depends on the architecture.

use framehop::UnwindRegsNative;

/// Frame pointer, link register where there is one, stack pointer and instruction pointer.
pub(super) const PERF_MASK: u64 = if cfg!(target_arch = "x86_64") { 0b111 << 6 } else { 0b1111 << 29 };

#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub(super) struct Registers {
    pub instruction: u64,
    pub stack: u64,
    /// Zero if unknown.
    frame: u64,
    link: u64,
}

impl Registers {
    pub fn of_perf_sample(values: &[u64]) -> Option<Self> {
        match *values {
            [frame, stack, instruction] => Some(Self { instruction, stack, frame, link: 0 }),
            [frame, link, stack, instruction] => Some(Self { instruction, stack, frame, link }),
            _ => None,
        }
    }

    /// From `/proc/PID/task/TID/syscall`. `None` if the thread is running.
    pub fn of_blocked_thread(line: &str) -> Option<Self> {
        let mut values =
            line.split_whitespace().rev().map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok());
        Some(Self { instruction: values.next()??, stack: values.next()??, ..Self::default() })
    }

    #[cfg(target_arch = "x86_64")]
    pub fn for_unwinder(self) -> UnwindRegsNative {
        UnwindRegsNative::new(self.instruction, self.stack, self.frame)
    }

    #[cfg(target_arch = "aarch64")]
    pub fn for_unwinder(self) -> UnwindRegsNative {
        UnwindRegsNative::new(self.link, self.stack, self.frame)
    }
}

/// `/proc` does not give the frame pointer. If no callee has saved it yet, works it out from the start of
/// the calling function's code.
#[cfg(target_arch = "x86_64")]
pub(super) fn recover_frame_pointer(
    registers: &mut UnwindRegsNative,
    code: impl FnOnce() -> Option<[u8; 48]>,
) {
    if registers.bp() == 0
        && let Some(size) = code().and_then(|code| frame_size(&code))
    {
        registers.set_bp(registers.sp().wrapping_add(size));
    }
}

#[cfg(target_arch = "aarch64")]
pub(super) fn recover_frame_pointer(_: &mut UnwindRegsNative, _: impl FnOnce() -> Option<[u8; 48]>) {}

/// The bytes below the frame pointer that a function takes: `push rbp; mov rbp, rsp`, more pushes, `sub rsp`.
///
/// Compilers put other instructions between those, so this looks for their bytes up to the first call.
#[cfg(target_arch = "x86_64")]
fn frame_size(code: &[u8]) -> Option<u64> {
    const END_BRANCH: &[u8] = &[0xf3, 0x0f, 0x1e, 0xfa];
    let code = code.strip_prefix(END_BRANCH).unwrap_or(code).strip_prefix(&[0x55])?;
    let mut code = &code[code.windows(3).position(|bytes| bytes == [0x48, 0x89, 0xe5])? + 3..];
    let mut pushed = 0;
    while let [0x50..=0x57, rest @ ..] | [0x41, 0x50..=0x57, rest @ ..] = code {
        (code, pushed) = (rest, pushed + 8);
    }
    let reserved = loop {
        match *code {
            [0x48, 0x83, 0xec, size, ..] => break u32::from(size),
            [0x48, 0x81, 0xec, a, b, c, d, ..] => break u32::from_le_bytes([a, b, c, d]),
            // `and rsp` takes a number of bytes that the code does not tell.
            [0x48, 0x81 | 0x83, 0xe4, ..] => return None,
            [] | [0xe8, ..] => break 0,
            [_, ref rest @ ..] => code = rest,
        }
    };
    // Both pointers are aligned at a call, so any other size is a misreading.
    Some(pushed + u64::from(reserved)).filter(|size| size.is_multiple_of(16))
}
