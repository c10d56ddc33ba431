//! Round-robin time-slicing of a device, in a file that its processes and NVML share.
//!
//! Each process plans its work on a clock of its own, which stands still while it has kernels queued and
//! another process has the device. Whoever looks at the file first plays the scheduler up to the present.

use std::fs::{File, OpenOptions};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::ptr::NonNull;

use crate::{machine, now, shared_file};

pub use crate::machine::slice_ns;

const MOST_TENANTS: usize = 32;
/// Minutes' worth, at the usual slice.
const PAUSES: u64 = 1 << 16;

#[repr(C)]
#[derive(Clone, Copy)]
struct Pause {
    start: u64,
    end: u64,
    /// How far the process's clock is behind afterwards.
    lag: u64,
}

/// One process.
#[repr(C)]
pub struct Tenant {
    pid: u64,
    /// It wants the device between these times of its own clock.
    from: u64,
    until: u64,
    lag: u64,
    paused: u64,
    pauses: [Pause; PAUSES as usize],
}

#[repr(C)]
pub struct Scheduler {
    /// The time that it has been played up to.
    pub now: u64,
    slice: u64,
    holder: u64,
    slice_end: u64,
    /// How many places in `tenants` have ever been taken.
    taken: u64,
    tenants: [Tenant; MOST_TENANTS],
}

impl Tenant {
    fn nth(&self, index: u64) -> Pause {
        self.pauses[(index % PAUSES) as usize]
    }

    /// The last of the remembered pauses that `is_before`.
    fn last_pause(&self, is_before: impl Fn(Pause) -> bool) -> Option<Pause> {
        let oldest = self.paused.saturating_sub(PAUSES);
        let (mut low, mut high) = (oldest, self.paused);
        while low < high {
            let middle = low.midpoint(high);
            (low, high) = if is_before(self.nth(middle)) { (middle + 1, high) } else { (low, middle) };
        }
        (low > oldest).then(|| self.nth(low - 1))
    }

    fn pause(&mut self, time: Range<u64>) {
        self.lag += time.end - time.start;
        let last =
            self.paused.checked_sub(1).map(|last| self.nth(last)).filter(|last| last.end == time.start);
        self.paused += u64::from(last.is_none());
        let start = last.map_or(time.start, |last| last.start);
        self.pauses[((self.paused - 1) % PAUSES) as usize] = Pause { start, end: time.end, lag: self.lag };
    }

    fn wants(&self, at: u64) -> bool {
        (self.from..self.until).contains(&(at - self.lag))
    }

    /// What its clock showed at a time that has passed.
    pub fn own_time(&self, real: u64) -> u64 {
        self.last_pause(|pause| pause.start <= real).map_or(real, |pause| real.max(pause.end) - pause.lag)
    }

    /// When its clock left `own`. Work that ends at `own` really ends just after it left `own - 1`.
    pub fn real_time(&self, own: u64) -> u64 {
        own + self.last_pause(|pause| pause.end - pause.lag <= own).map_or(0, |pause| pause.lag)
    }

    /// Its pause number `index`, once that is over.
    pub fn finished_pause(&self, index: u64, now: u64) -> Option<Range<u64>> {
        (index < self.paused)
            .then(|| self.nth(index))
            .filter(|pause| pause.end < now)
            .map(|pause| pause.start..pause.end)
    }

    /// Asks for the device for a kernel that is planned at `time` on its own clock.
    pub fn queue(&mut self, time: Range<u64>, now: u64) {
        if self.until <= now - self.lag {
            self.from = time.start.max(self.until);
            // The caller was held up, and the device may have been another's since.
            if self.from + self.lag < now {
                self.pause(self.from + self.lag..now);
            }
        }
        (self.from, self.until) = (self.from.min(time.start), self.until.max(time.end));
    }
}

impl Scheduler {
    fn tenants(&self) -> &[Tenant] {
        &self.tenants[..self.taken as usize]
    }

    pub fn tenant_of(&self, pid: u32) -> Option<&Tenant> {
        self.tenants().iter().rfind(|tenant| tenant.pid == u64::from(pid))
    }

    pub fn tenant(&mut self, index: usize) -> &mut Tenant {
        &mut self.tenants[index]
    }

    /// A place for this process: a fresh one, or else that of a process that has gone.
    pub fn join(&mut self, slice: u64) -> Option<usize> {
        let is_left = |tenant: &Tenant| !Path::new("/proc").join(tenant.pid.to_string()).exists();
        let index = Some(self.taken as usize)
            .filter(|&fresh| fresh < MOST_TENANTS)
            .or_else(|| self.tenants().iter().position(is_left))?;
        (self.slice, self.taken) = (slice, self.taken.max(index as u64 + 1));
        let tenant = self.tenant(index);
        (tenant.pid, tenant.from, tenant.until, tenant.lag, tenant.paused) =
            (std::process::id().into(), 0, 0, 0, 0);
        Some(index)
    }

    fn play_until(&mut self, end: u64) {
        while self.now < end {
            let now = self.now;
            let holder = self.choose();
            let arrivals =
                self.tenants().iter().map(|tenant| tenant.from + tenant.lag).filter(|&arrival| arrival > now);
            let leaves = holder
                .map(|holder| self.slice_end.min(self.tenants[holder].until + self.tenants[holder].lag));
            self.now = arrivals.chain(leaves).fold(end, u64::min);
            for index in (0..self.taken as usize).filter(|&index| Some(index) != holder) {
                if self.tenants[index].wants(now) {
                    self.tenants[index].pause(now..self.now);
                }
            }
        }
    }

    /// The holder keeps the device until its slice or its work ends. Then the next tenant that wants it has it.
    fn choose(&mut self) -> Option<usize> {
        let (last, count) = (self.holder as usize, self.taken as usize);
        if self.now < self.slice_end && self.tenants[last].wants(self.now) {
            return Some(last);
        }
        let next =
            (1..=count).map(|step| (last + step) % count).find(|&index| self.tenants[index].wants(self.now));
        (self.holder, self.slice_end) =
            next.map_or((self.holder, 0), |next| (next as u64, self.now + self.slice));
        next
    }
}

/// A device's scheduler.
pub struct Slices {
    file: File,
    scheduler: NonNull<Scheduler>,
}

// SAFETY: the mapping belongs to no thread, and is reached only under the file's lock.
unsafe impl Send for Slices {}

impl Slices {
    /// `None` where processes do not take turns.
    pub fn open(device: u32, create: bool) -> Option<Self> {
        let path = machine::folder()?.join(format!("{device}.slices"));
        let file =
            OpenOptions::new().read(true).write(true).create(create).truncate(false).open(&path).ok()?;
        let (bytes, access) = (size_of::<Scheduler>(), libc::PROT_READ | libc::PROT_WRITE);
        if file.metadata().ok()?.len() != bytes as u64 {
            if !create {
                return None;
            }
            if let Err(error) = shared_file::allocate(&file, bytes) {
                let _ = std::fs::remove_file(&path);
                machine::report_error(&format!(
                    "no time-slicing, as {} cannot be written: {error}",
                    path.display()
                ));
                return None;
            }
        }
        // SAFETY: a new mapping, of a file that is as long.
        let address =
            unsafe { libc::mmap(std::ptr::null_mut(), bytes, access, libc::MAP_SHARED, file.as_raw_fd(), 0) };
        let scheduler = NonNull::new(address.cast()).filter(|_| address != libc::MAP_FAILED)?;
        // SAFETY: advice on our own mapping, most of which is never touched.
        unsafe { libc::madvise(address, bytes, libc::MADV_RANDOM) };
        Some(Self { file, scheduler })
    }

    /// Gives `look` the scheduler as it is now.
    pub fn with<T>(&mut self, look: impl FnOnce(&mut Scheduler) -> T) -> T {
        while self.file.lock().is_err_and(|error| error.kind() == std::io::ErrorKind::Interrupted) {}
        // SAFETY: the lock keeps all others out, and any bytes are valid integers.
        let scheduler = unsafe { self.scheduler.as_mut() };
        scheduler.play_until(now());
        let seen = look(scheduler);
        let _ = self.file.unlock();
        seen
    }
}

impl Drop for Slices {
    fn drop(&mut self) {
        // SAFETY: it is our mapping, and nothing borrows from it now.
        unsafe { libc::munmap(self.scheduler.as_ptr().cast(), size_of::<Scheduler>()) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernels_stretch_over_the_slices_of_others() {
        // SAFETY: all zeroes are a scheduler with no tenants.
        let mut scheduler = unsafe { Box::<Scheduler>::new_zeroed().assume_init() };
        for kernel in [10..60, 15..45] {
            let tenant = scheduler.join(20).unwrap();
            scheduler.tenant(tenant).queue(kernel, 0);
        }
        scheduler.play_until(1000);
        // The first has 10..30, 50..70 and 80..90; the second has 30..50 and 70..80.
        let [first, second] = scheduler.tenants() else { panic!("two joined") };
        assert_eq!((first.real_time(10), first.real_time(59) + 1), (10, 90));
        assert_eq!((second.real_time(15), second.real_time(44) + 1), (30, 80));
        assert_eq!([20, 40, 60, 100].map(|real| first.own_time(real)), [20, 30, 40, 70]);
        assert_eq!(second.finished_pause(1, 1000), Some(50..70));
    }
}
