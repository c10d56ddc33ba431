//! Threads' states, from context switches and from the blocking calls of the C library.

use super::{Export, pid_and_tid};
use crate::build::{valid_interval, vocabulary};
use crate::spill::{Lists, cells};
use crate::timeline::lists::Row;
use crate::{Limit, SourceKind, SourceStatus, StateChange, ThreadState, Timestamp};

#[derive(Clone, Copy, Default)]
struct Change {
    at: Timestamp,
    /// `None` unless it is a context switch.
    on_cpu: Option<bool>,
    /// Otherwise, what the call that the thread enters waits for. `None` as it leaves one.
    call: Option<ThreadState>,
}

cells!(Change { at, on_cpu, call });

impl Row for Change {
    type Key = (Timestamp, bool, bool);

    /// At one instant a thread leaves a call, enters the next, and then is switched.
    fn key(&self) -> Self::Key {
        (self.at, self.on_cpu.is_some(), self.call.is_some())
    }
}

impl Export<'_> {
    /// Only threads that made calls or ranges get states.
    pub(super) fn read_states(&mut self) -> Result<(), Limit> {
        let mut changes = Lists::new(&self.builder.spill);
        let (mut has_switches, mut has_calls) = (false, false);
        self.database.scan("SCHED_EVENTS", ["start", "isSchedIn", "globalTid"], |[at, is_in, thread]| {
            let (pid, tid) = pid_and_tid(thread);
            if let Some(time) = at.number().and_then(|at| valid_interval(at, at))
                && let Some(thread) = self.builder.tables.ids.thread(pid, tid)
            {
                let on_cpu = Some(is_in.number() == Some(1));
                changes.push(thread.index(), Change { at: time.start, on_cpu, call: None });
                has_switches = true;
            }
            Ok(())
        })?;
        let columns = ["start", "end", "globalTid", "nameId"];
        self.database.scan("OSRT_API", columns, |[start, end, thread, name]| {
            let (pid, tid) = pid_and_tid(thread);
            if let Some(thread) = self.builder.tables.ids.thread(pid, tid)
                && let Some(time) = self.time(start, end).filter(|time| !time.is_empty())
            {
                let call = Some(vocabulary::blocked_state(self.string(name).unwrap_or("")));
                changes.push(thread.index(), Change { at: time.start, on_cpu: None, call });
                changes.push(thread.index(), Change { at: time.end, ..Change::default() });
                has_calls = true;
            }
            Ok(())
        })?;
        let builder = &mut self.builder;
        if has_switches || has_calls {
            let reason = match has_switches {
                true => "Nsight does not say who woke a thread, or whether it was preempted",
                false => "the export has blocking calls but no context switches",
            };
            let status = SourceStatus { reason: Some(reason.into()), ..SourceStatus::on(Some("nsys")) };
            builder.tables.timeline.sources.insert(SourceKind::Host, status);
        }
        changes.sort();
        for thread in 0..builder.tables.timeline.threads.len() {
            states(changes.iter(thread), |state| builder.states.push(thread, state));
        }
        builder.states.sort();
        Ok(())
    }
}

fn states(changes: impl Iterator<Item = Change>, mut add: impl FnMut(StateChange)) {
    let (mut changes, mut on_cpu, mut call, mut last) = (changes.peekable(), None, None, None);
    while let Some(change) = changes.next() {
        match change.on_cpu {
            Some(_) => on_cpu = change.on_cpu,
            None => call = change.call,
        }
        let state = match on_cpu {
            Some(true) => ThreadState::Running,
            Some(false) => call.unwrap_or(ThreadState::Blocked),
            None => call.unwrap_or(ThreadState::Unknown),
        };
        if changes.peek().is_none_or(|next| next.at != change.at) && last.replace(state) != Some(state) {
            add(StateChange { at: change.at, state, ..StateChange::default() });
        }
    }
}
