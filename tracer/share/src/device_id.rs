//! The names by which schedulers know a device.

use crate::nvml::Reading;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum DeviceId {
    Whole(CardId),
    /// A MIG device.
    Uuid(String),
    /// A GPU instance of a card, by its id…
    Instance(CardId, u32),
    /// …or by its first slice of memory.
    Placed(CardId, u32),
    /// Some device, but nothing says which.
    Unknown,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum CardId {
    Uuid(String),
    /// In the order of the PCI bus.
    Index(u32),
    /// The `N` of `/dev/nvidiaN`.
    Minor(u32),
}

impl DeviceId {
    pub fn is_of(&self, Reading { gpu, card, .. }: &Reading) -> bool {
        let is_card = |id: &CardId| match id {
            CardId::Uuid(uuid) => *uuid == card.uuid,
            CardId::Index(index) => *index == card.index,
            CardId::Minor(minor) => *minor == card.minor,
        };
        match self {
            Self::Whole(id) => is_card(id) && card.mig_instance.is_none(),
            Self::Uuid(uuid) => *uuid == gpu.uuid,
            Self::Instance(id, instance) => is_card(id) && card.mig_instance == Some(*instance),
            Self::Placed(id, start) => is_card(id) && card.mig_placement == Some(*start),
            Self::Unknown => false,
        }
    }

    /// A name that CUDA takes: `0`, `GPU-UUID`, `MIG-UUID` or, before driver 470, `MIG-GPU-UUID/1/0`.
    pub fn of_cuda(name: &str) -> Option<Self> {
        Some(match name.split('/').collect::<Vec<_>>()[..] {
            [card, instance, _] => {
                Self::Instance(CardId::Uuid(card.strip_prefix("MIG-")?.into()), instance.parse().ok()?)
            }
            _ if name.starts_with("MIG-") => Self::Uuid(name.into()),
            _ if name.starts_with("GPU-") => Self::Whole(CardId::Uuid(name.into())),
            _ => Self::Whole(CardId::Index(name.parse().ok()?)),
        })
    }

    /// NVIDIA's device plugin gives CUDA's names, with `::3` for a replica. GKE's gives `nvidia0` or
    /// `nvidia0/gi1`, with `/vgpu3`.
    pub fn of_plugin(id: &str) -> Option<Self> {
        let name = id.split_once("::").or_else(|| id.split_once("/vgpu")).map_or(id, |(name, _)| name);
        let Some(file) = name.strip_prefix("nvidia") else { return Self::of_cuda(name) };
        Some(match file.split_once("/gi") {
            Some((minor, instance)) => {
                Self::Instance(CardId::Minor(minor.parse().ok()?), instance.parse().ok()?)
            }
            None => Self::Whole(CardId::Minor(file.parse().ok()?)),
        })
    }

    /// NVIDIA's DRA driver gives `gpu-MINOR`, and for MIG adds `-mig-NAME-PROFILE-START`, or in earlier
    /// releases `-mig-PROFILE-START-SIZE`.
    pub fn of_claim(name: &str) -> Option<Self> {
        let words: Vec<&str> = name.strip_prefix("gpu-")?.split('-').collect();
        let card = CardId::Minor(words.first()?.parse().ok()?);
        Some(match words[1..] {
            [] => Self::Whole(card),
            ["mig", profile, start, _] if profile.parse::<u32>().is_ok() => {
                Self::Placed(card, start.parse().ok()?)
            }
            ["mig", .., start] => Self::Placed(card, start.parse().ok()?),
            _ => return None,
        })
    }
}
