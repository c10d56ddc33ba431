//! Type descriptions whose types refer to each other at random, circles included.

use crate::dice::Dice;
use std::path::Path;

/// The names are at 1, 3 and 5.
const STRINGS: &[u8] = b"\0s\0a\0b\0";
const STRUCT: u32 = 4;
const UNION: u32 = 5;

pub fn generate(dice: &mut Dice) -> Vec<u8> {
    let (count, mut types) = (1 + dice.below(12), Vec::new());
    let any_type = |dice: &mut Dice| dice.below(count + 2) as u32;
    for _ in 0..count {
        let (name, kind) = (dice.pick(&[0, 1, 3]), dice.pick(&[STRUCT, STRUCT, UNION, 2, 8, 10]));
        if kind != STRUCT && kind != UNION {
            types.extend([name, kind << 24, any_type(dice)]);
            continue;
        }
        let members = dice.pick(&[0, 1, 3, 40]);
        types.extend([name, dice.pick(&[0, 1 << 31]) | kind << 24 | members, dice.usually(64) as u32]);
        for _ in 0..members {
            types.extend([dice.pick(&[0, 0, 0, 0, 3, 5]), any_type(dice), dice.usually(64) as u32]);
        }
    }
    let length = 4 * types.len() as u32;
    let header = [0x01_eb9f, 24, 0, length, length, STRINGS.len() as u32];
    let mut bytes =
        [Vec::from_iter(header.into_iter().chain(types).flat_map(u32::to_le_bytes)), STRINGS.into()].concat();
    match dice.below(4) {
        0 => dice.mangle(&mut bytes, &[]),
        1 => dice.overwrite(&mut bytes),
        _ => {}
    }
    bytes
}

pub fn check(file: &Path) -> bool {
    let bytes = std::fs::read(file).unwrap();
    let Ok(btf) = stepscope_host::Btf::parse(&bytes) else { return false };
    for field in ["s.a", "s.a.b.a", "a.b", "s.missing", "s.", "."] {
        let is_found = btf.bit_offset(field).is_some();
        assert!(!is_found || btf.size(field.split('.').next().unwrap()).is_some());
    }
    assert_eq!(btf.bit_offset("absent.a"), None);
    true
}
