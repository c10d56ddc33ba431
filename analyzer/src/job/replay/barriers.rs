//! Collectives in a replay: each starts to transfer when its last rank arrives.

use crate::job::collectives::Participation;
use rustc_hash::FxHashMap;
use stepscope_traces::{Interval, Ns};

/// A rank's place in the job, and the recorded time of its part in a collective.
type Arrival = (usize, Interval);

pub(super) struct CollectiveBarriers {
    /// The barrier, how long the rank waited in it, and whether it has arrived.
    arrivals: FxHashMap<Arrival, (usize, Ns, bool)>,
    barriers: Vec<Barrier>,
}

struct Barrier {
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

impl CollectiveBarriers {
    pub fn new(collectives: &[Vec<Participation>]) -> Self {
        let arrivals = collectives.iter().enumerate().flat_map(|(barrier, members)| {
            members.iter().map(move |member| ((member.rank, member.time), (barrier, member.waiting, false)))
        });
        let barriers = collectives.iter().map(|members| Barrier { missing: members.len(), lead: None });
        Self { arrivals: arrivals.collect(), barriers: barriers.collect() }
    }

    /// A rank arrives `lead` sooner than it did. `None` until all have, unless it is `forced`. Nobody waits
    /// for one that `keeps_pace`, and an operation that is no matched collective waits for nobody.
    pub fn arrive(&mut self, arrival: Arrival, lead: Ns, keeps_pace: bool, forced: bool) -> Option<Waited> {
        let Some((barrier, before, arrived)) = self.arrivals.get_mut(&arrival) else {
            return Some(Waited::default());
        };
        let barrier = &mut self.barriers[*barrier];
        let own = lead + *before;
        if !std::mem::replace(arrived, true) {
            barrier.missing -= 1;
            if !keeps_pace {
                barrier.lead = Some(barrier.lead.map_or(own, |others| others.min(own)));
            }
        }
        let common = match barrier.missing {
            0 => barrier.lead.unwrap_or(own),
            _ if forced => lead,
            _ => return None,
        };
        Some(Waited { before: *before, now: (own - common).max(0) })
    }
}
