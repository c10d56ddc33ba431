//! Where collectors put what they see.

use super::kinds::{self as event, Event, TextId};
use crate::{FrameKind, SourceKind, SourceStatus};

/// Takes events in any order.
pub trait Sink {
    fn event(&mut self, event: Event);

    /// The id of `text`, defining it on first use.
    fn text(&mut self, text: &str) -> TextId;

    /// The id of the stack of this frame called from the stack `caller` (zero at the root), defining it on
    /// first use.
    fn frame(&mut self, caller: u32, kind: FrameKind, function: &str, file: &str, line: u32) -> u32;

    /// Says how a source stands for the whole job, replacing what was said of it before.
    fn status(&mut self, source: SourceKind, status: &SourceStatus) {
        let method = self.text(status.method.as_deref().unwrap_or(""));
        let reason = self.text(status.reason.as_deref().unwrap_or(""));
        self.event(Event::Status(event::Status { pid: 0, source, on: status.on, method, reason }));
    }

    /// Adds a line to the report's warnings.
    fn warning(&mut self, message: &str) {
        let message = self.text(message);
        self.event(Event::Warning(event::Warning { message }));
    }
}
