//! Finding the driver's functions by name and version.

use std::ffi::c_void;

use stepscope_sim_core::ffi::{self, Out};
use stepscope_sim_core::machine::CUDA_VERSION;
use stepscope_sim_core::tool::TABLE_ID;

use crate::entry::{Entry, RUNTIME_TABLE, RUNTIME_TABLE_ID, TOOL_TABLE, Text};
use crate::error::{Error, Result, given, put, require};
use crate::*;

const ALL: &[&[Entry]] = &[
    ENTRIES,
    capture::ENTRIES,
    context::ENTRIES,
    copy::ENTRIES,
    device::ENTRIES,
    error::ENTRIES,
    event::ENTRIES,
    graph::ENTRIES,
    launch::ENTRIES,
    memory::ENTRIES,
    memset::ENTRIES,
    module::ENTRIES,
    shaped_copy::ENTRIES,
    stream::ENTRIES,
];

const PER_THREAD_STREAM: u64 = 2;

#[repr(u32)]
#[derive(Clone, Copy, PartialEq)]
enum Found {
    Yes,
    NoSuchName,
    OnlyInLaterVersions,
}

fn look_up(name: Text, address: Out<*const c_void>, version: i32, flags: u64) -> Result<Found> {
    require(version <= CUDA_VERSION && flags <= PER_THREAD_STREAM, Error::INVALID_VALUE)?;
    let name = name.get()?.to_bytes();
    let has_name = |entry: &&Entry| entry.symbol.split('_').next().map(str::as_bytes) == Some(name);
    let abis = || ALL.iter().copied().flatten().filter(has_name);
    let Some(entry) = abis().filter(|entry| entry.since <= version).max_by_key(|entry| entry.since) else {
        put(address, std::ptr::null())?;
        return Ok(if abis().next().is_some() { Found::OnlyInLaterVersions } else { Found::NoSuchName });
    };
    put(address, entry.forms[if flags == PER_THREAD_STREAM { entry.forms.len() - 1 } else { 0 }])?;
    Ok(Found::Yes)
}

entries! { call;
    11030 cuGetProcAddress(name: Text, address: Out<*const c_void>, version: i32, flags: u64) {
        require(look_up(name, address, version, flags)? == Found::Yes, Error::NOT_FOUND)
    }
    12000 cuGetProcAddress_v2(
        name: Text, address: Out<*const c_void>, version: i32, flags: u64, status: Out<Found>,
    ) {
        ffi::put(status, look_up(name, address, version, flags)?);
        Ok(())
    }
    3000 cuGetExportTable(table: Out<*const c_void>, id: Option<&[u8; 16]>) {
        match *given(id)? {
            TABLE_ID => put(table, (&raw const TOOL_TABLE).cast()),
            RUNTIME_TABLE_ID => put(table, (&raw const RUNTIME_TABLE).cast()),
            _ => Err(Error::NOT_SUPPORTED),
        }
    }
    2020 cuDriverGetVersion(version: Out<i32>) {
        put(version, CUDA_VERSION)
    }
}
