//! Turns registers and a copy of the stack into named frames.

use super::registers::{Registers, recover_frame_pointer};
use super::symbols::{Function, Symbols};
use crate::process::Process;
use crate::stacks::Frame;
use framehop::{CacheNative, FrameAddress, MayAllocateDuringUnwind, Module, Unwinder, UnwinderNative};
use proc_maps::MapRange;
use rustc_hash::{FxHashMap, FxHashSet};
use std::rc::Rc;
use std::time::{Duration, Instant};
use stepscope_traces::FrameKind;

const DEEPEST: usize = 256;
const MOST_PLACES: usize = 1 << 16;
/// An address outside every known mapping has them read again, at most this often.
const MAPS_LIFE: Duration = Duration::from_millis(200);

#[derive(Clone)]
struct Place {
    file: String,
    function: Option<Function>,
}

#[derive(Default)]
pub(super) struct AddressSpace {
    code: Vec<MapRange>,
    maps_read: Option<Instant>,
    /// The starts of the mappings that the unwinder has tables for.
    loaded: FxHashSet<usize>,
    places: FxHashMap<u64, Place>,
    unwinder: UnwinderNative<Rc<[u8]>, MayAllocateDuringUnwind>,
    cache: CacheNative<MayAllocateDuringUnwind>,
}

impl AddressSpace {
    /// Innermost first, as far as `memory`, which starts at the stack pointer, leads.
    pub fn unwind(
        &mut self,
        process: &Process,
        symbols: &mut Symbols,
        start: Registers,
        memory: &[u8],
    ) -> Vec<Frame> {
        let mut read = |address: u64| {
            let bytes = memory.get(address.checked_sub(start.stack).ok_or(())? as usize..).ok_or(())?;
            bytes.first_chunk().copied().map(u64::from_ne_bytes).ok_or(())
        };
        let mut registers = start.for_unwinder();
        let mut next = Some(FrameAddress::from_instruction_pointer(start.instruction));
        let mut frames = Vec::new();
        while let Some(address) = next.filter(|_| frames.len() < DEEPEST)
            && let Some(Place { file, function }) = self.place(process, symbols, address.address_for_lookup())
        {
            recover_frame_pointer(&mut registers, || {
                process.read(address.address_for_lookup() - function.as_ref()?.offset).ok()
            });
            let function = function.map_or_else(|| unnamed(&file), |function| function.name);
            frames.push(Frame { kind: FrameKind::Native, function, file, line: 0 });
            let caller = self.unwinder.unwind_frame(address, &mut registers, &mut self.cache, &mut read);
            next = caller.ok().flatten().and_then(FrameAddress::from_return_address);
        }
        frames
    }

    /// `None` for an address that is not code.
    fn place(&mut self, process: &Process, symbols: &mut Symbols, address: u64) -> Option<Place> {
        if let Some(place) = self.places.get(&address) {
            return Some(place.clone());
        }
        let map = self.mapping(process, address)?;
        let file = map.filename().map(|path| path.to_string_lossy().into_owned()).unwrap_or_default();
        let place = Place { file, function: self.load(&map, symbols, address) };
        if self.places.len() >= MOST_PLACES {
            self.places.clear();
        }
        self.places.insert(address, place.clone());
        Some(place)
    }

    fn mapping(&mut self, process: &Process, address: u64) -> Option<MapRange> {
        let holds = |map: &&MapRange| (map.start()..map.start() + map.size()).contains(&(address as usize));
        if !self.code.iter().any(|map| holds(&map))
            && self.maps_read.is_none_or(|at| at.elapsed() > MAPS_LIFE)
        {
            self.code = proc_maps::get_process_maps(process.pid as _).ok()?;
            self.code.retain(MapRange::is_exec);
            self.maps_read = Some(Instant::now());
        }
        self.code.iter().find(holds).cloned()
    }

    /// Gives the unwinder the tables of a mapping, and names an address in it.
    fn load(&mut self, map: &MapRange, symbols: &mut Symbols, address: u64) -> Option<Function> {
        let (path, start) = (map.filename()?, map.start() as u64);
        let binary = symbols.binary(path)?;
        let linked = binary.linked_address(address - start + map.offset as u64)?;
        if self.loaded.insert(map.start()) {
            let (place, base) = (start..start + map.size() as u64, address.wrapping_sub(linked));
            self.unwinder.add_module(Module::new(String::new(), place, base, binary.sections.clone()));
        }
        symbols.function(path, linked)
    }
}

fn unnamed(file: &str) -> String {
    match file.rsplit('/').next().unwrap_or(file).trim_matches(['[', ']']) {
        "" => "[generated code]".into(),
        name => format!("[{name}]"),
    }
}
