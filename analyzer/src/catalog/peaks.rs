//! The precision of matrix kernels, and the dense peak of cards in each. docs/audit.md has the sources.

use super::gpus::words;
use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Precision {
    /// Without tensor cores.
    Fp32,
    Tf32,
    /// Or FP16, which has the same peak.
    Bf16,
    Fp8,
}

/// The first row with a part of the name gives the precision. Accumulators are FP32 in all of them.
const SPELLINGS: [(Option<Precision>, &str); 5] = [
    (None, "fp4 e2m1 int8 i8i8 imma dgemm f64 double"),
    (Some(Precision::Fp8), "e4m3 e5m2 fp8 nvjet_q"),
    (
        Some(Precision::Bf16),
        "f16 fp16 bfloat half hgemm h884 h1688 h16816 s16816 s884 nvjet_t nvjet_h _bbs_ _hhs_ _b_bs_ _h_hs_",
    ),
    (Some(Precision::Tf32), "tf32 tfloat32 tensorop_s1688"),
    (
        Some(Precision::Fp32),
        "sgemm scudnn f32f32_f32f32 ffma _engine<float winograd jk_sb_ lk_sb_ jk_s_b_ lk_s_b_",
    ),
];

impl Precision {
    /// Of a matrix kernel with this name, in lower case.
    pub(crate) fn of_kernel(name: &str) -> Option<Self> {
        SPELLINGS.iter().find(|(_, parts)| parts.split(' ').any(|part| name.contains(part)))?.0
    }
}

/// Words that all occur in a card's name, and its TFLOP/s in the order of [`Precision`], without sparsity.
/// Zero is a precision that it lacks or whose peak is not known. The first row that fits is taken.
const PEAKS: [(&str, [f64; 4]); 19] = [
    ("V100 PCIE", [14.0, 0.0, 112.0, 0.0]),
    ("V100", [15.7, 0.0, 125.0, 0.0]),
    ("T4", [8.1, 0.0, 65.0, 0.0]),
    ("A100", [19.5, 156.0, 312.0, 0.0]),
    ("A800", [19.5, 156.0, 312.0, 0.0]),
    ("A30", [10.3, 82.0, 165.0, 0.0]),
    ("A10", [31.2, 62.5, 125.0, 0.0]),
    ("A40", [37.4, 74.8, 149.7, 0.0]),
    ("L4", [30.3, 60.0, 121.0, 242.0]),
    ("L40", [90.5, 90.5, 181.0, 362.0]),
    ("L40S", [91.6, 183.0, 362.0, 733.0]),
    ("H100 PCIE", [51.0, 378.0, 756.0, 1513.0]),
    ("H100 NVL", [60.0, 417.0, 835.0, 1670.0]),
    ("H100", [67.0, 494.0, 989.0, 1979.0]),
    ("H200 NVL", [60.0, 417.0, 835.0, 1670.0]),
    ("H200", [67.0, 494.0, 989.0, 1979.0]),
    ("GH200", [67.0, 494.0, 989.0, 1979.0]),
    ("B200", [0.0, 1100.0, 2250.0, 4500.0]),
    ("MI300X", [163.4, 653.7, 1307.4, 2614.9]),
];

/// `None` for a MIG instance, which has only a part of it.
pub(crate) fn peak_tflops(card: &str, precision: Precision) -> Option<f64> {
    let words = words(card);
    let has = |word: &str| words.iter().any(|own| own == word);
    let (_, peaks) = PEAKS.iter().find(|(name, _)| name.split(' ').all(has))?;
    Some(peaks[precision as usize]).filter(|&peak| peak > 0.0 && !has("MIG"))
}
