//! Whose work is analysed.

use stepscope_traces::Device;
use stepscope_traces::{DeviceOp, ProcessId, ThreadId, Timeline};

/// One process on one device.
#[derive(Debug, Clone, Copy)]
pub(crate) struct RankTarget<'a> {
    pub process: ProcessId,
    /// `None` on the CPU, and for a GPU of which only the launches were seen.
    pub device: Option<&'a Device>,
    /// `None` on the CPU.
    pub ordinal: Option<u32>,
    /// The thread that runs the training loop; `None` without host events.
    pub trainer: Option<ThreadId>,
}

impl RankTarget<'_> {
    /// The same in another window of its trace.
    pub fn in_window<'w>(&self, timeline: &'w Timeline) -> RankTarget<'w> {
        let is_own =
            |device: &&Device| device.process == self.process && Some(device.ordinal) == self.ordinal;
        let device = self.device.and_then(|_| timeline.devices.iter().find(is_own));
        RankTarget { process: self.process, device, ordinal: self.ordinal, trainer: self.trainer }
    }
}

impl<'a> RankTarget<'a> {
    pub fn ops(&self) -> &'a [DeviceOp] {
        ops_of(self.device)
    }
}

pub(crate) fn ops_of(device: Option<&Device>) -> &[DeviceOp] {
    device.map_or(&[], |device| &device.ops)
}
