//! Collectives in a replay: each starts to transfer when its last rank arrives.

use crate::stragglers::Attendance;
use rustc_hash::FxHashMap;
use stepscope_traces::{Interval, Ns};

/// A rank's place in the job, and the recorded time of its part in a collective.
type Seat = (usize, Interval);

pub(super) struct Meetings {
    /// The meeting, how long the rank waited in it, and whether it has arrived.
    seats: FxHashMap<Seat, (usize, Ns, bool)>,
    meetings: Vec<Meeting>,
}

struct Meeting {
    missing: usize,
    /// How much sooner than in the recording all who have arrived are there.
    lead: Option<Ns>,
}

/// How long a rank waits for the others.
#[derive(Default)]
pub(super) struct Waited {
    pub before: Ns,
    pub now: Ns,
}

impl Meetings {
    pub fn new(collectives: &[Vec<Attendance>]) -> Self {
        let seats = collectives.iter().enumerate().flat_map(|(meeting, members)| {
            members.iter().map(move |member| ((member.rank, member.time), (meeting, member.waiting, false)))
        });
        let meetings = collectives.iter().map(|members| Meeting { missing: members.len(), lead: None });
        Self { seats: seats.collect(), meetings: meetings.collect() }
    }

    /// A rank arrives `lead` sooner than it did. `None` until all have, unless it is `forced`. Nobody waits
    /// for one that `keeps_pace`, and an operation that is no matched collective waits for nobody.
    pub fn arrive(&mut self, seat: Seat, lead: Ns, keeps_pace: bool, forced: bool) -> Option<Waited> {
        let Some((meeting, before, arrived)) = self.seats.get_mut(&seat) else {
            return Some(Waited::default());
        };
        let meeting = &mut self.meetings[*meeting];
        let own = lead + *before;
        if !std::mem::replace(arrived, true) {
            meeting.missing -= 1;
            if !keeps_pace {
                meeting.lead = Some(meeting.lead.map_or(own, |others| others.min(own)));
            }
        }
        let common = match meeting.missing {
            0 => meeting.lead.unwrap_or(own),
            _ if forced => lead,
            _ => return None,
        };
        Some(Waited { before: *before, now: (own - common).max(0) })
    }
}
