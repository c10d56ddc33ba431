//! NVIDIA's data-centre cards. MIG profiles follow "Supported MIG Profiles" in NVIDIA's MIG user guide.

#[derive(Debug)]
pub(crate) struct GpuSpec {
    /// Words that all occur in the name that the driver gives it.
    words: &'static [&'static str],
    /// As sold. Cards with the same words differ in it.
    pub memory_gb: u32,
    /// Smallest first. The last is the whole card.
    pub mig: &'static [MigProfile],
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct MigProfile {
    pub slices: u32,
    pub memory_gb: u32,
}

const fn profile(slices: u32, memory_gb: u32) -> MigProfile {
    MigProfile { slices, memory_gb }
}

/// The profiles of a card with seven slices, from those with an eighth, a quarter, half and all of its memory.
const fn sevenths([eighth, quarter, half, all]: [u32; 4]) -> [MigProfile; 6] {
    [
        profile(1, eighth),
        profile(1, quarter),
        profile(2, quarter),
        profile(3, half),
        profile(4, half),
        profile(7, all),
    ]
}

const MIG_80_GB: &[MigProfile] = &sevenths([10, 20, 40, 80]);

/// Of the cards that fit a name equally well, the first is taken.
const CARDS: &[GpuSpec] = &[
    GpuSpec { words: &["A100", "80GB"], memory_gb: 80, mig: MIG_80_GB },
    GpuSpec { words: &["A100"], memory_gb: 40, mig: &sevenths([5, 10, 20, 40]) },
    GpuSpec { words: &["A30"], memory_gb: 24, mig: &[profile(1, 6), profile(2, 12), profile(4, 24)] },
    GpuSpec { words: &["H100", "NVL"], memory_gb: 94, mig: &sevenths([12, 24, 47, 94]) },
    GpuSpec { words: &["H100", "PCIE"], memory_gb: 80, mig: MIG_80_GB },
    GpuSpec { words: &["H100"], memory_gb: 80, mig: MIG_80_GB },
    GpuSpec { words: &["GH200"], memory_gb: 96, mig: &sevenths([12, 24, 48, 96]) },
    GpuSpec { words: &["H200"], memory_gb: 141, mig: &sevenths([18, 35, 71, 141]) },
    GpuSpec { words: &["B200"], memory_gb: 180, mig: &sevenths([23, 45, 90, 180]) },
    GpuSpec { words: &["SIMULATED", "GPU"], memory_gb: 80, mig: MIG_80_GB },
];

impl GpuSpec {
    /// The card of that name, unless its memory, where known, shows it to be another model or a part of one.
    pub fn find(name: &str, memory_bytes: Option<u64>) -> Option<&'static Self> {
        let words = words(name);
        let has = |word: &str| words.iter().any(|own| own == word);
        let fits = |card: &&Self| {
            let sold = f64::from(card.memory_gb);
            card.words.iter().all(|word| has(word))
                && memory_bytes.is_none_or(|bytes| (gibibytes(bytes) / sold - 1.0).abs() < 0.08)
        };
        CARDS.iter().find(fits).filter(|_| !has("MIG"))
    }

    /// The smallest part of the card that has this memory and this fraction of its compute.
    pub fn smaller_profile(&self, memory_bytes: u64, compute: f64) -> Option<MigProfile> {
        // A profile's name rounds its memory up: `1g.10gb` has 9.5 GiB, and on larger cards `1g.18gb` has 16.
        let usable = |named: f64| if self.memory_gb <= 80 { named * 0.99 - 0.4 } else { named * 0.88 };
        let (whole, parts) = self.mig.split_last()?;
        parts.iter().copied().find(|part| {
            gibibytes(memory_bytes) <= usable(part.memory_gb.into())
                && compute <= f64::from(part.slices) / f64::from(whole.slices)
        })
    }
}

/// Of a card's name, in capitals.
pub(crate) fn words(name: &str) -> Vec<String> {
    name.split(|c: char| !c.is_ascii_alphanumeric()).map(str::to_ascii_uppercase).collect()
}

fn gibibytes(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 30)
}

impl std::fmt::Display for MigProfile {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{}g.{}gb", self.slices, self.memory_gb)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn advice(name: &str, card_gib: u64, needed_gib: u64, compute: f64) -> Option<String> {
        let card = GpuSpec::find(name, Some(card_gib << 30))?;
        card.smaller_profile(needed_gib << 30, compute).map(|profile| profile.to_string())
    }

    #[test]
    fn the_profile_has_both_the_memory_and_the_compute() {
        assert_eq!(advice("NVIDIA A100-SXM4-40GB", 40, 4, 0.1).unwrap(), "1g.5gb");
        assert_eq!(advice("NVIDIA A100-SXM4-80GB", 80, 4, 0.1).unwrap(), "1g.10gb");
        assert_eq!(advice("NVIDIA H100 80GB HBM3", 80, 10, 0.1).unwrap(), "1g.20gb");
        assert_eq!(advice("NVIDIA H100 80GB HBM3", 80, 4, 0.4).unwrap(), "3g.40gb");
        assert_eq!(advice("NVIDIA H100 80GB HBM3", 80, 4, 0.6), None);
        assert_eq!(advice("NVIDIA H100 80GB HBM3", 80, 50, 0.1), None);
    }

    #[test]
    fn a_like_name_is_another_card() {
        assert!(GpuSpec::find("NVIDIA RTX A3000", None).is_none());
        assert!(GpuSpec::find("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None).is_none());
        assert!(GpuSpec::find("NVIDIA GH200 144G HBM3e", Some(143 << 30)).is_none());
    }
}
