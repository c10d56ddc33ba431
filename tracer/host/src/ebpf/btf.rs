//! Finds the fields of kernel structs in BTF, the kernel's description of its own types.

use anyhow::{Context, Result, bail, ensure};

const MAGIC_AND_VERSION: u32 = 0x01_eb9f;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
/// Typedef, volatile, const, restrict and type tag: other names for the type that they refer to.
const ALIASES: [u32; 5] = [8, 9, 10, 11, 18];
const MEMBER_BYTES: usize = 12;
/// Bounds the search of one field, since damaged types may refer to each other in a circle.
const SEARCH_STEPS: u32 = 10_000;
const SEARCH_DEPTH: u32 = 8;

struct Type<'a> {
    name: u32,
    kind: u32,
    /// Whether members' offsets share their word with the size of a bit field.
    has_bit_fields: bool,
    size_or_type: u32,
    data: &'a [u8],
}

pub struct Btf<'a> {
    /// The type with id 1 comes first.
    types: Vec<Type<'a>>,
    strings: &'a [u8],
}

fn word(bytes: &[u8], index: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(index * 4..)?.first_chunk()?))
}

/// The bytes that follow a type of this kind with `count` parts.
fn data_length(kind: u32, count: usize) -> Result<usize> {
    Ok(match kind {
        2 | 7..=12 | 16 | 18 => 0,
        1 | 14 | 17 => 4,
        3 => 12,
        6 | 13 => 8 * count,
        STRUCT | UNION | 15 | 19 => 12 * count,
        _ => bail!("it has a type of the unknown kind {kind}"),
    })
}

impl<'a> Btf<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        ensure!(word(bytes, 0).is_some_and(|word| word & 0xff_ffff == MAGIC_AND_VERSION), "it is not BTF");
        let section = |index| {
            let after_header = bytes.get(word(bytes, 1)? as usize..)?;
            after_header.get(word(bytes, index)? as usize..)?.get(..word(bytes, index + 1)? as usize)
        };
        let (mut rest, strings) = section(2).zip(section(4)).context("it is cut short")?;
        let mut types = Vec::new();
        while let (Some(name), Some(info), Some(size_or_type)) = (word(rest, 0), word(rest, 1), word(rest, 2))
        {
            let kind = info >> 24 & 0x7f;
            let length = data_length(kind, (info & 0xff_ffff) as usize)?;
            let (data, after) = rest[12..].split_at_checked(length).context("a type is cut short")?;
            types.push(Type { name, kind, has_bit_fields: info >> 31 == 1, size_or_type, data });
            rest = after;
        }
        Ok(Self { types, strings })
    }

    fn is_named(&self, offset: u32, name: &str) -> bool {
        let text = self.strings.get(offset as usize..).and_then(|text| text.strip_prefix(name.as_bytes()));
        text.is_some_and(|after| after.first() == Some(&0))
    }

    fn structs(&self, name: &str) -> impl Iterator<Item = &Type<'a>> {
        self.types.iter().filter(move |found| found.kind == STRUCT && self.is_named(found.name, name))
    }

    pub fn size(&self, name: &str) -> Option<u32> {
        self.structs(name).next().map(|found| found.size_or_type)
    }

    /// The offset in bits of a field written as `struct.member.member`.
    pub fn bit_offset(&self, field: &str) -> Option<u32> {
        let (name, members) = field.split_once('.')?;
        self.structs(name).find_map(|outermost| {
            let (mut offset, mut holder) = (0u32, Some(outermost));
            for member in members.split('.') {
                let (within, id) = self.member(holder?, member, SEARCH_DEPTH, &mut { SEARCH_STEPS })?;
                (offset, holder) = (offset.checked_add(within)?, self.compound(id));
            }
            // An array of no fixed length starts at the very end.
            (offset / 8 <= outermost.size_or_type).then_some(offset)
        })
    }

    /// The struct or union that `id` stands for.
    fn compound(&self, mut id: u32) -> Option<&Type<'a>> {
        for _ in 0..SEARCH_DEPTH {
            let found = self.types.get((id as usize).checked_sub(1)?)?;
            if !ALIASES.contains(&found.kind) {
                return matches!(found.kind, STRUCT | UNION).then_some(found);
            }
            id = found.size_or_type;
        }
        None
    }

    /// The offset and type of a member, which may be inside members that have no name.
    fn member(&self, holder: &Type, name: &str, depth: u32, steps: &mut u32) -> Option<(u32, u32)> {
        holder.data.chunks_exact(MEMBER_BYTES).find_map(|member| {
            *steps = steps.checked_sub(1)?;
            let (own_name, id, offset) = (word(member, 0)?, word(member, 1)?, word(member, 2)?);
            let offset = if holder.has_bit_fields { offset & 0xff_ffff } else { offset };
            if own_name != 0 {
                return self.is_named(own_name, name).then_some((offset, id));
            }
            let (within, id) = self.member(self.compound(id)?, name, depth.checked_sub(1)?, steps)?;
            Some((offset.checked_add(within)?, id))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `struct outer { int flag:1 (at bit 3); union { const struct inner in; } (at 8); }` and
    /// `struct inner { int leaf (at 4); }`.
    fn sample() -> Vec<u8> {
        let strings = b"\0outer\0flag\0in\0inner\0leaf\0";
        let types: [&[u32]; 5] = [
            &[0, 1 << 24, 4, 32],
            &[1, 1 << 31 | STRUCT << 24 | 2, 16, 7, 1, 1 << 24 | 3, 0, 3, 64],
            &[0, UNION << 24 | 1, 8, 12, 4, 0],
            &[0, 10 << 24, 5],
            &[15, STRUCT << 24 | 1, 8, 21, 1, 32],
        ];
        let length = types.concat().len() as u32 * 4;
        let header = [MAGIC_AND_VERSION, 24, 0, length, length, strings.len() as u32];
        let words = header.into_iter().chain(types.concat());
        words.flat_map(u32::to_le_bytes).chain(*strings).collect()
    }

    #[test]
    fn finds_bit_fields_and_members_behind_unions_and_qualifiers() {
        let bytes = sample();
        let btf = Btf::parse(&bytes).unwrap();
        assert_eq!(btf.bit_offset("outer.flag"), Some(3));
        assert_eq!(btf.bit_offset("outer.in.leaf"), Some(96));
        assert_eq!(btf.size("inner"), Some(8));
        for missing in ["outer.leaf", "outer.fla", "out.flag", "outer.flag.leaf"] {
            assert_eq!(btf.bit_offset(missing), None, "{missing}");
        }
    }

    #[test]
    fn damage_never_gives_an_offset_outside_the_struct() {
        let whole = sample();
        assert!((0..whole.len()).all(|length| Btf::parse(&whole[..length]).is_err()));
        for (index, value) in (0..whole.len()).flat_map(|index| (0..=255).map(move |value| (index, value))) {
            let mut bytes = whole.clone();
            bytes[index] = value;
            let Ok(btf) = Btf::parse(&bytes) else { continue };
            if let Some(offset) = btf.bit_offset("outer.in.leaf") {
                assert!(Some(offset / 8) <= btf.size("outer"));
            }
        }
    }
}
