//! Readable names for what the driver names tersely or not at all.

use crate::{CopyDirection, OpKind};

pub fn readable(kind: OpKind, recorded: &str, pageable: bool) -> String {
    match (kind, recorded) {
        (OpKind::Kernel, "") => "unnamed kernel".to_owned(),
        (OpKind::Memset, "") => "Memset".to_owned(),
        (OpKind::Copy(direction), "") => copy_name(direction, pageable),
        (_, symbol) => demangle(symbol).unwrap_or_else(|| symbol.to_owned()),
    }
}

fn copy_name(direction: CopyDirection, pageable: bool) -> String {
    let direction = match direction {
        CopyDirection::HostToDevice => " HtoD",
        CopyDirection::DeviceToHost => " DtoH",
        CopyDirection::DeviceToDevice => " DtoD",
        CopyDirection::HostToHost => " HtoH",
        CopyDirection::PeerToPeer => " PtoP",
        CopyDirection::Unknown => "",
    };
    format!("Memcpy{direction}{}", if pageable { " (pageable)" } else { "" })
}

fn demangle(symbol: &str) -> Option<String> {
    // The demangler also takes bare types, and would turn a kernel called `f` into `float`.
    let symbol = cpp_demangle::Symbol::new(Some(symbol).filter(|symbol| symbol.starts_with("_Z"))?).ok()?;
    let mut text = Bounded(String::new());
    symbol.structured_demangle(&mut text, &Default::default()).ok().map(|()| text.0)
}

/// Back-references let a short symbol stand for gigabytes.
struct Bounded(String);

impl std::fmt::Write for Bounded {
    fn write_str(&mut self, piece: &str) -> std::fmt::Result {
        self.0.push_str(piece);
        if self.0.len() <= 64 << 10 { Ok(()) } else { Err(std::fmt::Error) }
    }
}
