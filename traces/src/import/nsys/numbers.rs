//! Nsight's two numberings of GPUs. Work carries its process's CUDA ordinal, which depends on that process's
//! `CUDA_VISIBLE_DEVICES`, while the table of GPUs goes by an id of Nsight's own.

use super::database::Database;
use crate::Limit;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
pub(super) struct DeviceNumbers {
    /// The GPU's id for a pid and an ordinal.
    ids: BTreeMap<(i64, u32), u32>,
    /// The ordinal for a GPU's id, if all processes agree on them. The timeline then keeps the ordinals.
    ordinals: Option<BTreeMap<u32, u32>>,
}

impl DeviceNumbers {
    pub fn read(database: &Database) -> Result<Self, Limit> {
        let mut ids = BTreeMap::new();
        database.scan("TARGET_INFO_CUDA_DEVICE", ["pid", "cudaId", "gpuId"], |[pid, ordinal, id]| {
            ids.extend(pid.number().zip(ordinal.number()).zip(id.number()));
            Ok(())
        })?;
        let pairs: BTreeSet<(u32, u32)> = ids.iter().map(|(&(_, ordinal), &id)| (id, ordinal)).collect();
        let ordinals: BTreeMap<u32, u32> = pairs.iter().copied().collect();
        let agree = !pairs.is_empty() && ordinals.values().collect::<BTreeSet<_>>().len() == pairs.len();
        Ok(Self { ids, ordinals: agree.then_some(ordinals) })
    }

    /// The timeline's number for the device on which this process's work ran.
    pub fn of_work(&self, pid: Option<i64>, ordinal: u32) -> u32 {
        let id = pid.filter(|_| self.ordinals.is_none()).and_then(|pid| self.ids.get(&(pid, ordinal)));
        id.copied().unwrap_or(ordinal)
    }

    /// The timeline's number for a GPU, unless no process could see it.
    pub fn of_gpu(&self, id: u32) -> Option<u32> {
        self.ordinals.as_ref().map_or(Some(id), |ordinals| ordinals.get(&id).copied())
    }
}
