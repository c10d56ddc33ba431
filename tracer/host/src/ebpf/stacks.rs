//! Explains the blocks that came with the names of kernel functions, since their arguments do not tell enough.
//!
//! The names go no further: one that the kernel could not look up is an address, which an elevated collector must
//! not hand to its user.

use std::borrow::Cow;

use stepscope_traces::ThreadState::{Network, Storage};

use super::record;
use crate::wait_channels;
use stepscope_ebpf_abi::{Block, call, kind, target};

/// The record to pass on. `None` for the end of a copy that it does not wait for.
pub fn explain(bytes: &[u8]) -> Option<Cow<'_, [u8]>> {
    let has_stack = |block: &Block| {
        let calls = [call::CLOSE, call::FAULT, call::SEND_FILE, call::COPY, call::OUTPUT];
        block.header.kind == kind::BLOCK && calls.contains(&block.call)
    };
    let Some((mut block, text)) = record::split::<Block>(bytes).filter(|(block, _)| has_stack(block)) else {
        return Some(bytes.into());
    };
    let (stack, names) = text.split_at_checked(block.file_start.into())?;
    let stack_text = String::from_utf8_lossy(stack);
    let mut functions = stack_text.split([' ', '\0']);
    if matches!(block.call, call::CLOSE | call::FAULT) {
        block.target = match functions.find_map(wait_channels::state_in) {
            Some(Storage) => target::FILE,
            Some(Network) => target::NETWORK,
            _ => block.target,
        };
    } else if functions.any(wait_channels::is_output) != (block.call == call::OUTPUT) {
        return None;
    }
    Some([bytemuck::bytes_of(&block), &vec![0; stack.len()], names].concat().into())
}
